"""An object that lives in a child process and is called from the parent.

The child is a fresh interpreter that imports only what the object needs. It never imports `__main__`, so a script
needs no guard, and it ends when the parent's side of the connection closes, however that comes about.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from slm_lab.spec.errors import RunError, SpecError

_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from slm_lab.workers.process import serve; serve(int(sys.argv[1]))"


class WorkerError(Exception):
    """Code in a worker raised. The message holds its traceback, and its integer attributes are carried over."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """Builds `factory()` in a child. Each `send` of a method call is answered by one `receive`."""

    def __init__(self, name: str, factory: Callable[[], object], pass_fds: Sequence[int] = ()) -> None:
        self.name = name
        payload = cloudpickle.dumps(factory)
        near, far = socket.socketpair()
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(far.fileno()), *map(str, sys.path)],
                pass_fds=(far.fileno(), *pass_fds),
                stdin=subprocess.DEVNULL,
                stdout=2,  # the parent's standard output may be a JSON document
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which stops in good order
            )
        self._connection = Connection(near.detach())
        with contextlib.suppress(OSError):
            self._connection.send_bytes(payload)

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead worker
            self._connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(f"{self.name} died, with exit status {self._process.wait()}") from None
        if error is not None:
            raise error
        return result

    def close(self, patience: float = 2.0) -> None:
        """Let the child close its object and exit, and kill it if it does not."""
        self._connection.close()
        deadline = time.monotonic() + patience
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        self._process.kill()
        self._process.wait()


def serve(descriptor: int) -> None:
    """The child's side."""
    connection = Connection(descriptor)
    served: Any = None
    with contextlib.suppress(EOFError, OSError):
        payload = connection.recv_bytes()
        while True:
            method, arguments = connection.recv()
            reply: tuple[Any, Exception | None]
            try:
                served = cloudpickle.loads(payload)() if served is None else served
                reply = getattr(served, method)(*arguments), None
            except (RunError, SpecError) as error:
                reply = None, error
            except Exception as error:
                failure = WorkerError(f"in a worker process:\n{traceback.format_exc()}")
                vars(failure).update({key: value for key, value in vars(error).items() if isinstance(value, int)})
                reply = None, failure
            connection.send(reply)
    if served is not None:
        served.close()
