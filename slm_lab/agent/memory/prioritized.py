"""Prioritised experience replay (Schaul et al. 2016, arXiv:1511.05952)."""

from typing import Any

import numba
import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.memory.replay import Replay, ReplaySettings
from slm_lab.agent.schedules import Schedule
from slm_lab.space.rows import Columns
from slm_lab.spec.settings import NonNegative


class PrioritizedSettings(ReplaySettings):
    alpha: NonNegative = 0.6
    """A transition's priority is (|error| + epsilon) to this power."""
    epsilon: NonNegative = 1e-4
    """Keeps a transition with no error from never being drawn."""
    beta_spec: Schedule = Schedule(start_val=0.4, end_val=1.0)
    """The power of the importance weights. 1 removes the sampling bias, and 0 leaves it."""


@numba.njit
def set_leaves(tree: np.ndarray, slots: np.ndarray, priorities: np.ndarray) -> None:
    """In a sum tree, node i holds the sum of nodes 2i and 2i + 1. The second half of the array is the leaves."""
    for index in range(len(slots)):
        node = len(tree) // 2 + slots[index]
        tree[node] = priorities[index]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@numba.njit
def find_leaves(tree: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The slot at each fraction of the total priority. Rounding never leads to an empty one."""
    slots = np.empty(len(fractions), np.intp)
    for index in range(len(fractions)):
        node, rest = 1, fractions[index] * tree[1]
        while node < len(tree) // 2:
            node *= 2
            if rest >= tree[node] and tree[node + 1] > 0:
                rest -= tree[node]
                node += 1
        slots[index] = node - len(tree) // 2
    return slots


class PrioritizedReplay(Replay):
    """Draws in proportion to priority, and adds a `weight` column. A new transition has the highest priority yet."""

    Settings = PrioritizedSettings
    settings: PrioritizedSettings
    samples_evenly = False
    transient = ("tree", "highest", "ranked", "_drawn")

    def __init__(self, settings: PrioritizedSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.tree = np.zeros(2 << (self.capacity - 1).bit_length())
        self.highest = 1.0
        self.ranked = 0  # how many transitions have been given a priority
        self._drawn = np.zeros(0, np.intp)

    def draw(self) -> np.ndarray:
        new = np.arange(max(self.ranked, self.added - self.capacity), self.added) % self.capacity
        set_leaves(self.tree, new, np.full(len(new), self.highest))
        self.ranked, size = self.added, self.settings.batch_size
        return find_leaves(self.tree, (self.rng.permutation(size) + self.rng.random(size)) / size)

    def read(self, slots: np.ndarray) -> Columns:
        self._drawn, priority = slots, self.tree[len(self.tree) // 2 + slots]
        return super().read(slots) | {
            "weight": (priority.min() / priority) ** self.settings.beta_spec.at(self.context.frame)
        }

    def take_errors(self, errors: np.ndarray) -> None:
        priority = np.maximum((np.abs(errors, dtype=np.float64) + self.settings.epsilon) ** self.settings.alpha, 1e-12)
        set_leaves(self.tree, self._drawn, priority)
        self.highest = max(self.highest, float(priority.max()))

    def get_state(self) -> dict[str, Any]:
        priority = self.tree[len(self.tree) // 2 :][: len(self)]
        return super().get_state() | {"priority": priority, "highest": self.highest, "ranked": self.ranked}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        set_leaves(self.tree, np.arange(len(self)), state["priority"])
        self.highest, self.ranked = state["highest"], state["ranked"]
