"""Wrappers that put an action mask into `info`, from wherever the environment keeps it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from slm_lab.env.info import MASK_METHOD, MaskJoiner, has_choices, shows_mask
from slm_lab.space.observations import MASK


def with_masks(env: gymnasium.Env, sources: Sequence[str]) -> gymnasium.Env:
    """The environment itself, unless it has a mask somewhere other than in its info."""
    method = _mask_method(env) if "method" in sources else None
    observed, informed = shows_mask(env.observation_space, env.action_space, sources), "info" in sources
    if hiding := _wrapper_that_hides_mask(env, sources):
        hiding.env = MaskInInfo(hiding.env, None, observed=True, informed=informed)
        observed, informed = False, True
    if not (observed or hiding or (method and has_choices(env.action_space))):
        return env
    return MaskInInfo(env, method, observed, informed)


def _wrapper_that_hides_mask(env: gymnasium.Env, sources: Sequence[str]) -> gymnasium.Wrapper | None:
    """The one that flattens, stacks or drops the mask of a Dict observation, where actions stay as they are."""
    above = None
    for layer in _layers(env):
        if layer.action_space != env.action_space:
            break
        shown = shows_mask(layer.observation_space, layer.action_space, sources)
        if shown and not _is_stacked(layer.observation_space[MASK], layer.action_space):
            return above
        above = layer
    return None


def _is_stacked(mask: gymnasium.Space, actions: gymnasium.Space) -> bool:
    return bool(mask.shape and len(mask.shape) > 1 and math.prod(mask.shape) > MaskJoiner(actions).size)


def vector_with_masks(env: VectorEnv, sources: Sequence[str]) -> VectorEnv:
    method = (_mask_method(env) or _method_of_copies(env.unwrapped)) if "method" in sources else None
    observed = shows_mask(env.single_observation_space, env.single_action_space, sources)
    if not (observed or (method and has_choices(env.single_action_space))):
        return env
    return VectorMaskInInfo(env, method, observed, "info" in sources)


def _layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the environment itself."""
    yield env
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield (env := env.env)


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives the current mask. `action_masks` may also be a property, or a plain attribute."""
    for layer in _layers(env):
        if hasattr(type(layer), MASK_METHOD) or MASK_METHOD in vars(layer):
            return lambda: found() if callable(found := getattr(layer, MASK_METHOD)) else found
    return None


def _method_of_copies(env: VectorEnv) -> Callable[[], Any] | None:
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", MASK_METHOD)):
        return lambda: env.call(MASK_METHOD)
    return None


class MaskInInfo(gymnasium.Wrapper):
    """Where there are several masks, an action is legal only if all of them allow it."""

    def __init__(self, env: gymnasium.Env, method: Callable[[], Any] | None, observed: bool, informed: bool) -> None:
        super().__init__(env)
        self._method, self._observed, self._informed = method, observed, informed
        self._join = MaskJoiner(env.action_space).join

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """A dataset names the environment as its author made it."""
        return self.env.spec

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return result  # the caller names the fault
        return result[0], self._with_mask(*result)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 5 or result[2] or result[0] is None:  # nothing is chosen after a termination
            return result
        return *result[:4], self._with_mask(result[0], result[4])

    def _with_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        masks = [self._method()] if self._method else []
        masks += [observation[MASK]] if self._observed else []
        masks += [info[MASK]] if self._informed and MASK in info else []
        return {**info, MASK: self._join(masks)}


class VectorMaskInInfo(VectorWrapper):
    def __init__(self, env: VectorEnv, method: Callable[[], Any] | None, observed: bool, informed: bool) -> None:
        super().__init__(env)
        self._method, self._observed, self._informed = method, observed, informed
        self._join = MaskJoiner(env.single_action_space).join

    def reset(self, **options: Any) -> Any:
        observations, info = self.env.reset(**options)
        return observations, self._with_masks(observations, info)

    def step(self, actions: Any) -> Any:
        observations, *outcome, info = self.env.step(actions)
        return observations, *outcome, self._with_masks(observations, info)

    def _with_masks(self, observations: Any, info: dict[str, Any]) -> dict[str, Any]:
        batches = [self._method()] if self._method else []
        if self._observed:
            batches.append(iterate(self.observation_space[MASK], observations[MASK]))  # type: ignore[index]
        if self._informed and isinstance(info.get(MASK), np.ndarray):
            present = info.get(f"_{MASK}", [True] * self.num_envs)
            batches.append([mask if given else None for mask, given in zip(info[MASK], present, strict=True)])
        masks = np.stack([self._join(row) for row in zip(*batches, strict=True)])
        return {**info, MASK: masks, f"_{MASK}": np.ones(self.num_envs, bool)}
