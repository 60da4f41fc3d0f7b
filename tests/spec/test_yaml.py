"""YAML specs as people type them, and SLM Lab 5's nets."""

import numpy as np
import pytest

import slm_lab
from tests.resuming import finished, outcome, stop_at
from tests.support import blocks, play, score, session_of

SPEC = """\
_env: &env
  name: tests.envs:Counter
  max_frame: 1e5
mine:
  agent: {algorithm: {name: A2C}}
  env:
    <<: *env
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "spec.yml").write_bytes(text.encode(encoding))
    return slm_lab.load_spec(tmp_path / "spec.yml", "mine")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("no", False), ("Yes", True), ("off", False), ("'no'", "no"), ("None", None), ("~", None)],
        *[("1e5", 1e5), ("3e-4", 3e-4), ("100_000", 100_000), ("-.5", -0.5), ("010", "010"), ("12:30", "12:30")],
        *[("!!float 1e5", 1e5), ("!!float 3", 3.0), ("!!int 1e3", 1000), ("!!str no", "no")],
        *[("2020-01-01", "2020-01-01"), ("{on: 1}", {"on": 1}), ("C:\\data\\new.csv", "C:\\data\\new.csv")],
    ],
)
def test_a_plain_value_is_what_was_meant(typed, meant, tmp_path):
    value = load(tmp_path, f"{SPEC}    given: {typed}\n").env[0].kwargs["given"]
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_an_overridden_merge(encoding, tmp_path):
    assert load(tmp_path, f"{SPEC}    max_frame: 7\n".replace("\n", "\r\n"), encoding).env[0].max_frame == 7


BOMB = "_0: &a0 [1, 1]\n" + "".join(f"_{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{SPEC}\tmax_t: 1\n", "line 8.*has a tab"),
        (f"{SPEC}    max_t: 1\n    max_t: 2\n", "env.max_t: this key is given more than once"),
        (f"{SPEC}    x: !!python/object/apply:os.getcwd []\n", "a spec takes none"),
        (f"{SPEC}    x: *lost\n", "must come before its alias"),
        (f"{SPEC}    x: &x [*x]\n", "nested too deeply"),
        (BOMB, "over the limit"),
        ("", "the file is empty"),
    ],
    ids=range(7),
)
def test_a_fault_is_named(text, message, tmp_path):
    with pytest.raises(slm_lab.SpecError, match=message):
        load(tmp_path, text)


def arc(*layers, node="body"):
    graph = {"input": "x", "modules": {node: ["x"]}, "output": node}
    return {"type": "TorchArcNet", "arc": {"modules": {node: {"Sequential": list(layers)}}, "graph": graph}}


DENSE = {"LazyLinear": {"out_features": 16}}


def test_a_torcharc_net_learns_resumes_and_is_loaded(tmp_path, monkeypatch, no_report):
    layers = DENSE, {"LazyBatchRenorm1d": {"warmup_steps": 20}}, {"ReLU": None}
    net = arc(*layers, {"WeightNormLinear": {"in_features": 16, "out_features": 8}}, {"Tanh": None})
    spec = blocks("DQN", "NameTheSide", 800, agent={"net": net})
    stop_at(300, session_of(spec, tmp_path / "run").run, monkeypatch)
    assert slm_lab.Trial.resume(tmp_path / "run").run()["sessions"][0]["score"] == 1
    assert outcome(tmp_path / "run") == finished(spec, tmp_path / "whole")
    assert slm_lab.open_run(tmp_path / "run").evaluate(episodes=20).total_reward.min() == 1


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (arc(DENSE, node="x=print()"), "cannot name a node"),
        (arc({"TorchFn": {"name": "save", "f": "stolen"}}), "no operation on tensors"),
        (arc({"Linear": {"in_features": 99, "out_features": 2}}), "torcharc cannot build this"),
        (arc({"LazyConv2d": {"out_channels": 2, "kernel_size": 2}}), "no single image"),
    ],
)
def test_an_arc_that_cannot_work_or_would_run_code_is_refused(net, message):
    with pytest.raises(slm_lab.SpecError, match=message):
        session_of(blocks("PPO", "CartPole-v1", agent={"net": net}))


def test_what_slm_lab_ignores_is_listed_and_what_it_runs_is_run(caplog):
    agent = {
        "algorithm": {"action_pdtype": "default", "sil_policy_loss_coef": 0.5, "lam": 0.9, "training_frequency": 32},
        "memory": {"name": "OnPolicyBatchReplay"},
    }
    session = play(blocks("Reinforce", "NameTheSide", 1500, agent=agent) | {"search": {"agent": [{}]}})
    assert score(session) == 1
    assert "no effect here: agent.algorithm.action_pdtype, agent.algorithm.lam, agent.algorithm.sil_p" in caplog.text
    recurrent = slm_lab.make_spec(blocks("PPO"), overrides={"agent.net": {"type": "RecurrentNet", "hid_layers": [8]}})
    assert recurrent.idle_keys == [("agent", 0, "net", "hid_layers")]


def test_linear_to_min():
    spec = slm_lab.make_spec(blocks("PPO", agent={"net": {"lr_scheduler_spec": {"name": "LinearToMin"}}}))
    rate = spec.agent[0].timed(100).net.lr_scheduler_spec.rate(2.0)
    np.testing.assert_allclose([rate(frame) for frame in (0, 50, 100, 200)], [2, 1.1, 0.2, 0.2])
