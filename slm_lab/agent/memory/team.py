"""A replay of joint transitions: what all of an agent's seats did on one step of one game."""

from typing import Any

import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory, MemorySettings, require_room
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count
from slm_lab.storage.state import Ring, restore_attributes


class TeamReplaySettings(MemorySettings):
    batch_size: Count = 64
    """Joint transitions in a batch."""
    max_size: Count = 1_000_000
    """The most joint transitions that it keeps."""


class TeamReplay(Memory):
    """A batch has a row for each seat of each joint transition, so `column.view(-1, seats, ...)` groups them.

    `present` says which seats have acted, and `next_present` which have a value at the next state. Other rows are 0,
    with every action legal. With `num_step_returns` above 1, a sample spans several steps, and has a `discount`.
    """

    Settings = TeamReplaySettings
    settings: TeamReplaySettings
    transient = ("columns", "added", "successor", "open", "rng")  # `get_state` has them

    def __init__(self, settings: TeamReplaySettings, context: Context) -> None:
        super().__init__(settings, context)
        group = context.groups[0]
        if not context.is_playback:
            _require_team(context)
        self.seats, self._copies = len(group.slots), group.copies
        self.capacity = max(int(min(settings.max_size, context.most_transitions / self.seats + 1)), group.copies)
        self.full_bytes = require_room(self.capacity * self.seats, context, "max_size")
        self.rng, self.added = context.rng("replay"), 0
        self.columns: Columns = {}
        self.successor = np.full(self.capacity, -1)  # the slot of the same game's next step
        self.open = np.full(group.copies, -1)  # the number of each copy's latest step, if its game goes on
        self._steps: int = getattr(context.agent.algorithm, "num_step_returns", None) or 1
        self._gamma: float = getattr(context.agent.algorithm, "gamma", 1.0)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Columns) -> None:
        seat, copy = np.divmod(transitions["row"], self._copies)
        copies, place = np.unique(copy, return_inverse=True)
        numbers = self.added + np.arange(len(copies))
        slots = numbers % self.capacity
        for name, values in (transitions | {"present": np.ones(len(seat), bool)}).items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self.capacity, self.seats, *values.shape[1:]), values.dtype)
            self.columns[name][slots] = name.endswith("mask")
            self.columns[name][slots[place], seat] = values
        self.added += len(copies)

        earlier = self.open[copies]
        linked = (earlier >= 0) & (earlier >= self.added - self.capacity)
        self.successor[earlier[linked] % self.capacity], self.successor[slots] = slots[linked], -1
        goes_on = np.bincount(place, ~(transitions["terminated"] | transitions["truncated"])) > 0
        self.open[copies] = np.where(goes_on, numbers, -1)

    def abandon(self, rows: np.ndarray) -> None:
        self.open[rows % self._copies] = -1

    def sample(self) -> Columns:
        first = last = self.rng.integers(len(self), size=self.settings.batch_size)
        reward, discount = self.columns["reward"][first], np.full((len(first), self.seats), self._gamma)
        for _ in range(self._steps - 1):
            goes_on = self.successor[last] >= 0
            last = np.where(goes_on, self.successor[last], last)
            reward = reward + goes_on[:, None] * discount * self.columns["reward"][last]
            discount[goes_on] *= self._gamma
        batch = {
            name: column[last if name.startswith(("next_", "terminated", "truncated")) else first]
            for name, column in self.columns.items()
        }
        batch |= {
            "reward": reward,
            "discount": discount,
            "next_present": self.columns["present"][last] & ~batch["terminated"],
        }
        return {name: column.reshape(-1, *column.shape[2:]) for name, column in batch.items()}

    def get_state(self) -> dict[str, Any]:
        rings = {name: Ring(column, self.added) for name, column in self.columns.items()}
        return {
            "columns": rings,
            "added": self.added,
            "successor": self.successor[: len(self)],
            "open": self.open,
            "rng": self.rng,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        restore_attributes(self, {name: state[name] for name in ("added", "open", "rng")})
        self.columns = {name: ring.with_room(self.capacity) for name, ring in state["columns"].items()}
        self.successor[: len(state["successor"])] = state["successor"]


def _require_team(context: Context) -> None:
    group = context.groups[0]
    needs = {
        "a PettingZoo game with a fixed set of seats": group.seats and not group.has_lives,
        "seats that all act at once": not getattr(group.env, "takes_turns", False),
        "one environment, whose seats have the same spaces": sum(other.a == group.a for other in group.env.groups)
        == len(context.envs)
        == 1,
        "share_weights": context.body is None,
    }
    for need in (need for need, holds in needs.items() if not holds):
        raise SpecError(f"joint transitions need {need}. Use DQN, or MAPPO.", "name")
