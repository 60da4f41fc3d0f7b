"""Waiting for a message without sleeping, since a core that has slept is slow to wake."""

import os
import time
from multiprocessing.connection import Connection

_SPIN_SECONDS = 1e-3
_CROWDED_SECONDS = 2e-3  # a turn that was given up for longer has gone to another process
_PAUSE_SECONDS = 0.2


class Spinner:
    """It spins only while no other process wants the core. Where one does, a sleeper gets its turn sooner."""

    def __init__(self) -> None:
        self._paused_until = 0.0

    def wait_briefly(self, connection: Connection) -> None:
        """Return once a message has come, or after a moment."""
        started = now = time.perf_counter()
        if now < self._paused_until or not hasattr(os, "sched_yield"):
            return
        while now < started + _SPIN_SECONDS and not connection.poll():
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _CROWDED_SECONDS:
                self._paused_until = now + _PAUSE_SECONDS
