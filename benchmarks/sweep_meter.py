"""The sweep's cases, and how their time and memory are measured."""

import contextlib
import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Clock = Callable[[], float]
_SAMPLE_SECONDS, _SAMPLES_A_SEARCH = 0.02, 10  # looking for new children takes milliseconds


class Job(NamedTuple):
    work: Callable[[], Any]
    baseline: Callable[[Any], float]  # seconds, given what the work returned


class Case(NamedTuple):
    """`prepare` is given `size` or ten times that, and a folder that does not exist yet. It is not timed."""

    name: str
    size: int
    unit: str
    baseline: str
    prepare: Callable[[int, Path], Job]
    warms_up: bool = True  # a new process gains nothing from that


class Reading(NamedTuple):
    seconds: float
    baseline: float
    peak: int  # bytes, of this process and its children, above what it held before


def cpu_time() -> float:
    """Of this process, and of the children that have ended."""
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system


class _Peak(threading.Thread):
    """Samples resident memory until it is told that the work is `done`."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        gc.collect()
        with contextlib.suppress(AttributeError):  # glibc keeps freed memory, which would hide the next case's needs
            ctypes.CDLL(None).malloc_trim(0)
        self._process, self.done = psutil.Process(), threading.Event()
        self._before = self._process.memory_info().rss
        self.bytes, self.cpu = 0, 0.0

    def run(self) -> None:
        for sample in count():
            if not sample % _SAMPLES_A_SEARCH:  # before the wait: a child that just forked shows its parent's memory
                family = [self._process, *self._process.children(recursive=True)]
            last, held = self.done.wait(_SAMPLE_SECONDS), 0
            for process in family:
                with contextlib.suppress(psutil.Error):
                    held += process.memory_info().rss
            self.bytes, self.cpu = max(self.bytes, held - self._before), time.thread_time()
            if last:
                return


def measure(job: Job, clock: Clock) -> Reading:
    peak = _Peak()
    peak.start()
    started = clock()
    try:
        result = job.work()
        seconds = clock() - started - (peak.cpu if clock is cpu_time else 0)
    finally:
        peak.done.set()
        peak.join()
    return Reading(seconds, job.baseline(result), peak.bytes)
