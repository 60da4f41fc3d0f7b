"""Batches of observations that worker processes keep ready, in shared memory."""

import math
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Self

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from slm_lab.dataset.stage import Frames, Script, Stage
from slm_lab.workers.process import Worker


class Provider(IterableDataset[Frames]):
    """An iterator of Frames, a context manager and a torch dataset. Batch j depends only on the seed and j.

    A batch is never copied, and is yours to keep or change. Its memory is used again only once nothing refers to it.
    """

    def __init__(self, script: Script, layout: np.dtype, batches: int | None, workers: int, queued: int) -> None:
        self._plan = script, layout, batches, workers, queued
        self._queue: _Queue | None = None
        self._share = 0, 1  # its first batch, and the step to the next

    def __iter__(self) -> Iterator[Frames]:
        if loader := get_worker_info():  # each of a DataLoader's own workers takes a share of the batches
            own = Provider(*self._plan)
            own._share = loader.id, loader.num_workers
            return own
        return self

    def __next__(self) -> Frames:
        try:
            return self._started().take()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        self._started()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers. It then gives no more batches."""
        if self._queue:
            self._queue.close()

    def _started(self) -> "_Queue":
        if self._queue is None:
            script, layout, batches, workers, queued = self._plan
            first, step = self._share
            numbers = count(first, step) if batches is None else iter(range(first, batches, step))
            self._queue = _Queue(script, layout, numbers, max(workers // step, 1), math.ceil(queued / step))
            weakref.finalize(self, self._queue.close)
        return self._queue


class _Queue:
    """All buffers lie in one file with no name, so nothing can be left behind."""

    def __init__(self, script: Script, layout: np.dtype, numbers: Iterator[int], workers: int, queued: int) -> None:
        self._layout, self._numbers, self._owner = layout, numbers, os.getpid()
        in_memory = hasattr(os, "memfd_create")
        self._file = os.fdopen(os.memfd_create("batches"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self._stride = math.ceil(layout.itemsize / mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self._buffers: list[mmap.mmap] = []
        self._free: list[int] = []
        self._ordered: deque[tuple[Worker, int]] = deque()  # each batch's worker and buffer, in order
        stage, shared = partial(Stage, script), [self._file.fileno()]
        self._workers = [Worker(f"provider worker {index}", stage, shared) for index in range(workers)]
        for index in range(queued):
            self._order(self._workers[index % workers])

    def take(self) -> Frames:
        if not self._ordered:
            raise StopIteration
        worker, buffer = self._ordered.popleft()
        worker.receive()
        self._order(worker)
        whole = np.ndarray((), self._layout, self._buffers[buffer])
        weakref.finalize(whole, self._free.append, buffer)  # every view of it has it as its base
        return Frames(whole["observations"], whole["first"])

    def close(self) -> None:
        if os.getpid() == self._owner:  # and not a fork of it
            for worker in self._workers:
                worker.close(patience=0.2)
        self._workers, self._buffers = [], []
        self._ordered.clear()
        self._file.close()

    def _order(self, worker: Worker) -> None:
        if (number := next(self._numbers, None)) is None:
            return
        if not self._free:
            self._file.truncate((len(self._buffers) + 1) * self._stride)
            self._free.append(len(self._buffers))
            self._buffers.append(mmap.mmap(self._file.fileno(), self._stride, offset=len(self._buffers) * self._stride))
        buffer = self._free.pop()
        worker.send("fill_batch", number, self._layout["first"].shape[0], self._file.fileno(), buffer * self._stride)
        self._ordered.append((worker, buffer))
