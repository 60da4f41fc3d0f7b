"""An object that lives in a child process and is called from the parent.

The child is a fresh interpreter that imports only what the object needs. It never imports `__main__`, so a script
needs no guard, and it ends when the parent's side of the connection closes. If the parent is killed, the child is
too, at once, with all that it has started. It inherits no descriptor, so all this works on Windows too.
"""

import atexit
import contextlib
import faulthandler
import gc
import math
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from multiprocessing import reduction
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import IO, Any

import cloudpickle
import psutil

from slm_lab.spec.errors import MachineError, RunError, SpecError
from slm_lab.workers.spinning import Spinner
from slm_lab.workers.warned import collect_warnings, show_warning

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from slm_lab.workers.process import serve; serve()"
# A process that one of these has ended was stopped from outside: for want of memory, or by a person or a scheduler.
_OUTSIDE_SIGNALS = {getattr(signal, name, None) for name in ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGBUS")}


class WorkerError(Exception):
    """Code in a worker raised. The message holds its traceback, and its integer attributes are carried over."""


class WorkerLostError(RunError):
    """A worker's process is gone."""


class WorkerKilledError(WorkerLostError, MachineError):
    """It did not end by itself."""


def usable_cores() -> int:
    """Those that this process may run on, or fewer if a container's quota or Slurm says so."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or its quota is "max"
        quota, period = _CPU_QUOTA.read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(min(limits), 1)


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

    Given a `shared` file, it builds `factory(descriptor)` with the child's own descriptor of that. The child's
    warnings are shown by the parent. All that a `quiet` child prints or warns of is dropped. If it `spins`, each side
    keeps its core awake for a moment while it waits for the other.
    """

    def __init__(
        self,
        name: str,
        factory: Callable[..., object],
        shared: IO[bytes] | None = None,
        quiet: bool = False,
        spins: bool = False,
    ) -> None:
        self.name, self.awaited, self._quiet = name, False, quiet
        self._spinner = Spinner() if spins else None
        self._payload, self._shared, self._key = cloudpickle.dumps(factory), shared, secrets.token_bytes(32)
        self._connections: list[Any] = []  # the one for calls, and one on which the child only waits for it to close
        self._process = subprocess.Popen(
            [sys.executable, "-c", _CHILD, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the parent, which stops in good order.
            start_new_session=os.name == "posix",
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._closed = False

    @cached_property
    def connection(self) -> Any:
        """It is made on first use, so that several children can start side by side."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        os.write(stdin.fileno(), self._key.hex().encode() + b"\n")
        line = next((line for line in stdout if line.startswith(b"listening ")), None)
        if line is None:
            raise EOFError
        _, pid, address = line.split()
        self._connections = [Client(os.fsdecode(bytes.fromhex(address.decode())), authkey=self._key) for _ in range(2)]
        self._connections[0].send((self._payload, self._shared is not None, self._spinner))
        if self._shared:
            reduction.send_handle(self._connections[0], _as_handle(self._shared.fileno()), int(pid))
        return self._connections[0]

    def send(self, method: str, *arguments: object) -> None:
        self.awaited = True
        with contextlib.suppress(OSError, EOFError):  # `receive` reports a dead worker
            self.connection.send_bytes(
                cloudpickle.dumps((method, arguments)) if arguments else pickle.dumps((method, ()))
            )

    def receive(self) -> Any:
        try:
            if self._spinner:
                self._spinner.wait_briefly(self.connection)
            result, error, warned = self.connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            if -status in _OUTSIDE_SIGNALS:
                cause = "The system may have run out of memory"
                raise WorkerKilledError(f"{self.name} died, with exit status {status}. {cause}.") from None
            raise WorkerLostError(f"{self.name} died, with exit status {status}") from None
        self.awaited = False
        for warning in () if self._quiet else warned:
            show_warning(*warning)
        if error is not None:
            raise error
        return result

    @property
    def has_started(self) -> bool:
        return bool(self._connections)

    def hang_up(self) -> None:
        """Have the child close its object and exit."""
        if self._connections:
            self._connections[0].close()

    def close(self, patience: float = 2.0) -> None:
        """Hang up, and kill the child if it has not exited after these seconds, with all that it has started."""
        if self._closed:
            return
        self._closed = True
        self.hang_up()
        deadline = time.monotonic() + patience * self.has_started
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        _kill_family(self._process.pid, is_alive=self._process.poll() is None)
        self._process.wait()
        for stream in (*self._connections, self._process.stdin, self._process.stdout):
            if stream:
                stream.close()


def _kill_family(pid: int, is_alive: bool) -> None:
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family = [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)] if is_alive else []
    if hasattr(os, "killpg"):  # where there are process groups, this reaches orphans too
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _as_handle(descriptor: int) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(descriptor)
    return descriptor


def _as_descriptor(handle: int) -> int:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.open_osfhandle(handle, os.O_RDWR)
    return handle


def _die_with_parent(lifeline: Any) -> None:
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv_bytes()
    _kill_family(os.getpid(), is_alive=True)


def _accept_parent() -> list[Any]:
    """Listen on a local socket or pipe, for the one process that knows the key."""
    key = bytes.fromhex(sys.stdin.readline())
    if not key:  # the parent is gone
        os._exit(0)
    name = f"slm_lab_{secrets.token_hex(12)}"
    address = {"linux": f"\0{name}", "win32": rf"\\.\pipe\{name}"}.get(sys.platform, f"/tmp/{name}")
    giving_up = threading.Timer(60, os._exit, [1])
    giving_up.start()
    with Listener(address, authkey=key) as listener:
        print("\nlistening", os.getpid(), os.fsencode(address).hex(), flush=True)
        connections = [listener.accept() for _ in range(2)]
    giving_up.cancel()
    os.dup2(2, 1)  # the parent's standard output may be a JSON document
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return connections


def serve() -> None:
    """The child's side."""
    faulthandler.enable()
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to all, and the parent must save first
    connection, lifeline = _accept_parent()
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    served: Any = None
    warned = collect_warnings()
    with contextlib.suppress(EOFError, OSError):
        payload, shares_file, spinner = connection.recv()
        shared = [_as_descriptor(reduction.recv_handle(connection))] if shares_file else []
        while True:
            if spinner:
                spinner.wait_briefly(connection)
            call = connection.recv_bytes()
            reply: tuple[Any, Exception | None]
            try:
                if served is None:
                    with first_imports():
                        factory = partial(cloudpickle.loads(payload), *shared)
                    served = factory()
                method, arguments = pickle.loads(call)
                reply = getattr(served, method)(*arguments), None
            except Exception as error:
                reply = None, sendable(error)
            is_plain = reply[1] is None and isinstance(reply[0], int | None)
            connection.send_bytes((pickle if is_plain else cloudpickle).dumps((*reply, warned)))
            warned.clear()
    if served is not None:
        served.close()
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(0)  # tearing the interpreter down takes half a second once torch is loaded


def sendable(error: BaseException) -> Exception:
    """An error in a form that another process can raise. One of the user's code becomes its traceback."""
    if isinstance(error, RunError | SpecError):
        return error
    if fault := MachineError.behind(error):
        return fault
    failure = WorkerError("in a worker process:\n" + "".join(traceback.format_exception(error)))
    vars(failure).update({key: value for key, value in vars(error).items() if isinstance(value, int)})
    return failure
