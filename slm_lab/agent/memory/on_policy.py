"""Memories that give each transition once, and then forget it."""

import sys
from typing import ClassVar

import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory, MemorySettings, require_room
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError


class OnPolicyBatchReplay(Memory):
    """Gives a rollout of `horizon` transitions for each row, on average: rows need not keep in step.

    A rollout is sorted by row, and then by time. Its `cut` column marks the last of each unbroken sequence.
    """

    on_policy = True
    largest_block = sys.maxsize
    transient: ClassVar[tuple[str, ...]] = ("columns", "size", "_capacity", "episodes")  # `get_state` has them

    def __init__(self, settings: MemorySettings, context: Context) -> None:
        super().__init__(settings, context)
        self.horizon: int = getattr(context.agent.algorithm, "horizon", 0)
        if not self.horizon:
            raise SpecError(f"{settings.name} needs the algorithm's settings to have a `horizon`", "name")
        self.columns: Columns = {}
        self.size = 0
        self._capacity, self.wanted = 0, self.horizon * context.rows
        require_room(self.wanted, context, state_share=4)

    def __len__(self) -> int:
        return self.size

    def ready(self) -> bool:
        return self.size >= self.wanted

    def missing(self) -> int:
        return self.wanted - self.size

    def add(self, transitions: Columns) -> None:
        start, stop = self.size, self.size + len(transitions["row"])
        if stop > self._capacity:
            self._grow(transitions, 2 * stop)
        for name, column in self.columns.items():
            column[start:stop] = transitions[name]
        self.size = stop

    def sample(self) -> Columns:
        return self._take(np.arange(self.size) < self.wanted)

    def abandon(self, rows: np.ndarray) -> None:
        if self.size:
            _, from_end = np.unique(self.columns["row"][: self.size][::-1], return_index=True)
            last = self.size - 1 - from_end
            last = last[np.isin(self.columns["row"][last], rows)]
            self.columns["truncated"][last] |= ~self.columns["terminated"][last]

    def get_state(self) -> Columns:
        return {name: column[: self.size] for name, column in self.columns.items()}

    def set_state(self, state: Columns) -> None:
        self.columns, self.size, self._capacity = {}, 0, 0
        if state:
            self.add(state)

    def _take(self, chosen: np.ndarray) -> Columns:
        taken, kept = np.flatnonzero(chosen), np.flatnonzero(~chosen)
        taken = taken[np.argsort(self.columns["row"][taken], kind="stable")]
        rollout = {name: column.take(taken, axis=0) for name, column in self.columns.items()}
        for column in self.columns.values():
            column[: len(kept)] = column[kept]
        self.size = len(kept)
        last_of_row = np.append(rollout["row"][1:] != rollout["row"][:-1], True)
        return rollout | {"cut": rollout["terminated"] | rollout["truncated"] | last_of_row}

    def _grow(self, example: Columns, capacity: int) -> None:
        grown = {name: np.zeros((capacity, *column.shape[1:]), column.dtype) for name, column in example.items()}
        for name, column in self.columns.items():
            grown[name][: self.size] = column[: self.size]
        self.columns, self._capacity = grown, capacity


class OnPolicyReplay(OnPolicyBatchReplay):
    """Gives whole episodes, once `horizon` of them have ended. Other rows' open episodes wait for their end."""

    whole_episodes = True

    def __init__(self, settings: MemorySettings, context: Context) -> None:
        super().__init__(settings, context)
        self.episodes = 0

    def ready(self) -> bool:
        return self.episodes >= self.horizon

    def missing(self) -> int:
        return sys.maxsize

    def abandon(self, rows: np.ndarray) -> None:
        super().abandon(rows)
        self.set_state({name: column.copy() for name, column in self.get_state().items()})

    def set_state(self, state: Columns) -> None:
        self.episodes = 0  # `add` counts them again
        super().set_state(state)

    def add(self, transitions: Columns) -> None:
        super().add(transitions)
        self.episodes += int(np.count_nonzero(transitions["terminated"] | transitions["truncated"]))

    def sample(self) -> Columns:
        row = self.columns["row"][: self.size]
        ends = np.flatnonzero((self.columns["terminated"] | self.columns["truncated"])[: self.size])
        last_end = np.full(self.context.rows, -1)
        np.maximum.at(last_end, row[ends], ends)
        self.episodes = 0
        return self._take(np.arange(self.size) <= last_end[row])
