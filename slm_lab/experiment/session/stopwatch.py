"""A session's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from slm_lab.compute.compiler import Compiler


class Stopwatch:
    """Wall time, and the part of it spent training: all but compiling and whatever runs `aside`."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.start()

    def start(self) -> None:
        self._started, self._aside = time.perf_counter(), 0.0
        self._stopped: float | None = None

    @property
    def wall(self) -> float:
        return (self._stopped or time.perf_counter()) - self._started

    @property
    def training(self) -> float:
        return max(self.wall - self._aside - self._compiler.seconds, 0.0)

    def get_state(self) -> dict[str, float]:
        return {"wall": self.wall, "aside": self.wall - self.training}

    def set_state(self, state: dict[str, float]) -> None:
        self._started -= state["wall"]
        self._aside += state["aside"]

    @contextmanager
    def aside(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._aside += time.perf_counter() - started

    def stop(self) -> None:
        self._stopped = time.perf_counter()
