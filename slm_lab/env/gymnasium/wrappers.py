"""Wrappers that the shipped specs use."""

from collections.abc import Sequence

import gymnasium
import numpy as np


class KeepEntries(gymnasium.ObservationWrapper):
    """Shows only some entries of a vector observation, which makes a task of memory out of an ordinary one."""

    def __init__(self, env: gymnasium.Env, indices: Sequence[int]) -> None:
        super().__init__(env)
        space, self._indices = env.observation_space, np.array(indices)
        if not isinstance(space, gymnasium.spaces.Box):
            raise TypeError(f"KeepEntries needs a Box observation, not {space}")
        self.observation_space = gymnasium.spaces.Box(
            space.low[self._indices], space.high[self._indices], dtype=space.dtype.type
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._indices]
