"""Memories that give each transition once, and then forget it."""

from typing import Any

import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory, require_room
from slm_lab.space.rows import Columns


class OnPolicyBatchReplay(Memory):
    """Gives a rollout of `horizon` transitions for each row, on average: rows need not keep in step.

    A rollout is sorted by row, and then by time. Its `cut` column marks the last of each unbroken sequence.
    """

    on_policy = True
    saved = ("columns", "size")

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.horizon: int = context.agent.algorithm.horizon
        self.columns: Columns = {}
        self.size = 0
        self._capacity, self._wanted = 0, self.horizon * context.rows
        require_room(min(self._wanted, context.max_frame), context, state_share=4)

    def __len__(self) -> int:
        return self.size

    def ready(self) -> bool:
        return self.size >= self._wanted

    def add(self, transitions: Columns) -> None:
        start, stop = self.size, self.size + len(transitions["row"])
        if stop > self._capacity:
            self._grow(transitions, 2 * stop)
        for name, column in self.columns.items():
            column[start:stop] = transitions[name]
        self.size = stop

    def sample(self) -> Columns:
        return self._take(np.arange(self.size) < self._wanted)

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
    saved = (*OnPolicyBatchReplay.saved, "episodes")  # type: ignore[assignment]

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.episodes = 0

    def ready(self) -> bool:
        return self.episodes >= self.horizon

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
