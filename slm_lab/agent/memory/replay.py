"""Experience replay."""

from typing import Any, Self

import numpy as np
from pydantic import model_validator

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory, MemorySettings, require_room
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count


class ReplaySettings(MemorySettings):
    batch_size: Count = 64
    """Transitions in a batch."""
    max_size: Count = 1_000_000
    """Transitions kept. The oldest go first."""
    use_cer: bool = False
    """Combined experience replay: the newest transition is in every batch."""

    @model_validator(mode="after")
    def _holds_a_batch(self) -> Self:
        if self.batch_size > self.max_size:
            raise SpecError(f"{self.max_size} is less than batch_size, {self.batch_size}", "max_size")
        return self


class Replay(Memory):
    """A ring of transitions, sampled uniformly with replacement."""

    Settings = ReplaySettings

    def __init__(self, settings: ReplaySettings, context: Context) -> None:
        super().__init__(settings, context)
        if settings.max_size < context.rows:
            raise SpecError(f"{settings.max_size} is less than one tick's {context.rows} transitions", "max_size")
        self.capacity = min(settings.max_size, context.max_frame + context.rows)
        require_room(self.capacity, context, "max_size")
        self.rng = context.rng("replay")
        self.columns: Columns = {}
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Columns) -> None:
        if not self.columns:
            self._allocate(transitions)
        start, count = self.added % self.capacity, len(transitions["row"])
        fits = start + count <= self.capacity
        slots = slice(start, start + count) if fits else np.arange(start, start + count) % self.capacity
        for name, column in self.columns.items():
            column[slots] = transitions[name]
        self.added += count

    def sample(self) -> Columns:
        slots = (self.rng.random(self.settings.batch_size) * len(self)).astype(np.intp)
        if self.settings.use_cer:
            slots[-1] = (self.added - 1) % self.capacity
        return {name: column.take(slots, axis=0) for name, column in self.columns.items()}

    def get_state(self) -> dict[str, Any]:
        filled = {name: column[: len(self)] for name, column in self.columns.items()}
        return {"columns": filled, "added": self.added, "rng": self.rng}

    def set_state(self, state: dict[str, Any]) -> None:
        self._allocate(state["columns"])
        for name, filled in state["columns"].items():
            self.columns[name][: len(filled)] = filled
        self.added, self.rng.bit_generator.state = state["added"], state["rng"]

    def _allocate(self, example: Columns) -> None:
        """The system commits these pages only as they are written."""
        self.columns = {name: np.zeros((self.capacity, *new.shape[1:]), new.dtype) for name, new in example.items()}
