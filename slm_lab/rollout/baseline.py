"""The return of random play, against which a run's strength is measured."""

from contextlib import closing

import numpy as np

from slm_lab.agent.algorithm.random import Random
from slm_lab.agent.context import Context
from slm_lab.env.base import ENV_KINDS, Env, Purpose
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.space.rows import Columns, join
from slm_lab.space.seeds import derive_seed

COLUMNS = ("a", "e", "b", "episodes", "total_reward")
_ROUND, _EPISODES, _STEPS = 10, 100, 10_000


def random_returns(env: Env, purpose: Purpose, max_t: int) -> list[tuple[int, int, int, int, float]]:
    """A row for each body, with every seat played at random: 100 episodes, or fewer if they take 10,000 steps."""
    player = Random(None, Context.empty())
    players = dict.fromkeys(env.seating.counts, player)
    # Without seats, one body stands for all.
    has_seats = ENV_KINDS.find(env.settings.kind).has_seats
    seating = env.seating if has_seats else env.seating.one_body()
    with closing(Evaluator(players, env.settings, env.e, seating, purpose, _ROUND, max_t)) as evaluator:
        rounds: list[Columns] = []
        while len(rounds) < _EPISODES / _ROUND and sum(own["length"].sum() for own in rounds) < _STEPS:
            rounds.append(evaluator.run(derive_seed(purpose.seed, len(rounds))))
    episodes, rows = join(rounds), []
    for a, b in ((group.a, b) for group in env.groups for b in group.slots):
        returns = episodes["total_reward"][(episodes["a"] == a) & (episodes["b"] == b) | (not has_seats)]
        rows += [(a, env.e, b, len(returns), float(np.mean(returns)))] if len(returns) else []
    return rows
