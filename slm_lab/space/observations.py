"""From an environment's observations to states: one dense array, whatever the space."""

import copy
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from gymnasium import spaces

from slm_lab.space.leaves import Path, choices, leaves, pick
from slm_lab.spec.errors import RunError, SpecError

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
MASK, _APPENDED = "action_mask", "action"
ByteScaling = Literal["images", "all", "none"]  # which uint8 Boxes nets see divided by their upper bound
Normalizing = bool | Literal["vectors"]  # which features are standardised: all, none, or all but images and choices


@dataclass(frozen=True)
class Part:
    """One leaf of the observation space, and where it lies among a state's flat features."""

    path: Path
    space: Any
    start: int
    stop: int
    divisor: int = 1  # nets see its values divided by this

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.stop - self.start,) if _is_one_hot(self.space) else self.space.shape

    @property
    def one_hot(self) -> bool:
        return _is_one_hot(self.space)

    @property
    def is_quantity(self) -> bool:
        """Whether it holds numbers in units of their own, and not pixels, a grid of flags or a one-hot choice."""
        is_grid_of_flags = self.space.dtype == bool and len(self.shape) > 2
        return self.divisor == 1 and not (self.one_hot or is_grid_of_flags)

    @property
    def channels_last(self) -> bool:
        """For an image: whether its last axis is too short to be a side."""
        return len(self.shape) > 2 and self.shape[-1] < min(self.shape[-3:-1])

    @property
    def highest(self) -> int:
        """For bytes, their upper bound. For any other part, 0."""
        return _highest(self.space)

    @property
    def key(self) -> str:
        """Its keys or indices, joined by dots."""
        return ".".join(map(str, self.path)) or "observation"

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)


