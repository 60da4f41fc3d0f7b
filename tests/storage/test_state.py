import copy
import json

import numpy as np
import pytest

from slm_lab.storage.state import capture, restore
from tests.support import LEARNERS, advance, blocks, play

RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 8, "seq_len": 2}
EXTRA = {
    "PPO": {"net": RNN, "algorithm": {"normalize_v_targets": True}},
    "DoubleDQN": {
        "net": RNN,
        "memory": {"name": "PrioritizedReplay", "max_size": 50},
        "algorithm": {"num_step_returns": 2},
    },
    "VanillaDQN": {"net": {"optim_spec": {"name": "RAdam"}}},
}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_captured_state_is_all_that_an_agent_needs_to_go_on(name):
    """The restored session has another seed, and has never learned. Only its environments are in step."""
    env = "ContinuousCounter" if name == "TD3" else "Counter"
    keys = {"num_envs": 2, "length": 7, "normalize_obs": True, "normalize_reward": True, "agent": EXTRA.get(name)}
    whole = play(blocks(name, env, 300, **keys), 150)
    tree = copy.deepcopy(capture(whole))
    json.dumps(tree, default=lambda array: array.shape)  # nothing but plain values and arrays

    resumed = play(blocks(name, env, 300, meta={"seed": 1}, **keys), 150 % 14)
    restore(resumed, tree)
    for session in (whole, resumed):
        advance(session, 300)
    np.testing.assert_equal(resumed.weights(), whole.weights())
    np.testing.assert_equal(resumed.agents[0].algorithm.report(), whole.agents[0].algorithm.report())
