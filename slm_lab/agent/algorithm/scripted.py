"""A player that is a plain function."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from slm_lab.agent.algorithm.base import Algorithm, AlgorithmSettings
from slm_lab.agent.context import Context
from slm_lab.space.decoding import observation_of
from slm_lab.space.group import Group
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.spec.registry import import_object


class Script:
    """Calls `function(observation)` for single rows. It is also given `mask`, `seat` and `rng`, if it takes those."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise SpecError(f"{name} is no function")
        self.name, self._function = name, function
        self._extras = {"mask", "seat", "rng"} & inspect.signature(function).parameters.keys()

    def play(self, group: Group, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Write the actions of these rows."""
        space, masks = group.actions.space, group.rows.percept.get("mask")
        for row in rows.tolist():
            mask = None if masks is None else masks[row].astype(np.int8)
            extras = {"mask": mask, "seat": group.seats[row // group.copies] if group.seats else None, "rng": rng}
            action = self._function(observation_of(group, row), **{name: extras[name] for name in self._extras})
            try:
                if isinstance(space, spaces.Discrete) and action != int(action):
                    raise ValueError
                empty: Any = create_empty_array(space, 1)
                batch = concatenate(space, [action], empty)
                group.rows.action[row] = group.actions.encode_batch(batch)[0]
            except (TypeError, ValueError, LookupError):
                raise RunError(
                    f"{group.locate(row)}: {self.name} gave {action!r}, which is no action of {space}"
                ) from None
        group.require_legal(rows, self.name)


class ScriptedSettings(AlgorithmSettings):
    function: str
    """`module:function`, from an observation to an action. It may also take `mask`, `seat` and `rng`."""


class Scripted(Algorithm):
    """It learns nothing, so it is no part of a run's score where another agent does."""

    Settings = ScriptedSettings

    def __init__(self, settings: ScriptedSettings, context: Context) -> None:
        super().__init__(settings, context)
        with under("algorithm", "function"):
            self._script = Script(settings.function, import_object(settings.function))

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                self._script.play(group, np.flatnonzero(group.rows.due), rng)
