"""The return of random play, against which a run's strength is measured."""

from contextlib import closing

import numpy as np

from slm_lab.agent.algorithm.random import Random
from slm_lab.agent.blocks import AlgorithmSettings
from slm_lab.agent.context import Context
from slm_lab.env.base import ENV_KINDS, Env, Purpose
from slm_lab.rollout.allowance import Allowance
from slm_lab.rollout.evaluation import Evaluator, Rules

COLUMNS = ("a", "e", "b", "episodes", "total_reward")
BaselineRow = tuple[int, int, int, int, float]
_ROUND, _EPISODES, _STEPS = 10, 100, 10_000


def random_returns(env: Env, purpose: Purpose, allowance: Allowance, rules: Rules) -> list[BaselineRow]:
    """A row for each body, with every seat played at random, but for those of the `rules`' opponents.

    It plays 100 episodes, or fewer if they take 10,000 steps or more than an evaluation's `allowance`.
    """
    player = Random(AlgorithmSettings(name="Random"), Context.empty())
    players = dict.fromkeys(env.seating.counts, player)
    # Without seats, one body stands for all.
    has_seats = ENV_KINDS.find(env.settings.kind).has_seats
    seating = env.seating if has_seats else env.seating.one_body()
    side_by_side = min(allowance.side_by_side, _STEPS / allowance.max_t)
    allowance = Allowance(allowance.max_t, min(allowance.steps, _STEPS), allowance.steps_if_cut, side_by_side)
    with closing(
        Evaluator(players, env.settings.for_evaluation(), env.e, seating, purpose, _ROUND, allowance, rules)
    ) as evaluator:
        episodes = evaluator.run(purpose.seed, _EPISODES)
    rows = []
    for a, b in ((group.a, b) for group in env.groups for b in group.slots):
        returns = episodes["total_reward"][(episodes["a"] == a) & (episodes["b"] == b) | (not has_seats)]
        rows += [(a, env.e, b, len(returns), float(np.mean(returns)))] if len(returns) else []
    return rows
