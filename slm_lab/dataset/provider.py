"""Batches of observations that worker processes keep ready, in shared memory."""

import math
import mmap
import multiprocessing
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from slm_lab.dataset.stage import Frames, Layout, Script, Stage
from slm_lab.workers.process import Worker
from slm_lab.workers.shared import shared_file


class Provider(IterableDataset[Frames]):
    """An iterator of Frames, a context manager and a torch dataset. Batch j depends only on the seed and j.

    A batch is never copied, and is yours to keep or change. Its memory is used again only once nothing refers to it.
    Each batch is given once, over all of a DataLoader's workers and epochs.
    """

    def __init__(self, script: Script, layout: Layout, batches: int | None, workers: int, queued: int) -> None:
        self._plan = script, layout, workers, queued
        self._batches = sys.maxsize if batches is None else batches
        self._next = multiprocessing.Value("q", 0)  # a DataLoader's workers count on together
        self._queue: _Queue | None = None

    def __iter__(self) -> Self:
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
        self._batches = 0
        if self._queue:
            self._queue.close()

    def _started(self) -> "_Queue":
        if self._queue is None or self._queue.owner != os.getpid():
            script, layout, workers, queued = self._plan
            sharing = loader.num_workers if (loader := get_worker_info()) else 1
            numbers = _numbers(self._next, self._batches)
            self._queue = _Queue(script, layout, numbers, math.ceil(workers / sharing), math.ceil(queued / sharing))
            weakref.finalize(self, self._queue.close)
        return self._queue


def _numbers(counter: Any, stop: int) -> Iterator[int]:
    while True:
        with counter.get_lock():
            number, counter.value = counter.value, counter.value + 1
        if number >= stop:
            return
        yield number


class _Queue:
    """All buffers lie in one file with no name, so nothing can be left behind."""

    def __init__(self, script: Script, layout: Layout, numbers: Iterator[int], workers: int, queued: int) -> None:
        self._layout, self._numbers, self.owner = layout, numbers, os.getpid()
        self._file = shared_file()
        self._stride = math.ceil(layout.bytes / mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self._buffers: list[mmap.mmap] = []
        self._free: list[int] = []
        self._ordered: deque[tuple[Worker, int]] = deque()  # each batch's worker and buffer, in order
        self._workers = [
            Worker(f"provider worker {index}", partial(Stage, script), self._file) for index in range(workers)
        ]
        for index in range(queued):
            self._order(self._workers[index % workers])

    def take(self) -> Frames:
        if not self._ordered:
            raise StopIteration
        worker, buffer = self._ordered.popleft()
        worker.receive()
        self._order(worker)
        whole = np.ndarray(self._layout.bytes, np.uint8, self._buffers[buffer])
        weakref.finalize(whole, self._free.append, buffer)  # every view of it has it as its base
        return self._layout.frames(whole)

    def close(self) -> None:
        if os.getpid() == self.owner:  # and not a fork of it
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
        worker.send("fill_batch", number, self._layout.size, buffer * self._stride)
        self._ordered.append((worker, buffer))
