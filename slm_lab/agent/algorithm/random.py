"""The random baseline."""

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.space.group import Group
from slm_lab.space.volume import DataSpace


class Random(Algorithm):
    """Uniform over the legal choices and between finite bounds, and standard normal where a bound is missing."""

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                draw_actions(group, rng)


def draw_actions(group: Group, rng: np.random.Generator) -> None:
    actions, action, mask = group.actions, group.rows.action, group.rows.percept.get("mask")
    branches = len(actions.branches)
    if mask is not None:
        scores = np.split(np.where(mask, rng.random(mask.shape), -1), np.cumsum(actions.branches)[:-1], axis=1)
        action[:, :branches] = np.stack([branch.argmax(1) for branch in scores], axis=1)
    elif branches:
        action[:, :branches] = np.floor(rng.random((len(action), branches)) * actions.branches)
    if actions.continuous:
        shape = len(action), actions.continuous
        action[:, branches:] = rng.uniform(-1, 1, shape)
        if not actions.bounded.all():
            normal = rng.standard_normal(shape)
            one_sided = np.where(actions.has_low, actions.low + abs(normal), actions.high - abs(normal))
            free = np.where(actions.has_low | actions.has_high, one_sided, normal)
            np.copyto(action[:, branches:], free, where=~actions.bounded)
