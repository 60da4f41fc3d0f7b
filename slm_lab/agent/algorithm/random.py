"""The random baseline."""

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.space.actions import draw_into
from slm_lab.space.group import Group
from slm_lab.space.volume import DataSpace


class Random(Algorithm):
    """Uniform over the legal choices and between finite bounds, and standard normal where a bound is missing."""

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                draw_actions(group, rng)


def draw_actions(group: Group, rng: np.random.Generator) -> None:
    draw_into(group.rows.action, group.actions, group.rows.percept.get("mask"), rng)
