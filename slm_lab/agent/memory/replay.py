"""Experience replay."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory, MemorySettings, require_room
from slm_lab.agent.memory.frames import FrameRing
from slm_lab.compute.device import DeviceRings
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import RunError, SpecError
from slm_lab.spec.settings import AS_LIST, Count
from slm_lab.storage.state import Ring

# From this many bytes on, a state is worth the walk that puts it together from single frames.
_LARGE_STATE = 2048
_READ_BY_PYTHON = ("reward", "row")  # and so never kept on a GPU


class ReplaySettings(MemorySettings):
    batch_size: Count = 64
    """Transitions in a batch."""
    max_size: Count = 1_000_000
    """Transitions kept. The oldest go first."""
    use_cer: bool = False
    """Combined experience replay: the newest transition is in every batch."""
    dataset: Annotated[list[str], Field(min_length=1), AS_LIST] | None = None
    """Recordings to fill it with before the run: a folder of Minari datasets or .demo files, one such file, a local
    Minari id, or a list of those."""


class Replay(Memory):
    """A ring of transitions, sampled uniformly with replacement.

    With the algorithm's `num_step_returns` above 1, a sample spans up to that many steps of one episode, and has a
    `discount` column for the value at its end.
    """

    Settings = ReplaySettings
    settings: ReplaySettings
    follows_episodes: ClassVar[bool] = False  # whether a subclass walks along `successor`, and edits its batches
    transient: ClassVar[tuple[str, ...]] = (
        "columns",
        "added",
        "frames",
        "successor",
        "open",
        "rng",
        "_on_device",
    )  # `get_state` has them

    def __init__(self, settings: ReplaySettings, context: Context) -> None:
        super().__init__(settings, context)
        if settings.max_size < (least := max(context.rows, settings.batch_size)):
            raise SpecError(f"{settings.max_size} cannot hold one batch, or one tick: that takes {least}", "max_size")
        self.capacity = int(min(settings.max_size, context.most_transitions))
        state, frames = context.groups[0].rows.state[0], context.states.frames
        large = state.nbytes >= _LARGE_STATE
        self.full_bytes = require_room(self.capacity, context, "max_size", state_share=1 / frames if large else 2)
        self.rng = context.rng("replay")
        self.columns: Columns = {}
        self.added = 0
        self._on_device: DeviceRings | None = None
        self.frames = FrameRing(self.capacity, state, frames) if large else None
        self._steps: int = getattr(context.agent.algorithm, "num_step_returns", None) or 1
        self._gamma: float = getattr(context.agent.algorithm, "gamma", 1.0)
        self._linked = large or self._steps > 1 or self.follows_episodes
        self.largest_block = 1 if self._linked else self.capacity // context.rows
        self.successor = np.full(self.capacity if self._linked else 0, -1, np.int32)  # in the same episode, or -1
        self.open = np.full(context.rows, -1)  # the number of each row's last transition, if its episode goes on

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Columns) -> None:
        if not self.columns:
            self._allocate(transitions)
        start, count = self.added % self.capacity, len(transitions["row"])
        slots: slice | np.ndarray = slice(start, start + count)
        if self._linked or start + count > self.capacity:
            slots = np.arange(start, start + count) % self.capacity
            if self._linked:
                self._link(slots, transitions)
        for name, column in self.columns.items():
            column[slots] = transitions[name]
        self.added += count

    def add_rows(self, count: int) -> None:
        self.open = np.append(self.open, np.full(count, -1))
        if len(self.open) > self.capacity:
            raise RunError(f"memory.max_size, {self.capacity}, cannot hold one tick of {len(self.open)} rows")

    def abandon(self, rows: np.ndarray) -> None:
        self.open[rows] = -1

    def sample(self) -> Columns:
        slots = self.draw()
        if self.settings.use_cer:
            slots[-1] = (self.added - 1) % self.capacity
        return self.read(slots)

    def draw(self) -> np.ndarray:
        return (self.rng.random(self.settings.batch_size) * len(self)).astype(np.intp)

    def read(self, slots: np.ndarray) -> Columns:
        if self._on_device:
            self._on_device.catch_up(self.added)
        batch = self._take(list(self.columns), slots)
        last = self._extend(batch, slots) if self._steps > 1 else slots
        if not self.frames:
            return batch
        return batch | self.frames.read(slots, last, self._on_device.columns["frames"] if self._on_device else None)

    def _take(self, names: list[str], slots: np.ndarray) -> dict[str, Any]:
        if not self._on_device:
            return {name: self.columns[name].take(slots, axis=0) for name in names}
        there = self._on_device.take([name for name in names if name not in _READ_BY_PYTHON], slots)
        return {name: there[name] if name in there else self.columns[name].take(slots, axis=0) for name in names}

    def _copy_to_device(self) -> None:
        """Main memory keeps its copy, which is what a checkpoint saves."""
        if self.device and self.columns and not self.follows_episodes:
            rings = {name: column for name, column in self.columns.items() if name not in _READ_BY_PYTHON}
            rings |= {"frames": self.frames.frames} if self.frames else {}
            self._on_device = None  # so that an earlier copy is freed first
            self._on_device = DeviceRings.where_they_fit(rings, self.device)

    def get_state(self) -> dict[str, Any]:
        columns = {name: Ring(column, self.added) for name, column in self.columns.items()}
        state = {"columns": columns, "successor": self.successor[: len(self)], "open": self.open}
        return state | {"added": self.added, "rng": self.rng, "frames": self.frames and self.frames.state(self.added)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.added, self.rng.bit_generator.state = state["added"], state["rng"]
        self.columns = {name: ring.with_room(self.capacity) for name, ring in state["columns"].items()}
        self.successor[: len(self)], self.open[:] = state["successor"], state["open"]
        if self.frames:
            self.frames.load(state["frames"])
        self._copy_to_device()

    def _allocate(self, example: Columns) -> None:
        """The system commits these pages only as they are written."""
        kept = {name: new for name, new in example.items() if not (self.frames and name in ("state", "next_state"))}
        self.columns = {name: np.zeros((self.capacity, *new.shape[1:]), new.dtype) for name, new in kept.items()}
        self._copy_to_device()

    def _link(self, slots: np.ndarray, transitions: Columns) -> np.ndarray:
        """Join new transitions to their episodes. Returns the slot before each, or -1."""
        row, count = transitions["row"], len(slots)
        before = self.open[row]
        previous = np.where(before >= max(self.added + count - self.capacity, 0), before % self.capacity, -1)
        if self.frames:
            orphans = self.successor[slots]
            self.frames.add(slots, previous, orphans[orphans >= 0], transitions["state"], transitions["next_state"])
        self.successor[slots] = -1
        linked = previous >= 0
        self.successor[previous[linked]] = slots[linked]
        self.open[row] = np.where(
            transitions["terminated"] | transitions["truncated"], -1, self.added + np.arange(count)
        )
        return previous

    def _extend(self, batch: Columns, slots: np.ndarray) -> np.ndarray:
        """Stretch each transition over the steps that follow it, and return the slots at which they end."""
        gamma, last = self._gamma, slots
        discount = np.full(len(slots), gamma)
        for _ in range(self._steps - 1):
            successor = self.successor[last]
            goes_on = successor >= 0
            last = np.where(goes_on, successor, last)
            batch["reward"] += goes_on * discount * self.columns["reward"][last]
            discount[goes_on] *= gamma
        ending = [name for name in self.columns if name.startswith("next_") or name in ("terminated", "truncated")]
        batch |= self._take(ending, last)
        batch["discount"] = discount
        return last
