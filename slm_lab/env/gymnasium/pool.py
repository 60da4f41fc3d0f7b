"""Stepping copies in this process and in workers at once, through shared memory."""

import math
import mmap
import tempfile
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from slm_lab.env.gymnasium.copies import Blueprint, Copies
from slm_lab.space.rows import Rows, row_bytes
from slm_lab.space.seeds import GlobalGenerators, derive_seed
from slm_lab.workers.process import Worker

_ALIGNMENT = 64


def _shared_rows(plan: Blueprint, descriptor: int) -> Rows:
    """The rows laid over a file. Every process that does this gets the same layout."""
    memory, offset = mmap.mmap(descriptor, 0), 0

    def carve(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        nonlocal offset
        array = np.ndarray(shape, dtype, memory, offset)
        offset += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        return array

    return plan.allocate(carve)


class _WorkerCopies(Copies):
    def __init__(self, plan: Blueprint, descriptor: int, start: int, stop: int) -> None:
        super().__init__(plan, _shared_rows(plan, descriptor), start, stop)

    def reset(self, seed: int) -> None:
        GlobalGenerators.seed(derive_seed(seed, "worker", self._start))
        super().reset(seed)


class Pool:
    """Splits the rows evenly over `processes`, this one included. The results are those of one process."""

    def __init__(self, plan: Blueprint, processes: int) -> None:
        self._plan = plan
        self._bounds = list(pairwise(math.ceil(plan.count * share / processes) for share in range(processes + 1)))
        layout = Rows.layout(plan.states, plan.actions, plan.extras, len(plan.info.keys))
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it has no name, so nothing can be left behind
        self._file.truncate(plan.count * row_bytes(layout) + len(layout) * _ALIGNMENT)
        self.rows = _shared_rows(plan, self._file.fileno())
        self._workers: list[Worker] = []
        self._own = Copies(plan, self.rows, *self._bounds[0])

    def reset(self, seed: int) -> None:
        self._call("reset", seed)

    def step(self) -> int:
        return sum(self._call("step"))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._file.close()
        self._own.close()

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        for start, stop in self._bounds[1 + len(self._workers) :]:
            descriptor = self._file.fileno()
            copies = partial(_WorkerCopies, self._plan, descriptor, start, stop)
            self._workers.append(Worker(f"the worker for copies {start} to {stop - 1}", copies, [descriptor]))
        for worker in self._workers:
            worker.send(method, *arguments)
        return [getattr(self._own, method)(*arguments), *(worker.receive() for worker in self._workers)]
