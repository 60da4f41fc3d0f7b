"""Noticing that a call has hung."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable
from types import FrameType
from typing import NamedTuple, Self

from slm_lab.spec.errors import RunError

BEAT_SECONDS = 0.25
_GRACE_SECONDS = 5.0


class Call(NamedTuple):
    """A call that is under way."""

    key: Hashable  # tells it from the next one
    limit: float  # seconds
    place: str


class _Hung(BaseException):
    """It is no Exception, so that the code that hangs does not swallow it."""


class Watchdog:
    """Calls `look` from a thread on every beat. If one call outlasts its limit, the `with` block raises RunError.

    It counts its own beats, and not the time, so a process that was suspended has not hung. Native code that cannot
    be interrupted ends the process, with status 1. Outside the main thread nothing is interrupted.
    """

    def __init__(self, look: Callable[[], Call | None]) -> None:
        self._look, self._done = look, threading.Event()
        self._armed = os.name == "posix" and threading.current_thread() is threading.main_thread()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._complaint = ""

    def __enter__(self) -> Self:
        if self._armed:
            self._previous = signal.signal(signal.SIGUSR2, self._interrupt)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._done.set()
        self._thread.join()
        if self._armed:
            signal.signal(signal.SIGUSR2, self._previous)
        if isinstance(error, _Hung):
            raise RunError(str(error)) from None

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._complaint and not self._done.is_set():
            raise _Hung(self._complaint + (f" It was at {frame.f_code.co_filename}:{frame.f_lineno}." if frame else ""))

    def _watch(self) -> None:
        key, waited = None, 0.0
        while not self._done.wait(BEAT_SECONDS):
            call = self._look()
            key, waited = call and call.key, waited + BEAT_SECONDS if call and call.key == key else 0.0
            if call and self._armed and waited >= call.limit:
                self._complaint = (
                    f"{call.place}: it has hung for {call.limit:g} s. If it is only slow, raise env.timeout."
                )
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                if not self._done.wait(_GRACE_SECONDS):
                    print(f"Error: {self._complaint}", file=sys.stderr, flush=True)
                    os._exit(1)
