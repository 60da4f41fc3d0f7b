"""Gymnasium-Robotics' convention for goals: two parts of the observation, and methods that judge any pair of them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from slm_lab.space.observations import Part, StateCodec
from slm_lab.spec.errors import RunError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def goal_parts(states: StateCodec) -> tuple[Part, Part] | None:
    """The achieved and the desired goal, if the observation has both and one can take the other's place."""
    parts = {part.path: part for part in states.parts}
    achieved, desired = parts.get((ACHIEVED,)), parts.get((DESIRED,))
    if not (achieved and desired):
        return None
    layouts = {(part.shape, part.space.shape, part.one_hot, bool(part.highest)) for part in (achieved, desired)}
    return (achieved, desired) if len(layouts) == 1 else None


class GoalFunction:
    """An environment's method of (achieved_goal, desired_goal, info), for any number of pairs. Each info is empty.

    Not every such method takes a batch. So it is given batches only if the first gets the same answers as its pairs
    do one by one.
    """

    def __init__(self, method: Callable[[Any, Any, Any], Any], name: str) -> None:
        self._method, self._name = method, name
        self._takes_batches: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_batches and len(achieved) > 1:
            return self._on_batch(achieved, desired)
        try:
            answers = [self._method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        except KeyError as error:
            advice = "Put all that it needs in the goals."
            raise RunError(f"{self._name} reads info[{error}], which HindsightReplay does not keep. {advice}") from None
        found = np.array(answers, np.float64).reshape(len(achieved))
        if self._takes_batches is None and len(achieved) > 1:
            self._takes_batches = False
            with suppress(Exception):  # whatever it raises, it has just worked pair by pair
                together = self._on_batch(achieved, desired)
                self._takes_batches = together.shape == found.shape and np.array_equal(together, found)
        return found

    def _on_batch(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.asarray(self._method(achieved, desired, np.full(len(achieved), {})), np.float64)


class GoalRules(NamedTuple):
    reward: GoalFunction
    terminated: GoalFunction | None  # None if the environment does not say how a goal ends an episode
