"""Transitions that wait until their body has a use for them."""

from typing import Any

import numpy as np

from slm_lab.space.rows import Columns

_MOST_WAITING, _MOST_BYTES = 1024, 2**20  # for one body


class PendingTransitions:
    """A queue for each body of a group. Adding a tick's transitions takes no Python work per body."""

    def __init__(self, bodies: int, copies: int, largest_block: int) -> None:
        self._copies, self._most = copies, min(largest_block, _MOST_WAITING)
        self.columns: Columns = {}  # each of shape [bodies, room, ...]
        self.count = np.zeros(bodies, np.intp)
        self.needed = np.ones(bodies, np.intp)  # the count at which a body may be ready to train
        self._room = 0

    def add(self, transitions: Columns, body: np.ndarray) -> None:
        """`body` is that of each transition, in rising order."""
        if not self.columns:
            self._allocate(transitions)
        place = body * self._room + self.count[body]
        if self._copies > 1:
            place += np.arange(len(body)) - np.searchsorted(body, body)
            self.count += np.bincount(body, minlength=len(self.count))
        else:
            self.count[body] += 1
        for name, flat in self._flat.items():
            flat[place] = transitions[name]

    def due(self) -> np.ndarray:
        """Which bodies must take their transitions now."""
        return self.count >= np.minimum(self.needed, self._room - self._copies + 1)

    def take(self, body: int) -> Columns:
        """Empty a queue. The result is valid until the next `add`."""
        count, self.count[body] = self.count[body], 0
        return {name: column[body, :count] for name, column in self.columns.items()}

    def get_state(self) -> dict[str, Any]:
        waiting = np.arange(self._room) < self.count[:, None]
        columns = {name: column[waiting] for name, column in self.columns.items()}
        return {"count": self.count, "needed": self.needed, "columns": columns}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count[:], self.needed[:] = state["count"], state["needed"]
        if state["columns"]:
            self._allocate(state["columns"])
        for name, column in self.columns.items():
            column[np.arange(self._room) < self.count[:, None]] = state["columns"][name]

    def _allocate(self, example: Columns) -> None:
        size = sum(column.itemsize * int(np.prod(column.shape[1:])) for column in example.values())
        self._room = min(self._most - 1, _MOST_BYTES // size) + self._copies
        self._flat = {
            name: np.zeros((len(self.count) * self._room, *column.shape[1:]), column.dtype)
            for name, column in example.items()
        }
        self.columns = {name: flat.reshape(-1, self._room, *flat.shape[1:]) for name, flat in self._flat.items()}
