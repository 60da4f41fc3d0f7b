"""Torch's process-wide settings, and keeping its threads from spinning on cores that others need."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from slm_lab.compute.torch_internals import NATIVE_LIBRARY

_LOOK_SECONDS = 0.2
_BUSY_CORES = 0.3  # that others may take from those that the threads need, before the threads stop spinning


@contextmanager
def torch_settings(threads: int, deterministic: bool = False) -> Iterator[None]:
    """Set what shapes torch's results, for a while."""
    before = torch.get_num_threads()
    switched = deterministic and not torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads)
    if switched:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        if switched:
            torch.use_deterministic_algorithms(False)


@contextmanager
def sharing_cores(threads: int) -> Iterator[None]:
    """While other work takes cores that this many threads need, have them sleep as they wait for each other.

    GNU OpenMP's threads spin, which is quickest on an idle machine. On a busy one they spin on the very core that the
    thread they wait for needs, and a step can take a hundred times as long. This never changes results.
    """
    if threads == 1 or not hasattr(os, "sched_getaffinity") or not hasattr(_openmp(), "GOMP_parallel"):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch_cores, args=(threads, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch_cores(threads: int, done: threading.Event) -> None:
    cores = sorted(os.sched_getaffinity(0))

    def others_seconds() -> float:
        """The time that these cores have not been idle, less this process's own, from an arbitrary start."""
        times = psutil.cpu_times(percpu=True)
        idle = sum(times[core].idle + times[core].iowait for core in cores if core < len(times))
        return len(cores) * time.monotonic() - idle - time.process_time()

    release: threading.Event | None = _stop_spinning()
    before = others_seconds()
    while not done.wait(_LOOK_SECONDS):
        before, taken = (now := others_seconds()), (now - before) / _LOOK_SECONDS
        if threads + taken > len(cores) + _BUSY_CORES:
            release = release or _stop_spinning()
        elif release:
            release.set()
            release = None
    if release:
        release.set()


def _stop_spinning() -> threading.Event:
    """Until the event is set.

    The wait policy is read once, as torch is imported. But OpenMP also stops spinning while it manages more threads
    than there are cores, so this starts a team of that size which does nothing.
    """
    release = threading.Event()

    def hold_idle_team() -> None:
        _openmp().GOMP_parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
        release.wait()

    threading.Thread(target=hold_idle_team, daemon=True).start()
    return release


def _openmp() -> ctypes.CDLL:
    """The copy that torch has loaded."""
    return ctypes.CDLL(NATIVE_LIBRARY)
