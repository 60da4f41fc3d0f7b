"""Every algorithm, on tasks whose answers are known."""

import pytest

from slm_lab import SpecError
from slm_lab.agent.algorithm.base import ALGORITHMS
from tests.envs import ACTION_SPACES, OBSERVATIONS
from tests.support import (
    EVOLVING,
    LEARNERS,
    OTHER_NAMES,
    QUICK,
    TESTED_IN_GAMES,
    algorithm_of,
    blocks,
    play,
    score,
    session_of,
    value_at,
)

POLICY_GRADIENT = ["PPO", "ActorCritic", "ACKTR", "Reinforce"]
WITH_VALUES = [name for name in LEARNERS if name != "Reinforce"]
DISCRETE = [name for name in LEARNERS if name != "TD3"]
SETTLING = {"net": {"lr_scheduler_spec": {"name": "LinearToZero"}}}
SMALL_CONV = {
    "type": "ConvNet",
    "conv_hid_layers": [[4, 4, 4, 0, 1]],
    "fc_hid_layers": [16],
    "optim_spec": {"lr": 0.003},
}
SMALL_RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 16, "seq_len": 4}


def test_these_tests_cover_the_registry():
    assert {*QUICK, *EVOLVING, *TESTED_IN_GAMES, *OTHER_NAMES} == set(ALGORITHMS.built_in)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_bandit_whose_actions_start_at_minus_one(name):
    assert score(play(blocks(name, "Bandit", 1000, num_envs=4))) == 1


@pytest.mark.parametrize("name", EVOLVING)
def test_evolution_solves_that_bandit_too(name, tmp_path, no_report):
    spec = blocks(name, "Bandit", None, agent={"algorithm": {"population": 20}}, max_generation=10)
    assert session_of(spec, tmp_path).run()["sessions"][0]["score"] == 1


@pytest.mark.parametrize("name", [*POLICY_GRADIENT, "SoftActorCritic", "CrossQ", "TD3"])
def test_a_continuous_bandit_far_from_zero(name):
    # An actor that outruns its critic, or explores far beyond the bounds, gets stuck at a bound.
    if name in POLICY_GRADIENT:
        agent = {
            "net": SETTLING["net"] | {"log_std_init": -1},
            "algorithm": {"kl_clip": 0.001} if name == "ACKTR" else {},
        }
    else:
        agent = {"net": {"optim_spec": {"lr": 3e-4}}, "critic_net": {"optim_spec": {"lr": 0.01}}}
        agent |= {"algorithm": {"training_start_step": 500}}
    assert score(play(blocks(name, "Bandit", 6000, num_envs=4, actions="box", agent=agent))) > 0.9


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_ppo_takes_every_action_space(actions):
    assert score(play(blocks("PPO", "Bandit", 4000, num_envs=8, actions=actions, agent=SETTLING))) > 0.99


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_random_stays_inside_every_action_space(actions):
    assert play(blocks("Random", "Bandit", 50, actions=actions)).clocks[0].frame == 50  # the environment asserts


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("DQN", "box"),
        ("SARSA", "multi_discrete"),
        ("TD3", "discrete"),
        ("TD3", "unbounded"),
        ("SoftActorCritic", "unbounded"),
        ("CrossQ", "tuple"),
    ],
)
def test_a_space_that_does_not_fit_is_named_before_any_step(name, actions):
    with pytest.raises(SpecError, match=f"{name} needs") as raised:
        session_of(blocks(name, "Bandit", actions=actions))
    assert str(ACTION_SPACES[actions]) in str(raised.value)


@pytest.mark.parametrize("name", [*DISCRETE, "Random"])
def test_an_illegal_action_is_never_taken(name):
    best = score(play(blocks(name, "MaskedBandit", 1000, num_envs=4)))  # the environment asserts
    assert best < 0 if name == "Random" else best == 0


