"""Wrappers that the shipped specs and the extractor use."""

import copy
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import gymnasium
import numpy as np

from slm_lab.env.gymnasium.ale_internals import bare_game, screen_of, step_unseen
from slm_lab.spec.errors import RunError, SpecError, show, suggest

_FILLS, _AGGREGATES = ("repeat", "noop"), ("last", "first", "avg", "max", "new")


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


class FrameSkip(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Makes each action last `skip` steps, or until the episode ends. Rewards add up.

    The steps after the first `repeat` the action, or play a `noop`: action 0. The observation is the `first` or `last`
    of their frames, their `avg` or `max`, or what is `new`: the first less the episode's reset frame.
    """

    def __init__(self, env: gymnasium.Env, skip: int, fill: str = "repeat", aggregate: str = "last") -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, skip=skip, fill=fill, aggregate=aggregate)
        super().__init__(env)
        if isinstance(skip, bool) or not isinstance(skip, int | np.integer) or skip < 1:
            raise SpecError(f"should be a whole number from 1, got {show(skip)}", "skip")
        for key, value, valid in (("fill", fill, _FILLS), ("aggregate", aggregate, _AGGREGATES)):
            if value not in valid:
                raise SpecError(f"unknown value {show(value)}. {suggest(str(value), valid)}", key)
        space: Any = env.observation_space
        if aggregate not in ("first", "last") and not isinstance(space, gymnasium.spaces.Box):
            raise SpecError(f"aggregating frames by {aggregate} needs a Box observation, not {space}")
        self._skip, self._aggregate = skip, aggregate
        self._noop = _zero_action(env.action_space) if fill == "noop" else None
        self._game = bare_game(env)
        if aggregate == "new" and space.dtype.kind in "ub":
            self.observation_space = gymnasium.spaces.Box(np.zeros_like(space.low), space.high, dtype=space.dtype)
        elif aggregate == "new":
            dtype = np.result_type(space.dtype, np.float32).type
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, space.shape, dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        if self._aggregate == "new":
            self._start = np.array(frame, self.observation_space.dtype)
            frame = np.zeros_like(self._start)
        return frame, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames, total = [], 0.0
        for index in range(self._skip):
            chosen = copy.copy(self._noop) if index and self._noop is not None else action
            frame, reward, terminated, truncated, info = (
                step_unseen(self.env, self._game, chosen) if self._game else self.env.step(chosen)
            )
            total += float(reward)
            if self._aggregate in ("avg", "max") or (not index and self._aggregate != "last"):
                frames.append(screen_of(self._game) if self._game else copy.deepcopy(frame))
            if terminated or truncated:
                break
        if self._aggregate == "last":
            return screen_of(self._game) if self._game else frame, total, terminated, truncated, info
        return self._combined(frames), total, terminated, truncated, info

    def _combined(self, frames: list[Any]) -> Any:
        if self._aggregate == "first":
            return frames[0]
        if self._aggregate == "max":
            return reduce(np.maximum, frames)
        dtype = np.dtype(self.observation_space.dtype)
        if self._aggregate == "avg":
            mean = np.mean(frames, axis=0, dtype=np.float64)
            return (mean if dtype.kind == "f" else mean.round()).astype(dtype)
        first = np.asarray(frames[0], dtype)
        if dtype.kind == "b":
            return first & ~self._start
        return first - (np.minimum(first, self._start) if dtype.kind == "u" else self._start)


def _zero_action(space: gymnasium.Space) -> Any:
    zero = None if space.shape is None else np.zeros(space.shape, space.dtype)
    if zero is None or not space.contains(zero):
        raise SpecError(f'a no-op is action 0, which {space} does not have. Use "repeat".', "fill")
    return 0 if isinstance(space, gymnasium.spaces.Discrete) else zero
