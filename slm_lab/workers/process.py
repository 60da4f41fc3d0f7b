"""An object that lives in a child process and is called from the parent.

The child is a fresh interpreter that imports only what the object needs. It never imports `__main__`, so a script
needs no guard, and it ends when the parent's side of the connection closes. If the parent is killed, the child is
too, at once, with all that it has started.
"""

import atexit
import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from slm_lab.spec.errors import RunError, SpecError
from slm_lab.workers.warned import collect_warnings, show_warning

_CHILD = "import sys; sys.path[:] = sys.argv[3:]; from slm_lab.workers.process import serve; serve(*sys.argv[1:3])"


class WorkerError(Exception):
    """Code in a worker raised. The message holds its traceback, and its integer attributes are carried over."""


class WorkerLostError(RunError):
    """A worker's process is gone."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def first_imports() -> Iterator[None]:
    """For a process of the lab's own. Searching torch's objects for garbage takes a fifth of its start and its exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Worker:
    """Builds `factory()` in a child. Each `send` of a method call is answered by one `receive`.

    The child's warnings are shown by the parent. All that a `quiet` child prints or warns of is dropped.
    """

    def __init__(
        self, name: str, factory: Callable[[], object], pass_fds: Sequence[int] = (), quiet: bool = False
    ) -> None:
        self.name, self.awaited, self._quiet = name, False, quiet
        payload = cloudpickle.dumps(factory)
        near, far = socket.socketpair()
        lifeline, self._lifeline = socket.socketpair()  # nothing is sent: the child only waits for it to close
        with far, lifeline:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(far.fileno()), str(lifeline.fileno()), *map(str, sys.path)],
                pass_fds=(far.fileno(), lifeline.fileno(), *pass_fds),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if quiet else 2,  # the parent's standard output may be a JSON document
                stderr=subprocess.DEVNULL if quiet else None,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which stops in good order
            )
        self.connection = Connection(near.detach())
        with contextlib.suppress(OSError):
            self.connection.send_bytes(payload)

    def send(self, method: str, *arguments: object) -> None:
        self.awaited = True
        with contextlib.suppress(OSError):  # `receive` reports a dead worker
            self.connection.send_bytes(
                cloudpickle.dumps((method, arguments)) if arguments else pickle.dumps((method, ()))
            )

    def receive(self) -> Any:
        try:
            result, error, warned = self.connection.recv()
        except (EOFError, OSError):
            raise WorkerLostError(f"{self.name} died, with exit status {self._process.wait()}") from None
        self.awaited = False
        for warning in () if self._quiet else warned:
            show_warning(*warning)
        if error is not None:
            raise error
        return result

    def close(self, patience: float = 2.0) -> None:
        """Let the child close its object and exit, and kill it if it does not."""
        self.connection.close()
        deadline = time.monotonic() + patience
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._lifeline.fileno() >= 0:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._lifeline.close()


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(descriptor: str, lifeline: str) -> None:
    """The child's side."""
    os.set_inheritable(int(descriptor), False)  # a program that it starts must not hide its death from the parent
    threading.Thread(target=_die_with_parent, args=(int(lifeline),), daemon=True).start()
    faulthandler.enable()
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to all, and the parent must save first
    connection = Connection(int(descriptor))
    served: Any = None
    warned = collect_warnings()
    with contextlib.suppress(EOFError, OSError):
        payload = connection.recv_bytes()
        while True:
            call = connection.recv_bytes()
            reply: tuple[Any, Exception | None]
            try:
                if served is None:
                    with first_imports():
                        factory = cloudpickle.loads(payload)
                    served = factory()
                method, arguments = pickle.loads(call)
                reply = getattr(served, method)(*arguments), None
            except (RunError, SpecError) as error:
                reply = None, error
            except Exception as error:
                failure = WorkerError(f"in a worker process:\n{traceback.format_exc()}")
                vars(failure).update({key: value for key, value in vars(error).items() if isinstance(value, int)})
                reply = None, failure
            is_plain = reply[1] is None and isinstance(reply[0], int | None)
            connection.send_bytes((pickle if is_plain else cloudpickle).dumps((*reply, warned)))
            warned.clear()
    if served is not None:
        served.close()
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(0)  # tearing the interpreter down takes half a second once torch is loaded
