"""A user's algorithm, net or memory runs, saves and resumes as the lab's own do."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import slm_lab
from slm_lab.space.observations import StateCodec
from slm_lab.spec.settings import with_defaults
from tests.agent import users_code
from tests.compute.test_device import device  # noqa: F401
from tests.resuming import finished, outcome, stop_at
from tests.support import algorithm_of, blocks, play, score, session_of

pytestmark = pytest.mark.usefixtures("no_report")
MINE = "tests.agent.users_code:"


def spec_of(name=None, net=None, memory=None, frames=200, agent=None, **keys):
    kind = getattr(users_code, name or "DQN")
    if issubclass(kind, users_code.Table):
        return blocks(MINE + name, "NameTheSide", frames, observations="discrete", **keys)
    parts = ({"net": {"type": MINE + net}} if net else {}) | (agent or {})
    keys = with_defaults({"env": "CartPole-v1", "meta": {"trace": True, "eval_episodes": 2}}, keys)
    spec = blocks("PPO" if issubclass(kind, users_code.PPO) else "DQN", frames=frames, agent=parts, **keys)
    spec["agent"]["algorithm"]["name"] = MINE + kind.__name__
    return spec | ({"agent": spec["agent"] | {"memory": {"name": MINE + memory}}} if memory else {})


def is_traced(session):
    return all(step.is_traced for step in algorithm_of(session).trainer.steps.updates.values())


def assert_close(session, other):
    for key, expected in other.weights().items():
        if "attributes" not in key:
            np.testing.assert_allclose(session.weights()[key], expected, atol=1e-4, err_msg=key)


STATEFUL = [
    *({"name": name} for name in ("Table", "Bonus", "Window", "Reassigned", "Appending", "Drawing", "Trained")),
    *({"name": name} for name in ("Switching", "Averaging", "Recopying", "Clamping", "Annealing")),
    *({"net": name} for name in ("Projected", "Warming", "Recurrent", "Centring")),
    *({"memory": name} for name in ("RoundRobin", "Listed")),
    {"name": "Bonus", "agent": {"share_weights": False}, "body": {"num": 2}},
]


@pytest.mark.parametrize("parts", STATEFUL, ids=str)
def test_it_resumes_exactly_without_naming_its_state(parts, tmp_path, monkeypatch):
    spec = spec_of(**parts)
    stop_at(84 if "body" in parts else 120, session_of(spec, tmp_path / "run").run, monkeypatch)
    [entry] = slm_lab.Trial.resume(tmp_path / "run").run()["sessions"]
    assert outcome(tmp_path / "run") == finished(spec, tmp_path / "whole")
    assert "inexact_resume" not in entry["caveats"]


def test_a_table_reaches_the_saved_policy_with_its_keys(tmp_path):
    session_of(spec_of("Table"), tmp_path).run()
    policy = slm_lab.load_policy(tmp_path)
    assert [policy.act(5), policy.act(6)] == [0, 1]
    assert set(policy.learner.q) == {(0, "side"), (1, "side")}


@pytest.mark.parametrize("net", ["Projected", "Warming"])
def test_a_nets_plain_attributes_reach_the_saved_policy(net, tmp_path):
    session = session_of(spec_of(net=net, meta={"seed": 1}), tmp_path)
    session.run()
    batch = {"state": torch.ones(1, 4)}
    assert torch.equal(
        slm_lab.load_policy(tmp_path, checkpoint="last").learner.q(batch), algorithm_of(session).q(batch)
    )


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("Unsaveable", "cannot be saved, because of its numbers"),
        ("MadeLater", "cannot be saved, because of its helper"),
        ("Forgetful", "does not act as the trained one does"),
        ("Untrained", "depends on head.weight, head.bias, which no optimiser trains"),
        ("Unlisted", "depends on extras.0.bias, which no optimiser trains"),
        ("Ungraded", "head.weight is in the loss, but minimize gives no gradient"),
        ("Frozen", "has frozen a parameter that has an optimiser"),
        ("Hidden", "depends on a Python value that has changed"),
    ],
)
def test_what_would_be_silently_wrong_stops_the_run(name, problem, tmp_path):
    with pytest.raises(slm_lab.RunError, match=problem):
        session_of(spec_of(name), tmp_path).run()


def test_state_in_a_class_is_named_on_resuming(tmp_path, monkeypatch):
    stop_at(100, session_of(spec_of("SharedByItsClass"), tmp_path).run, monkeypatch)
    [entry] = slm_lab.Trial.resume(tmp_path).run()["sessions"]
    assert "SharedByItsClass.frames" in entry["caveats"]["inexact_resume"]


def test_a_subclass_gives_the_very_run_that_its_parent_does(tmp_path):
    assert finished(spec_of("Same"), tmp_path / "mine") == finished(spec_of("PPO"), tmp_path / "theirs")


@pytest.mark.parametrize("parts", [{"name": "Indexed"}, {"name": "Trained"}, {"net": "Projected"}], ids=str)
def test_it_is_traced(parts, caplog):
    traced = play(spec_of(**parts))
    assert is_traced(traced) and not caplog.text
    assert_close(traced, play(spec_of(**parts, meta={"trace": False})))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Window", "reads the Python value frame (users_code.py, line"),
        ("Alternating", "reads the Python value updates (users_code.py, line"),
        ("SetInLearn", "reads the Python value late (users_code.py, line"),
        ("Reassigned", "reads the Python value factor (users_code.py, line"),
        ("Switching", "reads the Python value pick (users_code.py, line"),
        ("Averaging", "reads the Python value weight"),
        ("Recopying", "reads the Python value slow (users_code.py, line"),
        ("Clamping", "assigns to the tensor weight"),
        ("Appending", "changes calls (users_code.py, line"),
        ("Smoothing", "neither a parameter, a buffer nor in the batch (users_code.py, line"),
        ("Drawing", "uses rng (users_code.py, line"),
        ("ThroughNumpy", "hands a tensor to numpy (users_code.py, line"),
        ("Branching", "depends on a tensor's value (aten._local_scalar_dense.default) (users_code.py, line"),
    ],
)
def test_a_value_that_changes_is_followed_and_named(name, reason, caplog):
    followed = play(spec_of(name))
    assert reason in caplog.text and not is_traced(followed)
    assert_close(followed, play(spec_of(name, meta={"trace": False})))


def test_a_parameter_whose_data_is_assigned_is_still_trained():
    assert algorithm_of(play(spec_of("Clamping"))).q.head.weight.abs().max() > 0.011


def test_a_target_net_follows_a_buffer_that_is_assigned():
    dqn = algorithm_of(play(spec_of(net="Centring", frames=192)))
    assert dqn.target.net.net.centre.any()


def test_bodies_with_their_own_weights_follow_their_own_values(monkeypatch, caplog):
    spec = spec_of("Window", agent={"share_weights": False}, body={"num": 2})
    together = play(spec)
    assert "runs body by body, because it reads the Python value frame" in caplog.text
    monkeypatch.setattr("slm_lab.agent.composite.batching.Batcher._new_step", lambda *_: None)
    assert_close(together, play(with_defaults(spec, {"meta": {"trace": False}})))


@pytest.mark.parametrize("parts", [{"name": "Peeking"}, {"name": "Reassigned"}, {"net": "Projected"}], ids=str)
def test_it_trains_on_a_gpu_as_on_the_cpu(parts, device):  # noqa: F811
    def trained(gpu):
        spec = spec_of(**parts, frames=96, meta={"trace": False})
        return play(with_defaults(spec, {"agent": {"net": {"gpu": gpu, "optim_spec": {"eps": 1e-3, "lr": 1e-3}}}}))

    there = trained(True)
    assert any(there.device_copies)
    assert_close(there, trained(False))


def test_a_net_reads_an_observation_by_key():
    assert score(play(spec_of(net="ByKey", frames=400, env="NameTheSide", observations="image_in_dict"))) == 1


def test_the_parts_of_a_state_are_those_of_the_observation():
    inner = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
    codec = StateCodec(spaces.Dict(pixels=spaces.Box(0, 255, (2, 3), np.uint8), rest=inner))
    states, pixels = np.zeros((1, *codec.shape), codec.dtype), np.arange(6, dtype=np.uint8).reshape(2, 3)
    codec.write(states, 0, {"pixels": pixels, "rest": (1, np.array([0.5, -1]))})
    expected = {"rest.0": [[0, 1, 0]], "rest.1": [[0.5, -1]], "pixels": [pixels]}
    np.testing.assert_equal(codec.stored_parts(states), expected)
    parts = codec.widened(frames=2, appended=1).feature_parts(np.arange(23)[None])
    assert parts["rest.1"].tolist() == [[[3, 4], [14, 15]]] and parts["action"].tolist() == [[22]]
