"""What chooses the actions of an extraction."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.dataset.settings import ExtractSettings
from slm_lab.space.observations import MASK
from slm_lab.spec.errors import RunError, SpecError, show


class Player:
    def begin(self, rng: np.random.Generator) -> None:
        """Start an episode, in which all that is random comes from `rng`."""
        self.rng = rng

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        """`reward` is that of the last step."""
        raise NotImplementedError


class RandomPlayer(Player):
    def __init__(self, space: Any, actions: list[int] | None) -> None:
        self._space, self._choices = space, None
        if isinstance(space, spaces.Discrete):
            self._choices = np.arange(space.start, space.start + space.n) if actions is None else np.array(actions)
        if actions is not None and (self._choices is None or not all(map(space.contains, actions))):
            raise SpecError(f"{show(actions)} are not all actions of {space}", "actions")

    def begin(self, rng: np.random.Generator) -> None:
        super().begin(rng)
        self._space.seed(int(rng.integers(2**31)))

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        if (choices := self._choices) is None:
            return self._space.sample(info.get(MASK))
        if MASK in info:
            choices = choices[np.asarray(info[MASK], bool)[choices - self._space.start]]
            if not len(choices):
                raise RunError("none of the chosen actions is legal")
        return choices[int(self.rng.random() * len(choices))]


class CallablePlayer(Player):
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


class SavedPlayer(Player):
    """A policy of the lab's own. To sample, it acts as it did at the end of its training."""

    def __init__(self, policy: Any, observations: spaces.Space, actions: spaces.Space, sample: bool) -> None:
        self._policy, self._sample = policy, sample
        for role, own, given in (
            ("observations", policy.observation_space, observations),
            ("actions", policy.action_space, actions),
        ):
            if own.shape != given.shape or type(own) is not type(given) or (role == "actions" and own != given):
                raise SpecError(f"the policy's {role} are {own}, but the environment's are {given}")

    def begin(self, rng: np.random.Generator) -> None:
        self._policy.reset(rng if self._sample else None)

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        return self._policy.act(observation, info)


def make_player(policy: Any, settings: ExtractSettings, observations: spaces.Space, actions: spaces.Space) -> Player:
    """For None (random), a function, what `load_policy` gives, a run's folder, or an .onnx or .keras file."""
    path = Path(policy).expanduser() if isinstance(policy, str | Path) else None
    is_model = path is not None and path.suffix.lower() in (".onnx", ".keras", ".h5")
    read = {"outputs": is_model, "scale": is_model, "channels_first": is_model, "actions": policy is None}
    read["sample"] = not callable(policy)
    for key, is_read in read.items():
        if not is_read and getattr(settings, key) != ExtractSettings.model_fields[key].default:
            raise SpecError("has no effect on this kind of policy. Remove it.", key)
    if policy is None:
        return RandomPlayer(actions, settings.actions)
    if callable(policy):
        return CallablePlayer(policy)
    if path and is_model:
        from slm_lab.dataset.models import load_model

        return load_model(path, settings, observations, actions)
    if path and path.is_file():
        raise SpecError(f"a policy is a run's folder, an .onnx file or a .keras file, and {path} is none of those")
    from slm_lab.rollout.policy import load_policy  # these are imported late, so that workers need no torch

    return SavedPlayer(load_policy(policy) if path else policy, observations, actions, settings.sample)
