"""Stepping copies in this process and in workers at once, through shared memory."""

import math
import mmap
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from slm_lab.env.base import Resumption
from slm_lab.env.findings import Findings
from slm_lab.space.rows import Allocator
from slm_lab.space.seeds import GlobalGenerators, derive_seed
from slm_lab.spec.errors import RunError
from slm_lab.workers.process import Worker, usable_cores
from slm_lab.workers.shared import shared_file

_ALIGNMENT = 64
_WAITING_SECONDS = 500e-6


class Plan(Protocol):
    """All that a process needs to step some of an environment's copies."""

    @property
    def count(self) -> int: ...

    @property
    def factory(self) -> Any:
        """What builds a copy. Its `registrations` are what a worker needs first."""

    def allocate(self, zeros: Allocator = np.zeros) -> Any:
        """The rows of all copies."""

    def stepper(self, rows: Any, start: int, stop: int, render_mode: str | None = None, given: Any = None) -> Any:
        """What steps the copies from `start` to `stop`. It has the methods of a Pool."""


class Pace(NamedTuple):
    """The seconds that one step takes, and those of them in which it uses a core."""

    seconds: float
    busy_seconds: float

    @property
    def mostly_waits(self) -> bool:
        return self.seconds > _WAITING_SECONDS and self.busy_seconds < self.seconds / 2


def measure_pace(reset: Callable[[], object], step: Callable[[], bool]) -> Pace | None:
    """Time a spare copy, whose `step` says if its episode has ended. Workers change the speed, never the results.

    It is None if the copy draws from a global generator: its results would depend on which process steps which copy.
    """
    generators = GlobalGenerators()
    before = generators.get_state()
    reset()
    times: list[tuple[float, float]] = []
    ended = False
    while not ended and len(times) < 20 and sum(seconds for seconds, _ in times) < 0.1:
        started, busy = time.perf_counter(), time.process_time()
        ended = step()
        times.append((time.perf_counter() - started, time.process_time() - busy))
    if not generators.is_at(before):
        generators.set_state(before)
        return None
    return Pace(*np.median(times, axis=0).tolist())


def split_evenly(count: int, shares: int) -> list[tuple[int, int]]:
    return list(pairwise(math.ceil(count * share / shares) for share in range(shares + 1)))


class _Carver:
    """Lays arrays one after another over some memory. With none, it only adds up their size."""

    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory, self.size = memory, 0

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        array = np.ndarray(shape, dtype, self._memory, self.size) if self._memory else np.empty(shape, dtype)
        self.size += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        return array


def _size_of(plan: Plan) -> int:
    plan.allocate(measure := _Carver())
    return measure.size


def lay_out(plan: Plan, descriptor: int = -1) -> tuple[Any, mmap.mmap]:
    """The rows, and the memory under them: a file's, or by default new. Every process gets the same layout."""
    memory = mmap.mmap(descriptor, _size_of(plan))
    return plan.allocate(_Carver(memory)), memory


def _in_worker(plan: Plan, start: int, stop: int, render_mode: str | None, descriptor: int) -> "InWorker":
    return InWorker(plan, start, stop, render_mode, lay_out(plan, descriptor)[0])


class InWorker:
    """Steps some of the copies, in a process other than the session's."""

    def __init__(self, plan: Plan, start: int, stop: int, render_mode: str | None, rows: Any) -> None:
        plan.factory.registrations.install()
        self._stepper, self._start = plan.stepper(rows, start, stop, render_mode), start

    def reset(self, seed: int) -> None:
        GlobalGenerators.seed(derive_seed(seed, "worker", self._start))
        self._stepper.reset(seed)

    def replay(self, seed: int, tracks: list[dict[str, Any]], findings: Findings) -> list[Resumption]:
        """A worker's global generators are not saved, so a copy that draws from them cannot go on exactly."""
        return self._stepper.replay(seed, tracks, replace(findings, restorable=False))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stepper, name)


class Pool:
    """Splits the copies evenly over `processes`, of which this one is the first if `here`.

    Where the copies are independent, the results are those of one process.
    """

    _is_stepping = False  # whether the workers have begun a step that has not been waited for

    def __init__(self, plan: Plan, processes: int, render_mode: str | None = None, here: bool = True) -> None:
        self._plan, self._render_mode = plan, render_mode
        self._bounds = split_evenly(plan.count, processes)
        self._file = shared_file()
        self._file.truncate(_size_of(plan))
        self.rows = lay_out(plan, self._file.fileno())[0]
        self._workers: list[Worker] = []
        self._local = [plan.stepper(self.rows, *self._bounds.pop(0))] if here else []

    def deal(self, seeds: list[int]) -> None:
        self._call("deal", seeds)

    def reset(self, seed: int) -> None:
        """Start an episode in every copy."""
        self._call("reset", seed)

    def begin_step(self) -> None:
        self._send("step")
        self._is_stepping = True

    def step(self) -> int:
        """Step each playing copy, or finish the step that has begun. Returns how many copies have stepped."""
        if not self._is_stepping:
            self._send("step")
        self._is_stepping = False
        return sum(self._finish("step"))

    def tracks(self) -> list[dict[str, Any]]:
        """For each copy, what `replay` needs."""
        return [track for share in self._call("tracks") for track in share]

    def replay(self, seed: int, tracks: list[dict[str, Any]], findings: Findings) -> list[Resumption]:
        """Bring the copies back, and say how that went for each."""
        return [outcome for share in self._call("replay", seed, tracks, findings) for outcome in share]

    def carried(self) -> list[Any]:
        """For each copy, the attributes that have changed."""
        return [attributes for share in self._call("carried") for attributes in share]

    def take_carried(self, carried: list[Any]) -> None:
        self._call("take_carried", carried)

    def set_attr(self, name: str, encoded: str) -> None:
        self._call("set_attr", name, encoded)

    def first_env(self) -> Any:
        """None if it is in another process."""
        return self._local[0].first_env() if self._local else None

    def render(self) -> Any:
        """The first copy draws in its worker."""
        self._start_workers()
        self._workers[0].send("render")
        return self._workers[0].receive()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._file.close()
        for stepper in self._local:
            stepper.close()

    def _start_workers(self) -> None:
        spins = bool(self._local) and len(self._bounds) < usable_cores()  # each process has a core, and waits briefly
        for start, stop in self._bounds[len(self._workers) :]:
            copies = partial(_in_worker, self._plan, start, stop, self._render_mode)
            self._workers.append(
                Worker(f"the worker for copies {start} to {stop - 1}", copies, self._file, spins=spins)
            )

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        if self._is_stepping:
            raise RunError(
                f"the copies are stepping, and cannot {method}. Do it in a callback, or turn off meta.overlap."
            )
        self._send(method, *arguments)
        return self._finish(method, *arguments)

    def _send(self, method: str, *arguments: Any) -> None:
        if len(self._workers) < len(self._bounds):
            self._start_workers()
        for worker in self._workers:
            worker.send(method, *arguments)

    def _finish(self, method: str, *arguments: Any) -> list[Any]:
        """Do this process's share of a call that has been sent, and wait for the workers' shares."""
        answers = [getattr(stepper, method)(*arguments) for stepper in self._local]
        return answers + [worker.receive() for worker in self._workers]
