"""Wrappers that the shipped specs and the extractor use."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from slm_lab.spec.errors import RunError, SpecError


class KeepEntries(gymnasium.ObservationWrapper, gymnasium.utils.RecordConstructorArgs):
    """Shows only some entries of a vector observation, which makes a task of memory out of an ordinary one."""

    def __init__(self, env: gymnasium.Env, indices: Sequence[int]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, indices=indices)
        super().__init__(env)
        space, self._indices = env.observation_space, np.array(indices)
        if not isinstance(space, gymnasium.spaces.Box):
            raise TypeError(f"KeepEntries needs a Box observation, not {space}")
        self.observation_space = gymnasium.spaces.Box(
            space.low[self._indices], space.high[self._indices], dtype=space.dtype.type
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._indices]


class EachFrame(gymnasium.ObservationWrapper):
    """Passes every observation through a function, those of resets too. The function may change their shape."""

    def __init__(self, env: gymnasium.Env, function: Callable[[Any], Any]) -> None:
        super().__init__(env)
        self._function = function
        example = np.asarray(function(env.reset(seed=0)[0]))
        if example.dtype.kind not in "biuf":
            raise SpecError(f"should return an array of numbers, but returned {example!r}")
        whole = np.iinfo(example.dtype) if example.dtype.kind in "iu" else None
        low, high = (whole.min, whole.max) if whole else (0, 1) if example.dtype == bool else (-np.inf, np.inf)
        self.observation_space = gymnasium.spaces.Box(low, high, example.shape, example.dtype.type)

    def observation(self, observation: Any) -> np.ndarray:
        frame, space = np.asarray(self._function(observation)), self.observation_space
        if (frame.shape, frame.dtype) != (space.shape, space.dtype):
            raise RunError(f"on_frame gave {frame.dtype} of shape {frame.shape}, after {space.dtype} of {space.shape}")
        return frame


class FrameSkip(gymnasium.Wrapper):
    """Repeats each action `skip` times, or until the episode ends. Rewards add up, and frames are max-pooled."""

    def __init__(self, env: gymnasium.Env, skip: int) -> None:
        super().__init__(env)
        if not isinstance(env.observation_space, gymnasium.spaces.Box):
            raise SpecError(f"max-pooling needs a Box observation, not {env.observation_space}", "frame_skip")
        self._skip = skip

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        pooled, total = None, 0.0
        for _ in range(self._skip):
            frame, reward, terminated, truncated, info = self.env.step(action)
            pooled, total = np.array(frame) if pooled is None else np.maximum(pooled, frame), total + float(reward)
            if terminated or truncated:
                break
        return pooled, total, terminated, truncated, info
