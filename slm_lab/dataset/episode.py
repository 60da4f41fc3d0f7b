"""One played episode, and frames on black."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import SpecError

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Episode:
    """Action t leads from observation t to observation t + 1, so there is one more observation, and one more info.

    For a Dict or a Tuple space, `observations` or `actions` is a dict or a tuple of arrays.
    """

    seed: int  # that the environment was reset with
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: list[dict[str, Any]]
    seat: str | None = None  # in an environment that has named seats

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def total_reward(self) -> float:
        return float(self.rewards.sum())

    def cut(self, steps: int) -> Self:
        """Its first steps, as a truncated episode."""
        if steps >= len(self):
            return self
        return replace(
            self,
            observations=_each(self.observations, lambda array: array[: steps + 1]),
            actions=_each(self.actions, lambda array: array[:steps]),
            rewards=self.rewards[:steps],
            terminations=self.terminations[:steps],
            truncations=np.arange(steps) == steps - 1,
            infos=self.infos[: steps + 1],
        )


def episode_seed(seed: int, number: int) -> int:
    """The seed of an extraction's episode with this number. No two numbers get the same."""
    return (derive_seed(seed, "episode") + number) % 2**31


def _each(tree: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    if isinstance(tree, dict):
        return {key: _each(part, change) for key, part in tree.items()}
    return tuple(_each(part, change) for part in tree) if isinstance(tree, tuple) else change(tree)


def has_channels_last(frame: Sequence[int]) -> bool:
    return len(frame) > 2 and not frame[-3] <= _MOST_CHANNELS < frame[-1]


class Padding:
    """Centres frames on black, in a height and a width.

    A frame's channels are its last axis, unless it has at most 4 before its sides and more after, as in (1, 84, 84).
    """

    def __init__(self, frame: Sequence[int], sides: Sequence[int]) -> None:
        axis = len(frame) - 2 - has_channels_last(frame)
        self.shape = (*frame[:axis], *sides, *frame[axis + 2 :])
        if len(frame) < 2 or any(size > room for size, room in zip(frame, self.shape, strict=True)):
            raise SpecError(f"a frame of shape {tuple(frame)} does not fit into its padding, {tuple(sides)}")
        starts = [(room - size) // 2 for size, room in zip(frame, self.shape, strict=True)]
        self.inside: Any = (..., *(slice(start, start + size) for start, size in zip(starts, frame, strict=True)))

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """One frame, or any batch of them."""
        padded = np.zeros((*frames.shape[: frames.ndim - len(self.shape)], *self.shape), frames.dtype)
        padded[self.inside] = frames
        return padded

    def space(self, frames: Any) -> spaces.Box:
        return spaces.Box(min(frames.low.min(), 0), max(frames.high.max(), 0), self.shape, frames.dtype.type)
