"""The world as a PettingZoo environment."""

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from slm_lab.env.ecology.parallel import parallel_env

BUSY = {"width": 6, "height": 6, "num_agents": 20, "sight_len": 1, "mating_cooldown_len": 1, "food_size_mean": 0.1}
BUSY |= {"aging_rate": 0.01, "aging_type": "quadratic", "policy_score_mating_threshold": 99}


@pytest.mark.filterwarnings("error", "ignore:.*possible_agents", "ignore:No agents present")
def test_it_passes_pettingzoos_tests_with_births_and_deaths():
    env = parallel_env(**BUSY)
    parallel_api_test(env, 50)
    assert env.world.lives > 40 and env.world.lifetime > 0
    parallel_seed_test(lambda: parallel_env(**BUSY, max_cycles=50))


@pytest.mark.parametrize("shown", [False, True])
def test_a_creature_matures_by_its_shown_policy_or_else_by_its_habits(shown):
    env = parallel_env(num_agents=1, max_cycles=400)
    env.reset(seed=0)
    best, mature = env.world.genomes[0, :20].argmax(), []
    while env.agents:
        env.show_policies({"creature_0": np.eye(20)[best]} if shown else {})
        _, rewards, terminated, truncated, infos = env.step({"creature_0": best})
        mature.append(infos["creature_0"]["mature"])
    assert (mature[0], mature[-1], len(mature)) == (shown, True, 400)
    assert (rewards, terminated, truncated) == tuple({"creature_0": own} for own in (env.world.genomes[0, best], 0, 1))


def test_bad_actions_and_policies_are_refused():
    env = parallel_env(num_agents=1)
    env.reset(seed=0)
    for action in (-1, 20, 0.5):
        with pytest.raises(ValueError, match="is no action"):
            env.step({"creature_0": action})
    with pytest.raises(KeyError, match="has no action"):
        env.step({})
    with pytest.raises(ValueError, match="add up to 1"):
        env.show_policies({"creature_0": np.ones(20)})