def _is_bytes(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8


def _highest(space: Any) -> int:
    return max(int(space.high.max()), 1) if _is_bytes(space) else 0


def _divisor(space: Any, scaling: ByteScaling) -> int:
    scaled = scaling == "all" or (scaling == "images" and len(space.shape) > 1)
    return _highest(space) if scaled and _is_bytes(space) else 1


def _is_one_hot(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


class StateCodec:
    """Encodes observations of one space.

    A Box keeps its shape. Any other space is flattened, with Discrete and MultiDiscrete entries one-hot. Entries
    are float32, but a uint8 Box stays bytes. Where a space has both, a state is bytes, and starts with those of
    its `floats` float32 entries.

    A net sees `width` features: `frames` states of `frame_width` each, then any that an algorithm has `appended`.
    States are `replayed` if it learns from them out of order. A Dict that `has_mask` holds an action mask, which is no
    part of the state unless the Dict holds nothing else.
    """

    def __init__(self, space: spaces.Space, has_mask: bool = False, scaling: ByteScaling = "images") -> None:
        self.space, self.has_mask, self.scaling = space, has_mask, scaling
        self.frames, self.appended, self.replayed = 1, 0, False
        self.parts: list[Part] = []
        self.frame_width = 0
        all_leaves = list(leaves(space, "observation"))
        shown = [(path, leaf) for path, leaf in all_leaves if not (has_mask and path[0] == MASK)] or all_leaves
        for path, leaf in sorted(shown, key=lambda entry: _is_bytes(entry[1])):
            size = int(choices(leaf)[0].sum()) if _is_one_hot(leaf) else math.prod(leaf.shape)
            self.parts.append(Part(path, leaf, self.frame_width, self.frame_width + size, _divisor(leaf, scaling)))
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

    def vector_features(self) -> np.ndarray:
        """Whether each feature is a number in units of its own, and not a pixel or a one-hot choice."""
        per_part = [np.full(part.stop - part.start, part.is_quantity) for part in self.parts]
        return np.tile(np.concatenate(per_part), self.frames)

    def widened(self, frames: int | None = None, appended: int = 0, replayed: bool = False) -> "StateCodec":
        """A codec that describes stacked states, or states with more features after them."""
        if (frames or self.frames, appended, replayed) == (self.frames, self.appended, self.replayed):
            return self
        codec = copy.copy(self)
        codec.frames, codec.appended, codec.replayed = frames or self.frames, appended, replayed
        return codec

    def feature_parts(self, features: Array) -> dict[str, Array]:
        """Each part of what a net sees, of shape [N, width], by its key. With several frames, axis 1 is theirs."""
        frames = features[:, : self.frames * self.frame_width].reshape(features.shape[0], self.frames, -1)
        leading = (features.shape[0], self.frames) if self.frames > 1 else (features.shape[0],)
        parts = {part.key: frames[:, :, part.start : part.stop].reshape(*leading, *part.shape) for part in self.parts}
        if self.appended:
            parts[_APPENDED + "_" * (_APPENDED in parts)] = features[:, -self.appended :]
        return parts

    def stored_parts(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """The same for states as a memory gets them, which nothing has scaled."""
        if self._direct:
            return {self.parts[0].key: states}
        floats, parts = self.float_entries(states), {}
        for part in self.parts:
            entries = (
                floats[..., part.start : part.stop] if part.start < self.floats else self.byte_entries(states, part)
            )
            parts[part.key] = entries.reshape(*states.shape[:-1], *part.shape)
        return parts

    def stored_entries(self, part: Part) -> slice:
        """Where one part of a Dict or Tuple observation lies along the last axis of stored states."""
        if part.start >= self.floats:
            return slice(3 * self.floats + part.start, 3 * self.floats + part.stop)
        return slice(4 * part.start, 4 * part.stop) if self.mixed else slice(part.start, part.stop)

    def values_of(self, part: Part, states: np.ndarray) -> np.ndarray:
        """One part of N single stored states, in the shape and type of its own space."""
        if self._direct:
            return states.astype(part.space.dtype)
        entries = np.ascontiguousarray(states[:, self.stored_entries(part)])
        entries = entries.view(np.float32) if part.start < self.floats else entries
        if one_hot := self._one_hots.get(part.path):
            entries = entries.nonzero()[1].reshape(len(states), len(one_hot.counts)) - one_hot.offsets + one_hot.first
        return entries.reshape(len(states), *part.space.shape).astype(part.space.dtype)

    def float_entries(self, states: np.ndarray) -> np.ndarray:
        """A view of the float32 entries of some states."""
        if self.mixed:
            return states[..., : 4 * self.floats].view(np.float32)
        return states if self.floats else states[..., :0].view(np.float32)

    def byte_entries(self, states: np.ndarray, part: Part) -> np.ndarray:
        """A view of one uint8 part of some states."""
        return states if self._direct else states[..., 3 * self.floats + part.start : 3 * self.floats + part.stop]

    def write(self, states: np.ndarray, row: int, observation: Any) -> None:
        """Encode one observation into a row. One that does not fit the space is refused."""
        if not self._direct:
            self._write_parts(states[row], observation, ())
        elif getattr(observation, "shape", None) == self.shape and (self.floats or observation.dtype is self.dtype):
            states[row] = observation
        else:
            states[row] = _checked(self.parts[0], observation, ())

    def write_batch(self, states: np.ndarray, observations: Any) -> None:
        """Encode an observation for each row."""
        if not self._direct:
            self._write_parts(states, observations, (len(states),))
        elif (
            type(observations) is np.ndarray and observations.shape == states.shape and observations.dtype is self.dtype
        ):
            states[...] = observations
        else:
            states[...] = _checked(self.parts[0], observations, (len(states),))

    def check(self, observation: Any) -> None:
        """Refuse what `write` would refuse."""
        if self._direct:
            _checked(self.parts[0], observation, ())
        else:
            self._write_parts(np.empty(self.shape, self.dtype), observation, ())

    def _write_parts(self, out: np.ndarray, observation: Any, batch: tuple[int, ...]) -> None:
        floats = self.float_entries(out)
        for part in self.parts:
            try:
                value, one_hot = pick(observation, part.path), self._one_hots.get(part.path)
            except (LookupError, TypeError):
                lacking = "is None" if observation is None else "does not"
                raise RunError(f"the observation space has an {part.name}, but the observation {lacking}") from None
            if one_hot and not batch and isinstance(value, int | np.integer) and int(value) in one_hot.values:
                floats[part.start : part.stop] = 0  # a single choice needs no array of its own
                floats[part.start + int(value) - one_hot.values.start] = 1
                continue
            value = _checked(part, value, batch).reshape(*batch, math.prod(part.space.shape))
            if part.start >= self.floats:
                self.byte_entries(out, part)[...] = value
            elif one_hot:
                one_hot.write(floats[..., part.start : part.stop], value)
            else:
                floats[..., part.start : part.stop] = value


def _checked(part: Part, given: Any, batch: tuple[int, ...]) -> np.ndarray:
    """One part of an observation as an array. What numpy would broadcast, round or wrap around is refused."""
    space = part.space
    try:
        value = np.asarray(given)
    except ValueError:
        raise RunError(f"{part.name} has rows of several lengths, but its space is {space}") from None
    if value.shape != (*batch, *space.shape) or value.dtype.kind not in "biuf":
        single = math.prod(space.shape) == 1 and value.size == math.prod(batch) and value.dtype.kind in "biuf"
        if not single:
            found = "None" if given is None else f"{value.dtype} of shape {value.shape[len(batch) :]}"
            raise RunError(f"{part.name} is {found}, but its space is {space}, of shape {space.shape}")
        value = value.reshape((*batch, *space.shape))
    if value.dtype != np.uint8 and _is_bytes(space):
        wrong = ~((value >= 0) & (value <= 255) & (value == np.floor(value)))
        if wrong.any():
            entry = int(wrong.argmax())
            place = f"entry {entry % math.prod(space.shape)} of the {part.name}"
            raise RunError(f"{place} is {value.flat[entry]}, but its space is uint8: whole numbers from 0 to 255")
    return value


class _OneHot:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.counts, self.first = choices(part.space)
        start = int(self.first[0])
        self.values = range(start, start + int(self.counts[0]) * (len(self.counts) == 1))  # of a single choice
        self.offsets = np.cumsum(self.counts) - self.counts

    def write(self, out: np.ndarray, value: np.ndarray) -> None:
        whole = value.dtype.kind != "f" or (np.isfinite(value).all() and (value == np.floor(value)).all())
        index = value.astype(np.int64) - self.first if whole else np.full(value.shape, -1)
        if np.count_nonzero(index.view(np.uint64) >= self.counts):
            raise RunError(f"{self.part.name} is {value.squeeze().tolist()}, outside its space {self.part.space}")
        out[...] = 0
        if out.ndim == 1:
            out[index + self.offsets] = 1
        else:
            np.put_along_axis(out, index + self.offsets, 1, axis=-1)
