"""A saved policy acts as the live one did, in Python and as ONNX."""

import gc
import os
import weakref

import numpy as np
import pytest

import slm_lab
from slm_lab.rollout.export import to_onnx
from slm_lab.space.leaves import leaves, pick
from slm_lab.spec.settings import with_defaults
from tests.envs import NameTheSide, Recall
from tests.support import blocks, game, session_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytestmark = pytest.mark.usefixtures("no_report")

LSTM = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 16, "seq_len": 3, "cell_type": "LSTM"}
CONV = {"type": "ConvNet", "conv_hid_layers": [[4, 4, 4, 0, 1]], "fc_hid_layers": [8]}
LOUD = {"net": {"actor_init_std": 30}}  # so that actions often pass their bounds


def saved(spec, run, **which):
    session_of(with_defaults(spec, {"meta": {"eval_episodes": 1, "eval_max_t": 5}}), run).run()
    return slm_lab.load_policy(run, **which)


def test_a_loaded_policy_has_its_normalisation(tmp_path):
    policy = saved(blocks("DQN", "NameTheSide", 800, observations="far", normalize_obs=True), tmp_path)
    env = NameTheSide("far")
    assert [env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(100)] == [1] * 100
    with pytest.raises(ValueError, match=r"shape \(2,\), but its space is"):
        policy.act(np.zeros(2))


@pytest.mark.parametrize("keys", [{"agent": {"net": LSTM}}, {"frame_op_len": 3}], ids=["recurrent", "stacked"])
def test_a_loaded_policy_remembers_within_an_episode_and_obeys_masks(keys, tmp_path):
    policy, env = saved(blocks("PPO", "Recall", 4000, hybrid=True, num_envs=8, **keys), tmp_path), Recall(hybrid=True)
    for seed in range(10):
        observation, info = env.reset(seed=seed)
        policy.reset()
        for _ in range(3):
            action = policy.act(observation, info)
            assert env.action_space.contains(action)
            observation, reward, _, _, info = env.step(action)
        assert reward > 0.5
    with pytest.raises(ValueError, match="learned with an action mask"):
        policy.act(observation)


def test_the_best_policy_is_kept_and_bodies_are_picked_by_seat(tmp_path):
    spec = game("PPO", "Seats", 300, num_envs=2, agent={"share_weights": False}, meta={"eval_frequency": 100})
    with pytest.raises(slm_lab.SpecError, match="different policies"):
        saved(spec, tmp_path)
    assert [slm_lab.load_policy(tmp_path, body=body).act([1.0]) for body in ("seat_0", 1)] == [0, 1]
    for which, problem in [({"agent": 1}, "no agent 1"), ({"session": 3}, "no session 3"), ({"body": 2}, "no such")]:
        with pytest.raises(slm_lab.SpecError, match=problem):
            slm_lab.load_policy(tmp_path, **which)


EXPORTS = {
    "hybrid, masked, recurrent": blocks(
        "PPO", "Recall", 64, hybrid=True, normalize_obs=True, agent={"net": LSTM | LOUD["net"]}
    ),
    "nested actions": blocks("ActorCritic", "Bandit", 16, actions="dict", agent=LOUD),
    "stacked images": blocks(
        "DQN", "NameTheSide", 100, observations="image_in_dict", frame_op_len=2, agent={"net": CONV}
    ),
    "one-hot": blocks("SARSA", "NameTheSide", 16, observations="tuple"),
    "squashed": blocks("CrossQ", "Pendulum-v1", 100, normalize_obs=True),
    "noisy quantiles from sequences": blocks(
        "Rainbow", "MaskedBandit", 80, agent={"net": LSTM, "memory": {"name": "SequenceReplay"}, "bonus": "RND"}
    ),
    "mask in the observation": game("PPO", "classic/tictactoe-v3", 64),
}


@pytest.mark.parametrize("case", EXPORTS)
def test_exported_and_live_actions_agree(case, tmp_path):
    policy = saved(EXPORTS[case], tmp_path)
    assert_onnx_agrees(to_onnx(policy), policy)


def assert_onnx_agrees(model, policy):
    import onnxruntime

    assert b"slm_lab/" not in model
    graph = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    inputs = {given.name: given for given in graph.get_inputs()}
    types = {"float": np.float32, "int64": np.int64, "uint8": np.uint8, "int8": np.int8}
    policy.observation_space.seed(0)
    rng, outputs = np.random.default_rng(0), {}
    for step in range(60):
        observation, feed = policy.observation_space.sample(), {}
        if "action_mask" in inputs:
            feed["action_mask"] = rng.permutation(inputs["action_mask"].shape[1]) > 0
        for path, _ in leaves(policy.observation_space, "observation"):
            feed[".".join(["observation", *map(str, path)])] = pick(observation, path)
        if "state" in inputs:
            feed["state"] = outputs["next_state"][0] if step % 5 else np.zeros(inputs["state"].shape[1])
        if not step % 5:
            policy.reset()
        batch = {name: np.array([feed[name]] * 3, types[given.type[7:-1]]) for name, given in inputs.items()}
        outputs = dict(zip((own.name for own in graph.get_outputs()), graph.run(None, batch), strict=True))
        action = policy.act(observation, mask=feed.get("action_mask"))
        for path, leaf in leaves(policy.action_space, "action"):
            exported = outputs[".".join(["action", *map(str, path)])][2]
            assert leaf.contains(exported)
            np.testing.assert_allclose(exported, pick(action, path), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "agent",
    [
        {"algorithm": {"name": "PPO"}},
        {"algorithm": {"name": "PPO"}, "share_weights": False},
        {"algorithm": {"name": "NES"}},
    ],
)
def test_an_algorithm_lets_go_of_an_evaluation_that_has_closed(agent):
    session = session_of(blocks(env="CartPole-v1", frames=100, body={"num": 1}) | {"agent": agent})
    evaluator = session.evaluators[0]
    evaluator.run(0, 1)
    group = weakref.ref(evaluator.loop.envs[0].groups[0])
    evaluator.close()
    gc.collect()
    assert group() is None
