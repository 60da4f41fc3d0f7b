"""From an environment's observations to states: one dense array, whatever the space."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.space.leaves import Path, choices, leaves, pick
from slm_lab.spec.errors import RunError, SpecError

MASK = "action_mask"


@dataclass(frozen=True)
class Part:
    """One leaf of the observation space, and where it lies among a state's flat features."""

    path: Path
    space: Any
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.stop - self.start,) if _is_one_hot(self.space) else self.space.shape

    @property
    def one_hot(self) -> bool:
        return _is_one_hot(self.space)

    @property
    def channels_last(self) -> bool:
        """For an image: whether its last axis is too short to be a side."""
        return len(self.shape) > 2 and self.shape[-1] < min(self.shape[-3:-1])

    @property
    def highest(self) -> int:
        """For bytes, the value that nets see as 1. For any other part, 0."""
        return max(int(self.space.high.max()), 1) if _is_bytes(self.space) else 0

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)


def _is_bytes(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8


def _is_one_hot(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


class StateCodec:
    """Encodes observations of one space.

    A Box keeps its shape. Any other space is flattened, with Discrete and MultiDiscrete entries one-hot. Entries
    are float32, but a uint8 Box stays bytes. Where a space has both, a state is bytes, and starts with those of
    its `floats` float32 entries.

    A net sees `width` features: `frames` states of `frame_width` each, then any that an algorithm has `appended`.
    States are `replayed` if it learns from them out of order. A Dict that `has_mask` holds an action mask, which is no
    part of the state.
    """

    def __init__(self, space: spaces.Space, has_mask: bool = False) -> None:
        self.space, self.has_mask = space, has_mask
        self.frames, self.appended, self.replayed = 1, 0, False
        self.parts: list[Part] = []
        self.frame_width = 0
        shown = [(path, leaf) for path, leaf in leaves(space, "observation") if not (has_mask and path[0] == MASK)]
        for path, leaf in sorted(shown, key=lambda entry: _is_bytes(entry[1])):
            size = int(choices(leaf)[0].sum()) if _is_one_hot(leaf) else math.prod(leaf.shape)
            self.parts.append(Part(path, leaf, self.frame_width, self.frame_width + size))
            self.frame_width += size
        if not self.frame_width:
            raise SpecError("its observation space is empty")
        self.floats = sum(part.stop - part.start for part in self.parts if not _is_bytes(part.space))
        self.dtype = np.dtype(np.float32 if self.floats == self.frame_width else np.uint8)
        self.mixed = 0 < self.floats < self.frame_width
        self.shape: tuple[int, ...] = (self.frame_width,)
        if self.mixed:
            self.shape = (4 * math.ceil((self.frame_width + 3 * self.floats) / 4),)
        self._direct = isinstance(space, spaces.Box) and space.shape != ()
        if self._direct:
            self.shape = self.parts[0].space.shape
        self._one_hots = {part.path: _OneHot(part) for part in self.parts if _is_one_hot(part.space)}

    @property
    def width(self) -> int:
        return self.frames * self.frame_width + self.appended

    def widened(self, frames: int | None = None, appended: int = 0, replayed: bool = False) -> "StateCodec":
        """A copy that describes stacked states, or states with more features after them."""
        codec = copy.copy(self)
        codec.frames, codec.appended, codec.replayed = frames or self.frames, appended, replayed
        return codec

    def float_entries(self, states: np.ndarray) -> np.ndarray:
        """A view of the float32 entries of some states."""
        if self.mixed:
            return states[..., : 4 * self.floats].view(np.float32)
        return states if self.floats else states[..., :0].view(np.float32)

    def write(self, states: np.ndarray, where: int | slice, observation: Any) -> None:
        """Encode one observation into row `where`, or a batch of them into a slice of rows."""
        if self._direct:
            states[where] = observation
            return
        rows = states[where]
        floats = self.float_entries(rows)
        for part in self.parts:
            value, one_hot = pick(observation, part.path), self._one_hots.get(part.path)
            if one_hot and rows.ndim == 1 and isinstance(value, int | np.integer) and int(value) in one_hot.values:
                floats[part.start : part.stop] = 0  # a single choice needs no array of its own
                floats[part.start + int(value) - one_hot.values.start] = 1
                continue
            value = np.asarray(value).reshape(*rows.shape[:-1], -1)
            if _is_bytes(part.space):
                rows[..., 3 * self.floats + part.start : 3 * self.floats + part.stop] = value
            elif one_hot:
                one_hot.write(floats[..., part.start : part.stop], value)
            else:
                floats[..., part.start : part.stop] = value

    def check(self, observation: Any) -> None:
        """Refuse an observation that `write` would broadcast or round without complaint."""
        for part in self.parts:
            try:
                value = np.asarray(pick(observation, part.path))
            except (LookupError, TypeError):
                raise RunError(f"the observation space has an {part.name}, but the observation does not") from None
            sized = value.shape == part.space.shape or value.size == math.prod(part.space.shape) == 1
            if not sized or value.dtype.kind not in "biuf" or (_is_bytes(part.space) and (value % 1).any()):
                raise RunError(f"{part.name} is {value.dtype} of shape {value.shape}, but its space is {part.space}")


class _OneHot:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.counts, self.first = choices(part.space)
        start = int(self.first[0])
        self.values = range(start, start + int(self.counts[0]) * (len(self.counts) == 1))  # of a single choice
        self.offsets = np.cumsum(self.counts) - self.counts

    def write(self, out: np.ndarray, value: np.ndarray) -> None:
        index = value.astype(np.int64) - self.first if np.isfinite(value).all() else np.full(value.shape, -1)
        if np.count_nonzero(index.view(np.uint64) >= self.counts):
            raise RunError(f"{self.part.name} is {value.squeeze().tolist()}, outside its space {self.part.space}")
        out[...] = 0
        if out.ndim == 1:
            out[index + self.offsets] = 1
        else:
            np.put_along_axis(out, index + self.offsets, 1, axis=-1)
