"""Past transitions, each with the discounted return that followed it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import require_room
from slm_lab.agent.returns import discounted_sum, next_columns
from slm_lab.space.rows import Columns

_ABANDONED = -1  # in place of the row of a transition whose episode will never end


class ReturnReplay:
    """A ring that is filled from rollouts. An episode may span many, and is drawn from only once it has ended.

    Until then, a transition's "return" is that so far, and its "discount" is the weight of whatever comes next.
    """

    def __init__(self, size: int, gamma: float, context: Context) -> None:
        self._capacity, self._gamma = int(min(size, context.most_transitions)), gamma
        require_room(self._capacity, context, "algorithm", "sil_max_size", state_share=1)
        self.columns: Columns = {}
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self._capacity)

    def add(self, rollout: Columns) -> None:
        """Take a rollout that is sorted by row and then by time. An episode's last reward stands for all after it."""
        goes_on = np.where(rollout["cut"], 0, self._gamma)
        is_open = rollout["cut"] & ~(rollout["terminated"] | rollout["truncated"])
        new = {name: rollout[name] for name in (*next_columns(rollout), "action", "row")} | {
            "return": discounted_sum(rollout["reward"], goes_on),
            "discount": discounted_sum(self._gamma * is_open, goes_on),
        }
        if self.columns:
            self._extend_open_episodes(new)
        else:
            self._allocate(new)
        count = min(len(goes_on), self._capacity)
        slots = np.arange(self.added, self.added + count) % self._capacity
        for name, column in self.columns.items():
            column[slots] = new[name][-count:]
        self.added += count

    def batches(self, count: int, size: int, rng: np.random.Generator) -> Iterator[Columns]:
        """Uniform draws from the episodes that have ended. There are none until one has."""
        complete = np.flatnonzero(self.columns["discount"][: len(self)] == 0)
        for _ in range(count if len(complete) else 0):
            slots = complete[rng.integers(len(complete), size=size)]
            yield {name: column[slots] for name, column in self.columns.items() if name != "discount"}

    def abandon(self, rows: np.ndarray) -> None:
        if self.columns:
            self.columns["row"][np.isin(self.columns["row"], rows) & (self.columns["discount"] > 0)] = _ABANDONED

    def get_state(self) -> dict[str, Any]:
        return {"added": self.added, "columns": {name: column[: len(self)] for name, column in self.columns.items()}}

    def set_state(self, state: dict[str, Any]) -> None:
        self._allocate(state["columns"])
        self.added = state["added"]
        for name, column in self.columns.items():
            column[: len(self)] = state["columns"][name]

    def _allocate(self, example: Columns) -> None:
        self.columns = {name: np.zeros((self._capacity, *new.shape[1:]), new.dtype) for name, new in example.items()}

    def _extend_open_episodes(self, new: Columns) -> None:
        """Each goes on with the first new transition of its row."""
        rows, firsts = np.unique(new["row"], return_index=True)
        waiting = np.flatnonzero(self.columns["discount"] > 0)
        waiting = waiting[np.isin(self.columns["row"][waiting], rows)]
        following = firsts[np.searchsorted(rows, self.columns["row"][waiting])]
        self.columns["return"][waiting] += self.columns["discount"][waiting] * new["return"][following]
        self.columns["discount"][waiting] *= new["discount"][following]
