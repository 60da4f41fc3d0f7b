"""The GPU path. Without a GPU, its copies are tested in other memory on the CPU, and on the meta device."""

import gc
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import slm_lab
from slm_lab.compute import gpu, hardware
from slm_lab.compute.device import DeviceColumn, DeviceCopy, OnDevice, release_graphs
from slm_lab.experiment.runs.footprint import Footprint, sessions_at_once
from slm_lab.spec.settings import with_defaults
from tests.compute.test_compiled_agrees import CASES
from tests.resuming import finished, outcome
from tests.support import LEARNERS, algorithm_of, blocks, play, session_of

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]
CALM = {"optim_spec": {"eps": 1e-3, "lr": 0.003}, "lr_scheduler_spec": {"name": "LinearToZero"}}


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr("slm_lab.compute.hardware.cuda_device", lambda: torch.device(request.param))
    return request.param


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "ACKTR"])
def test_it_trains_as_the_cpu_does(name, device, caplog):
    def trained(placed):
        keys = with_defaults({"agent": {"net": CALM | {"gpu": placed}}, "normalize_obs": True}, CASES[name])
        return play(blocks(name, frames=128, num_envs=4, **keys))

    here, there = trained(False), trained(True)
    learner, tolerance = algorithm_of(there), 1e-6 if device == "cpu" else 2e-3
    assert learner.trainer.steps.device_copy
    assert not algorithm_of(here).trainer.steps.device_copy
    assert "eagerly" not in caplog.text
    assert learner.updates >= 2
    for key, expected in here.weights().items():
        np.testing.assert_allclose(there.weights()[key], expected, atol=tolerance, rtol=tolerance, err_msg=key)
    [actor] = learner.trainer._actors[False, False].values()
    for step in (*learner.trainer.steps.updates.values(), actor._run.__self__):
        results = DeviceCopy(learner, torch.device("meta")).evaluate(step._function, step._batch)
        assert all(result.is_meta for result in results.values())  # so no tensor of the CPU took part


def test_ppo_takes_its_minibatches_on_the_device(device, monkeypatch):
    kinds, call = set(), OnDevice.__call__

    def noting(step, columns):
        kinds.update(map(type, columns.values()) if "advantage" in columns else ())
        return call(step, columns)

    monkeypatch.setattr(OnDevice, "__call__", noting)
    play(blocks("PPO", frames=128, num_envs=4, **with_defaults({"agent": {"net": {"gpu": True}}}, CASES["PPO"])))
    assert kinds == {DeviceColumn}


def test_it_resumes_exactly_and_its_policy_loads_on_the_cpu(device, tmp_path, no_report):
    def spec(frames):
        agent = {"algorithm": {"explore_var_spec": 0.3}, "net": {"gpu": True, "batch_norm": True}}
        return blocks("DQN", "CartPole-v1", frames, agent=agent, meta={"log_frequency": 100, "eval_episodes": 2})

    finished(spec(100), tmp_path / "resumed")
    slm_lab.Trial.resume(tmp_path / "resumed", {"env.max_frame": 200}).run()
    assert outcome(tmp_path / "resumed") == finished(spec(200), tmp_path / "whole")
    assert not slm_lab.load_policy(tmp_path / "whole").learner.trainer.steps.device_copy


@pytest.mark.parametrize(
    ("name", "agent", "placed", "notice"),
    [
        ("PPO", {}, False, ""),
        ("SoftActorCritic", {"memory": {"batch_size": 256}, "net": {"hid_layers": [256, 256]}}, True, ""),
        ("ACKTR", {"net": {"gpu": True}}, False, "ACKTR does part of its work there"),
        ("PPO", {"net": {"gpu": True}, "share_weights": False}, False, "weights for each body"),
        ("PPO", {"net": {"gpu": True, "optim_spec": {"name": "Adagrad"}}}, False, "torch's own"),
    ],
)
def test_it_is_used_where_it_helps_and_can_be(name, agent, placed, notice, device, caplog):
    session = play(blocks(name, frames=1, agent=agent))
    assert any(session.device_copies) == placed
    assert notice in caplog.text if notice else "CPU" not in caplog.text


WIDE = {"memory": {"batch_size": 256}, "net": {"hid_layers": [256, 256]}}


@pytest.mark.parametrize("fault", ["fails", "gives other weights"])
def test_a_gpu_that_cannot_make_an_update_as_the_cpu_does_is_not_used(fault, monkeypatch, caplog):
    faulty, change = torch.device("meta" if fault == "fails" else "cpu:0"), gpu._Trial.change
    monkeypatch.setattr(hardware, "cuda_device", lambda: faulty)
    monkeypatch.setattr(gpu._Trial, "change", lambda trial, on: change(trial, on) * (1.1 if on == faulty else 1))
    session = session_of(blocks("SoftActorCritic", agent=WIDE))
    assert not algorithm_of(session).trainer.steps.device_copy and session.spec.agent[0].net.gpu is False
    assert f"a trial update on it {fault}" in caplog.text