@pytest.mark.parametrize("name", WITH_VALUES)
def test_a_chain_gets_its_discounted_values(name):
    env = "ContinuousCounter" if name == "TD3" else "Counter"
    algorithm = algorithm_of(play(blocks(name, env, 4000, num_envs=4, agent=SETTLING | {"algorithm": {"gamma": 0.5}})))
    assert [value_at(algorithm, t) for t in range(3)] == pytest.approx([1.75, 1.5, 1], abs=0.1)


@pytest.mark.parametrize("truncate", [True, False], ids=["truncation", "termination"])
@pytest.mark.parametrize("name", WITH_VALUES)
def test_values_bootstrap_across_a_truncation_only(name, truncate):
    env = "ContinuousConstant" if name == "TD3" else "Constant"
    agent = {"algorithm": {"gamma": 0.9}, "net": SETTLING["net"] | {"loss_spec": {"name": "MSELoss"}}}
    value = value_at(
        algorithm_of(play(blocks(name, env, 6000, num_envs=4, length=5, truncate=truncate, agent=agent))), 1
    )
    assert value == pytest.approx(10, abs=0.5) if truncate else 2 < value < 4.1


@pytest.mark.parametrize("observations", OBSERVATIONS)
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_every_observation_space_is_learned_from(name, observations):
    agent = {"net": SMALL_CONV} if "image" in observations or "dict" in observations else {}
    keys = {"observations": observations, "normalize_obs": observations == "far", "scale_bytes": "images"}
    assert score(play(blocks(name, "NameTheSide", 1000, num_envs=4, agent=agent, **keys))) == 1


@pytest.mark.parametrize(
    ("name", "agent"),
    [
        ("ACKTR", {"net": SMALL_CONV | {"optim_spec": {"lr": 0.25}}}),
        ("DoubleDQN", {"net": SMALL_CONV | {"type": "DuelingConvNet"}, "memory": {"name": "PrioritizedReplay"}}),
        ("SoftActorCritic", {"net": SMALL_CONV | {"precision": "bfloat16"}}),
        ("CrossQ", {"net": SMALL_CONV}),
        ("PPO", {"net": SMALL_CONV | SMALL_RNN}),
        ("PPO", {"memory": {"name": "OnPolicyReplay"}, "algorithm": {"time_horizon": 50, "clip_vloss": True}}),
        (
            "ActorCritic",
            {
                "memory": {"name": "OnPolicyReplay"},
                "algorithm": {"training_frequency": 8},
                "critic_net": {"hid_layers": [8]},
            },
        ),
        (
            "DQN",
            {"algorithm": {"action_policy": "boltzmann"}, "net": {"optim_spec": {"name": "RAdam"}, "layer_norm": True}},
        ),
        (
            "DQN",
            {
                "net": {"type": "tests.components:Tiny", "features": 8},
                "memory": {"name": "tests.components:NewestOnly"},
            },
        ),
    ],
)
def test_parts_combine(name, agent):
    assert score(play(blocks(name, "NameTheSide", 1000, num_envs=4, observations="image", agent=agent))) == 1


@pytest.mark.parametrize(
    ("name", "net"),
    [
        ("PPO", {"cell_type": "LSTM", "shared": True}),
        ("ActorCritic", {"rnn_num_layers": 2}),
        ("ACKTR", {}),
        ("Reinforce", {}),
        ("SARSA", {}),
        ("DQN", {"cell_type": "LSTM"}),
        ("SoftActorCritic", {}),
    ],
)
def test_a_recurrent_net_recalls_a_cue(name, net):
    assert score(play(blocks(name, "Recall", 3000, num_envs=4, agent={"net": SMALL_RNN | net}))) == 1


def test_a_cue_is_out_of_reach_without_memory_and_within_it_with_stacked_frames():
    assert score(play(blocks("PPO", "Recall", 2000, num_envs=4)), 50) < 0.8
    assert score(play(blocks("PPO", "Recall", 2000, num_envs=4, frame_op="stack", frame_op_len=3))) == 1


def test_masks_recurrence_and_hybrid_actions_work_together():
    assert (
        score(play(blocks("PPO", "Recall", 8000, num_envs=8, hybrid=True, agent={"net": SMALL_RNN | SETTLING["net"]})))
        > 0.95
    )
