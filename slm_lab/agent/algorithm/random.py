"""The random baseline."""

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.space.volume import DataSpace


class Random(Algorithm):
    """Uniform over the legal choices and between finite bounds, and standard normal where a bound is missing."""

    shows_policy = True

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                group.draw_actions(rng)
