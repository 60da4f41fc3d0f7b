"""Scaling states and rewards for learning. Memories and metrics keep the environment's own."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.compute.step import Batch
from slm_lab.space.observations import Normalizing, StateCodec
from slm_lab.space.rows import Columns
from slm_lab.storage.state import restore

CLIP = 10.0
EPSILON_OF_FORMAT_1 = 1e-8
_STATE_COLUMNS = ("state", "next_state", "history", "next_history")
_RESOLUTION, _TINY = 1e-6, 1e-60


class Scaling(Protocol):
    """What a learner reads of an environment's settings."""

    @property
    def normalize_obs(self) -> Normalizing: ...
    @property
    def normalize_reward(self) -> bool: ...
    @property
    def reward_scale(self) -> float | str | None: ...


class RunningMoments:
    """Mean and variance of a stream. Blocks wait in a list, and are folded in many at a time.

    `std` adds `epsilon` to the variance. With none, it is the same in any units.
    """

    def __init__(
        self, shape: tuple[int, ...], decode: Callable[[np.ndarray], np.ndarray] = np.asarray, epsilon: float = 0.0
    ) -> None:
        self.epsilon = epsilon
        self.count, self.mean, self.variance = np.zeros((), np.int64), np.zeros(shape), np.ones(shape)
        self.waiting: list[np.ndarray] = []
        self.waiting_count = 0
        self._decode = decode

    def add(self, block: np.ndarray) -> None:
        self.waiting.append(block.copy())
        self.waiting_count += len(block)
        if self.waiting_count >= 4096:
            self.fold()

    def fold(self) -> None:
        """Chan's formula for merging the moments of two samples."""
        block = self._decode(np.concatenate(self.waiting)).astype(np.float64)
        self.waiting, self.waiting_count = [], 0
        self.count += len(block)
        share, shift = len(block) / self.count, block.mean(0) - self.mean
        self.variance[...] = (1 - share) * (self.variance + share * shift**2) + share * block.var(0)
        self.mean += share * shift

    def catch_up(self) -> None:
        """Fold, unless too little is waiting to matter."""
        if self.waiting_count > min(31, int(self.count) // 64):
            self.fold()

    def learned(self) -> Columns:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def get_state(self) -> dict[str, Any]:
        return {"learned": self.learned(), "waiting": [np.concatenate(self.waiting)] if self.waiting else []}

    def set_state(self, state: dict[str, Any]) -> None:
        restore(self.learned(), state["learned"])
        self.waiting, self.waiting_count = state["waiting"], sum(map(len, state["waiting"]))

    @property
    def std(self) -> np.ndarray:
        """What varies by less than float32 can tell counts as constant."""
        return np.sqrt(self.variance + (self.epsilon or (_RESOLUTION * self.mean) ** 2 + _TINY))

    @property
    def varies(self) -> bool:
        return bool(self.variance > (self.epsilon or (_RESOLUTION * self.mean) ** 2))


class StateReader(nn.Module):
    """From stored states to what nets take: float32 of shape [N, width], with images scaled to [0, 1]."""

    mean: Tensor
    std: Tensor
    byte_scale: Tensor
    from_python = ("mean", "std")  # and not changed by any step

    def __init__(
        self, codec: StateCodec, normalize: Normalizing, global_codec: StateCodec | None = None, epsilon: float = 0.0
    ) -> None:
        super().__init__()
        self.codec = codec
        self.of_global = StateReader(global_codec, normalize, epsilon=epsilon) if global_codec else None
        self._scaled = np.flatnonzero(codec.vector_features()) if normalize == "vectors" else slice(None)
        width = len(np.arange(codec.width)[self._scaled])
        self.moments = RunningMoments((width,), self._decode_array, epsilon) if normalize and width else None
        if self.moments:
            self.register_buffer("mean", torch.zeros(codec.width))
            self.register_buffer("std", torch.ones(codec.width))
        highs = [np.full(p.stop - p.start, p.divisor) for p in codec.parts if p.start >= codec.floats]
        if highs:
            scale = 1 / np.concatenate(highs)
            self.register_buffer("byte_scale", torch.tensor(scale[0] if np.ptp(scale) == 0 else scale).float())

    def forward(self, state: Tensor) -> Tensor:
        return self.normalized(self._decode(state))

    def normalized(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).clamp(-CLIP, CLIP) if self.moments else features

    def read(self, batch: Batch) -> Batch:
        """The batch, with its states and next states as nets take them."""
        batch = batch | {name: self.forward(batch[name]) for name in _STATE_COLUMNS if name in batch}
        if self.of_global and "global_state" in batch:
            batch["global_state"] = self.of_global(batch["global_state"])
        return batch

    def refresh(self) -> None:
        """Bring `mean` and `std` up to date with the states seen so far."""
        if self.of_global:
            self.of_global.refresh()
        if self.moments:
            self.moments.catch_up()
            self.mean.numpy()[self._scaled], self.std.numpy()[self._scaled] = self.moments.mean, self.moments.std

    def _decode(self, state: Tensor) -> Tensor:
        floats, width = self.codec.floats, self.codec.frame_width
        if floats == width:
            return state if state.dim() == 2 else state.flatten(1)
        frames = state.reshape(len(state), self.codec.frames, -1)
        features = frames[:, :, 4 * floats : 3 * floats + width] * self.byte_scale
        if floats:
            features = torch.cat([frames[:, :, : 4 * floats].contiguous().view(torch.float32), features], 2)
        return features.flatten(1)

    def _decode_array(self, states: np.ndarray) -> np.ndarray:
        return self._decode(torch.from_numpy(states)).numpy()[:, self._scaled]


def scaled_reward(reward: np.ndarray, scale: float | str | None) -> np.ndarray:
    """As an environment's `reward_scale` asks."""
    return np.sign(reward) if isinstance(scale, str) else reward * (scale or 1)


class RewardScaler:
    """Applies `reward_scale` as transitions arrive, and `normalize_reward` when they are learned from.

    Each environment has statistics of its own.
    """

    saved = ("returns", "moments", "divisor")

    def __init__(self, gamma: float, epsilon: float = 0.0) -> None:
        self._gamma, self._epsilon = gamma, epsilon
        self._scales: dict[int, float | str | None] = {}
        self.moments: dict[str, RunningMoments] = {}  # by `e`
        self._env, self._limit = np.zeros(0, int), np.zeros(0)  # of each row
        self.returns = np.zeros(0)  # discounted, of each row's open episode
        self.divisor = np.zeros(0)
        self.needed = False

    def add_rows(self, count: int, e: int, env: Scaling) -> None:
        self._scales[e] = env.reward_scale
        if env.normalize_reward:
            self.moments.setdefault(str(e), RunningMoments((), epsilon=self._epsilon))
        starts = {"_env": e, "_limit": CLIP if env.normalize_reward else np.inf, "returns": 0, "divisor": 1}
        for name, start in starts.items():
            setattr(self, name, np.append(getattr(self, name), np.full(count, start)))
        self.needed |= env.normalize_reward or env.reward_scale is not None

    def on_arrival(self, e: int, transitions: Columns) -> Columns:
        scale, moments, reward = self._scales[e], self.moments.get(str(e)), transitions["reward"]
        if scale is not None:
            reward = scaled_reward(reward, scale)
            transitions = transitions | {"reward": reward}
        if moments:
            row = transitions["row"]
            returns = self.returns[row] * self._gamma + reward
            moments.add(returns)
            returns[transitions["terminated"] | transitions["truncated"]] = 0
            self.returns[row] = returns
        return transitions

    def refresh(self) -> None:
        for e, moments in self.moments.items():
            moments.catch_up()
            self.divisor[self._env == int(e)] = moments.std if moments.varies else self._size_of_constant(moments)

    def unit(self, e: int) -> float | None:
        """How much of an environment's own reward a learned reward of 1 stands for. Signs have no such unit."""
        scale, divisors = self._scales.get(e), self.divisor[self._env == e]
        return None if isinstance(scale, str) or not len(divisors) else float(divisors[0]) / (scale or 1)

    def _size_of_constant(self, moments: RunningMoments) -> float:
        """Returns that are all the same have no deviation to divide by."""
        return 1.0 if self._epsilon else abs(float(moments.mean)) or 1.0

    def normalized(self, transitions: Columns) -> Columns:
        if not self.moments:
            return transitions
        row, limit = transitions["row"], self._limit[transitions["row"]]
        return transitions | {"reward": np.clip(transitions["reward"] / self.divisor[row], -limit, limit)}
