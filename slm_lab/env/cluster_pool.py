"""Stepping copies on a Ray cluster. No memory is shared, so each side sends the bytes that it has changed."""

import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from slm_lab.env.pool import InWorker, Plan, Pool, lay_out, split_evenly
from slm_lab.workers.executor import Executor

Hire = Callable[[Callable[[], Any], int, float], Executor]  # given a factory, the most workers and the CPUs of each


class Changes(NamedTuple):
    where: np.ndarray  # a bit for each byte of the rows
    values: np.ndarray


class _Mirrored:
    """Some memory, and what the other side knows of it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._bytes = np.frombuffer(memory, np.uint8)
        self._known = self._bytes.copy()

    def changes(self) -> Changes:
        changed = self._bytes != self._known
        self._known[...] = self._bytes
        return Changes(np.packbits(changed), self._bytes[changed])

    def take(self, changes: Changes) -> None:
        changed = np.unpackbits(changes.where, count=len(self._bytes)).view(bool)
        self._bytes[changed] = self._known[changed] = changes.values


class _OnCluster:
    def open(self, plan: Plan, start: int, stop: int) -> None:
        rows, memory = lay_out(plan)
        self._rows, self._copies = _Mirrored(memory), InWorker(plan, start, stop, None, rows)

    def call(self, changes: Changes, method: str, *arguments: Any) -> tuple[Any, Changes]:
        self._rows.take(changes)
        return getattr(self._copies, method)(*arguments), self._rows.changes()

    def close(self) -> None:
        if hasattr(self, "_copies"):
            self._copies.close()


class ClusterPool(Pool):
    """Each worker takes `cpus`. They are hired at the first call, as many as there is room for."""

    def __init__(self, plan: Plan, hire: Hire, cpus: float) -> None:
        self._plan, self._hire, self._cpus = plan, hire, cpus
        self.rows, memory = lay_out(plan)
        self._mirrored = _Mirrored(memory)
        self._executor: Executor | None = None

    def first_env(self) -> None:
        return None

    def close(self) -> None:
        if self._executor:
            self._executor.close()

    def _send(self, method: str, *arguments: Any) -> None:
        if not self._executor:
            self._executor = self._hire(_OnCluster, self._plan.count, self._cpus)
            for slot, ends in enumerate(split_evenly(self._plan.count, self._executor.size)):
                self._executor.submit(slot, "open", self._plan, *ends)
            self._answers()
        changes = self._mirrored.changes()
        for slot in range(self._executor.size):
            self._executor.submit(slot, "call", changes, method, *arguments)

    def _finish(self, method: str, *arguments: Any) -> list[Any]:
        answers = self._answers()
        for _, changes in answers:
            self._mirrored.take(changes)
        return [answer for answer, _ in answers]

    def _answers(self) -> list[Any]:
        """Wait for every worker."""
        assert self._executor
        answers: dict[int, Any] = {}
        while len(answers) < self._executor.size:
            answers.update(self._executor.answers(timeout=1.0))
        for answer in answers.values():
            if isinstance(answer, Exception):
                raise answer
        return [answers[slot] for slot in sorted(answers)]
