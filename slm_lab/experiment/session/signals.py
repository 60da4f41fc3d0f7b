"""Stopping in good order."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ECHO_SECONDS = 1.0


@contextmanager
def deferred_interrupts(request_stop: Callable[[], bool]) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, call `request_stop`. If it says that the stop need not wait, raise KeyboardInterrupt.

    So does a second Ctrl-C, unless it follows at once: a launcher may pass on a signal that this process got too.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    first: list[float] = []

    def handle(number: int, _: object) -> None:
        if not first:
            first.append(time.monotonic())
            if request_stop():
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() - first[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
