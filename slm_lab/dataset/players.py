"""What chooses the actions of an extraction."""

import copy
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.dataset.behavior import Behavior
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.env.info import flat_mask
from slm_lab.space.actions import ActionCodec, draw_into
from slm_lab.space.leaves import outlines
from slm_lab.space.observations import MASK
from slm_lab.spec.errors import RunError, SpecError, show


class RandomBehavior(Behavior):
    def __init__(self, space: Any, actions: list[int] | None) -> None:
        self._space, self._choices, self._codec = space, None, ActionCodec(space)
        if isinstance(space, spaces.Discrete):
            self._choices = np.arange(space.start, space.start + space.n) if actions is None else np.array(actions)
        if actions is not None and (self._choices is None or not all(map(space.contains, actions))):
            raise SpecError(f"{show(actions)} are not all actions of {space}", "actions")

    def begin(self, rng: np.random.Generator) -> None:
        super().begin(rng)
        self._space.seed(int(rng.integers(2**31)))

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        if (choices := self._choices) is None and MASK in info:
            action = np.zeros((1, self._codec.width), self._codec.dtype)
            draw_into(action, self._codec, flat_mask(info[MASK], self._space)[None], self.rng)
            return self._codec.decode_rows(action)[0]
        if choices is None:
            return self._space.sample()
        if MASK in info:
            choices = choices[np.asarray(info[MASK], bool)[choices - self._space.start]]
            if not len(choices):
                raise RunError("none of the chosen actions is legal")
        return choices[int(self.rng.random() * len(choices))]


class CallableBehavior(Behavior):
    """A function of the observation. It also gets `reward`, `info` or `rng` if it has parameters of those names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._wanted = {"reward", "info", "rng"} & set(list(inspect.signature(function).parameters)[1:])

    def begin(self, rng: np.random.Generator) -> None:
        super().begin(rng)
        if hasattr(self._function, "reset"):
            self._function.reset()

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        given = {"reward": reward, "info": info, "rng": self.rng}
        return self._function(observation, **{name: given[name] for name in self._wanted})


class SavedBehavior(Behavior):
    """A policy of the lab's own. To sample, it acts as it did when it was saved."""

    def __init__(self, policy: Any, observations: spaces.Space, actions: spaces.Space, sample: bool) -> None:
        self._policy, self._sample = copy.copy(policy), sample  # the caller's stays as it is
        if outlines(policy.observation_space, policy.action_space) != outlines(observations, actions):
            of_policy = f"{policy.observation_space} and its actions {policy.action_space}"
            raise SpecError(
                f"the policy's observations are {of_policy}, but the environment's are {observations} and {actions}"
            )

    def begin(self, rng: np.random.Generator) -> None:
        self._policy.reset(rng if self._sample else None)

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        return self._policy.act(observation, info)


def make_player(policy: Any, settings: ExtractSettings, observations: spaces.Space, actions: spaces.Space) -> Behavior:
    """For None (random), a function, what `load_policy` gives, a run's folder, or an .onnx or .keras file."""
    path = Path(policy).expanduser() if isinstance(policy, str | Path) else None
    keras = sys.modules.get("keras")
    is_model = (
        path.suffix.lower() in (".onnx", ".keras", ".h5") if path else bool(keras and isinstance(policy, keras.Model))
    )
    read = {"outputs": is_model, "scale": is_model, "channels_first": is_model, "actions": policy is None}
    read["sample"] = is_model or not callable(policy)
    for key in settings.changed(*read):
        if not read[key]:
            raise SpecError("has no effect on this kind of policy. Remove it.", key)
    if policy is None:
        return RandomBehavior(actions, settings.actions)
    if is_model:
        from slm_lab.dataset.models import load_model

        return load_model(path or policy, settings, observations, actions)
    if callable(policy):
        return CallableBehavior(policy)
    if path and not path.is_dir() and policy != "latest":
        problem = "is none of those" if path.exists() else "does not exist"
        raise SpecError(f"a policy is a run's folder, an .onnx file or a .keras file, and {path} {problem}")
    from slm_lab.rollout.policy import load_policy  # these are imported late, so that workers need no torch

    return SavedBehavior(load_policy(policy) if path else policy, observations, actions, settings.sample)
