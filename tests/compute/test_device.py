"""The GPU path. Without a GPU, its twins are tested in other memory on the CPU, and on the meta device."""

import numpy as np
import pytest
import torch

import slm_lab
from slm_lab.compute.device import DeviceColumn, DeviceStep, Twins
from slm_lab.spec.settings import with_defaults
from tests.compute.test_compiled_agrees import CASES
from tests.resuming import finished, outcome
from tests.support import LEARNERS, algorithm_of, blocks, play

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]
CALM = {"optim_spec": {"eps": 1e-3, "lr": 0.003}, "lr_scheduler_spec": {"name": "LinearToZero"}}


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr("slm_lab.compute.device.find_gpu", lambda: torch.device(request.param))
    return request.param


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "ACKTR"])
def test_it_trains_as_the_cpu_does(name, device, caplog):
    def trained(gpu):
        keys = with_defaults({"agent": {"net": CALM | {"gpu": gpu}}, "normalize_obs": True}, CASES[name])
        return play(blocks(name, frames=128, num_envs=4, **keys))

    here, there = trained(False), trained(True)
    learner, tolerance = algorithm_of(there), 1e-6 if device == "cpu" else 2e-3
    assert learner.twins
    assert not algorithm_of(here).twins
    assert "eagerly" not in caplog.text
    assert learner.updates >= 2
    for key, expected in here.weights().items():
        np.testing.assert_allclose(there.weights()[key], expected, atol=tolerance, rtol=tolerance, err_msg=key)
    for step in (*learner._update_steps.values(), there.aeb_space.groups[0].actor._run.__self__):
        results = Twins(learner, torch.device("meta")).evaluate(step._function, step._batch)
        assert all(result.is_meta for result in results.values())  # so no tensor of the CPU took part


def test_ppo_takes_its_minibatches_on_the_device(device, monkeypatch):
    kinds, call = set(), DeviceStep.__call__

    def noting(step, columns):
        kinds.update(map(type, columns.values()) if "advantage" in columns else ())
        return call(step, columns)

    monkeypatch.setattr(DeviceStep, "__call__", noting)
    play(blocks("PPO", frames=128, num_envs=4, **with_defaults({"agent": {"net": {"gpu": True}}}, CASES["PPO"])))
    assert kinds == {DeviceColumn}


def test_it_resumes_exactly_and_its_policy_loads_on_the_cpu(device, tmp_path, no_report):
    def spec(frames):
        agent = {"algorithm": {"explore_var_spec": 0.3}, "net": {"gpu": True, "batch_norm": True}}
        return blocks("DQN", "CartPole-v1", frames, agent=agent, meta={"log_frequency": 100, "eval_episodes": 2})

    finished(spec(100), tmp_path / "resumed")
    slm_lab.Trial.resume(tmp_path / "resumed", {"env.max_frame": 200}).run()
    assert outcome(tmp_path / "resumed") == finished(spec(200), tmp_path / "whole")
    assert not slm_lab.load_policy(tmp_path / "whole").learner.twins


@pytest.mark.parametrize(
    ("name", "agent", "placed", "notice"),
    [
        ("PPO", {}, False, ""),
        ("SoftActorCritic", {"memory": {"batch_size": 256}, "net": {"hid_layers": [256, 256]}}, True, ""),
        ("ACKTR", {"net": {"gpu": True}}, False, "K-FAC"),
        ("PPO", {"net": {"gpu": True}, "share_weights": False}, False, "weights for each body"),
        ("PPO", {"net": {"gpu": True, "optim_spec": {"name": "Adagrad"}}}, False, "torch's own"),
    ],
)
def test_it_is_used_where_it_helps_and_can_be(name, agent, placed, notice, device, caplog):
    learner = algorithm_of(play(blocks(name, frames=1, agent=agent)))
    assert bool(getattr(learner, "twins", None)) == placed
    assert notice in caplog.text if notice else "CPU" not in caplog.text