def test_the_device_is_recorded_and_a_resume_on_another_has_a_caveat(device, tmp_path, monkeypatch, no_report):
    monkeypatch.setattr("slm_lab.experiment.session.parts.device_name", lambda _: "Some GPU")
    monkeypatch.setattr("slm_lab.agent.settings.has_fast_bfloat16", lambda on: on is None)
    [entry] = session_of(blocks("SoftActorCritic", frames=8, agent=WIDE), tmp_path).run()["sessions"]
    net = slm_lab.load_spec(tmp_path / "spec.json", "spec").agent[0].net
    assert (entry["device"], net.gpu, net.precision) == ("Some GPU", True, "float32")
    monkeypatch.setattr(hardware, "cuda_device", lambda: None)
    [entry] = slm_lab.Trial.resume(tmp_path, {"env.max_frame": 16}).run()["sessions"]
    assert "on the Some GPU, and goes on with the CPU" in entry["caveats"]["inexact_resume"]


def test_the_precision_that_the_user_has_set_stays(device, request):
    convolutions, seen = torch.backends.cudnn.conv, []
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"
    twins = DeviceCopy(torch.nn.Linear(1, 1), torch.device(device))
    twins.evaluate(lambda _: seen.extend([convolutions.fp32_precision, torch.backends.cudnn.deterministic]), {})
    assert seen == ["ieee", True] and not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("large", [2048, 1], ids=["whole states", "single frames"])
def test_a_replay_is_kept_on_the_device_where_it_fits_and_gives_the_same_batches(large, fits, device, monkeypatch):
    monkeypatch.setattr("slm_lab.agent.memory.replay._LARGE_STATE", large)
    monkeypatch.setattr(hardware, "gpu_memory", lambda _: (fits * 10**9, 10**9))

    def batch(placed):
        algorithm = {"num_step_returns": 3, "explore_var_spec": 1.0}
        agent = {"algorithm": algorithm, "memory": {"max_size": 50}, "net": {"gpu": placed}}
        spec = blocks("DQN", "CartPole-v1", 300, agent=agent, num_envs=3, frame_op="stack", frame_op_len=3)
        return algorithm_of(play(spec)).sample()

    here, there = batch(False), batch(True)
    assert isinstance(there["state"], DeviceColumn) == isinstance(there["action"], DeviceColumn) == fits
    for name, column in here.items():
        np.testing.assert_array_equal(np.asarray(there[name]), column, err_msg=name)


@pytest.mark.parametrize("broken", [False, True])
def test_a_capture_has_its_own_stream_and_no_collection_and_its_graph_lives_until_a_close(broken, monkeypatch):
    """CUDA's streams and graphs are stand-ins here, so this shows only the order of the calls."""
    streams, collecting, cuda = [], [], mock.Mock()

    @contextmanager
    def on_stream(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    graph = cuda.CUDAGraph.return_value
    graph.capture_begin.side_effect = lambda **_: collecting.append((gc.isenabled(), len(streams)))
    graph.capture_end.side_effect = RuntimeError("capture invalidated") if broken else None
    for name, stand_in in {"Stream": cuda.Stream, "CUDAGraph": cuda.CUDAGraph, "stream": on_stream}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "current_stream", cuda.current_stream)
    step = OnDevice("step", DeviceCopy(torch.nn.Linear(1, 1), torch.device("cpu")), dict, {"x": torch.ones(1)})
    step.can_be_captured = True
    assert step({})["x"] == 1
    assert collecting == [(False, 1)] and gc.isenabled() and not streams
    assert graph.replay.called != broken and not graph.reset.called
    session_of(blocks()).close()
    assert graph.reset.called
    step({})
    assert graph.capture_begin.call_count == (1 if broken else 2)
    release_graphs()


def test_no_more_sessions_run_at_once_than_the_gpus_hold(monkeypatch):
    monkeypatch.setattr("slm_lab.experiment.runs.footprint.usable_cores", lambda: 64)
    monkeypatch.setattr(hardware, "cuda_devices", lambda: [0, 1])
    monkeypatch.setattr(hardware, "gpu_memory", lambda index: (0, (10 + index) * 10**9))
    spec = session_of(blocks(meta={"workers": 64})).spec
    assert [sessions_at_once(spec, 20, Footprint(0, size * 10**9)) for size in (0, 3, 20)] == [20, 6, 2]
