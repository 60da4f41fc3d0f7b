"""Callbacks, and the trackers that are built on them."""

import json
import shutil

import pytest

import slm_lab
from tests.api.tasks import InTheManner, Noting, Raise, Wage, wages
from tests.api.test_train import BRIEF, UNTRIED
from tests.resuming import finished, outcome, stop_at
from tests.support import blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")
TASKS = "tests.api.tasks"


def calling(env, frames=1500, algorithm="Random", arguments=None, **keys):
    meta = {"callbacks": [{"name": f"{TASKS}:Raise", **(arguments or {})}], "log_frequency": 100, "eval_episodes": 1}
    return blocks(algorithm, env, frames, meta=meta | keys.pop("meta", {}), **keys)


def test_each_method_is_called_in_its_turn_and_a_stop_finishes_the_run(tmp_path):
    callback = Raise(stop_at=10)
    keys = UNTRIED | {"meta.log_frequency": 16, "meta.eval_frequency": 32}
    run = slm_lab.train(Wage, "Random", frames=1000, callbacks=[callback], out=tmp_path, overrides=keys)
    assert callback.calls == ["start", ("log", 16), ("log", 32), ("eval", 32), ("log", 40), ("eval", 40), "end"]
    assert (run.summary["status"], run.summary["sessions"][0]["frames"], run.score) == ("finished", 40, 4)
    assert slm_lab.load_run(tmp_path, "train")[0, 0, 0].heard.tolist() == [4, 8, 10]
    assert slm_lab.load_run(tmp_path, "episodes")[0, 0, 0].total_reward[:3].tolist() == [8, 8, 8]
    run.resume(overrides={"meta.checkpoint_frequency": 7})
    assert run.summary["sessions"][0]["frames"] == 40
    assert slm_lab.open_run(tmp_path, callbacks=[again := Raise()]).resume(60).summary["status"] == "finished"
    assert (len(again.lengths), again.calls.count("start")) == (15, 1)


CASES = {
    "copies": calling(f"{TASKS}:Wage", 3000, num_envs=3, length=7),
    "workers": calling("CartPole-v1", 3000, arguments={"attribute": "force_mag"}, num_envs=3, stepping="workers"),
    "cartpole_vector": calling("CartPole-v1", 8000, "PPO", {"attribute": "force_mag"}, num_envs=8),
    "vector": calling(f"{TASKS}:wages", 2000, num_envs=2),
    "game": calling(f"{TASKS}:Wages", 2000, kind="pettingzoo", num_envs=2),
    "only_copy": calling(f"{TASKS}:Wage", 1000, isolation="machine", length=7, meta={"eval_frequency": 300}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_curriculum_resumes_exactly(name, tmp_path, monkeypatch):
    spec = CASES[name]
    stop_at(33, session_of(spec, tmp_path / "run").run, monkeypatch)
    stop_at(733, slm_lab.Trial.resume(tmp_path / "run").run, monkeypatch)
    [entry] = slm_lab.Trial.resume(tmp_path / "run").run()["sessions"]
    assert "inexact_resume" not in entry["caveats"]
    assert outcome(tmp_path / "run") == finished(spec, tmp_path / "whole")
    table = slm_lab.load_run(tmp_path / "run", "train")[0, 0, 0]
    assert table.level.max() > 10 and table.heard.max() >= table.epi.iloc[-1]


def test_a_curriculum_reaches_each_generation(tmp_path, monkeypatch):
    agent = {"algorithm": {"population": 6}}
    spec = calling(f"{TASKS}:Wage", None, "NES", agent=agent, max_generation=4, meta={"log_frequency": 1})
    stop_at(2, session_of(spec, tmp_path / "run").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == finished(spec, tmp_path / "whole")
    table = slm_lab.load_run(tmp_path / "run", "train")[0, 0, 0]
    assert table.total_reward.tolist() == pytest.approx([8, *(4 * table.level[:-1])])


def test_each_seed_has_its_own_copy_of_a_callback_in_any_worker(tmp_path):
    for workers in (1, 2):
        keys = UNTRIED | {"meta.workers": workers}
        out = tmp_path / str(workers)
        slm_lab.train(Wage, "Random", frames=80, seed=0, seeds=2, callbacks=Raise(), out=out, overrides=keys)
    assert outcome(tmp_path / "1") == outcome(tmp_path / "2")
    assert slm_lab.load_run(tmp_path / "1", "train", session=1)[0, 0, 0].heard.max() == 20


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (InTheManner, "_on_step would never be called"),
        ("wanb", 'Did you mean "wandb"'),
        (Wage, "not a subclass of slm_lab.Callback"),
        ({"name": Raise, "stop": 1}, 'Did you mean "stop_at"'),
        (Raise("pai"), 'no attribute "pai" to set. Did you mean "pay"'),
        (Raise(start=object()), "which a checkpoint cannot"),
    ],
)
def test_a_mistake_is_named(callback, message, tmp_path):
    with pytest.raises((slm_lab.SpecError, slm_lab.RunError), match=message):
        slm_lab.train(Wage, "Random", frames=8, callbacks=[callback], out=tmp_path, overrides=UNTRIED)


def test_what_a_callback_cannot_save_is_named_on_resuming(tmp_path):
    run = slm_lab.train(Wage, "Random", frames=8, callbacks=[Noting], out=tmp_path, overrides=UNTRIED).resume(16)
    assert "Noting resumes without its file" in run.summary["sessions"][0]["caveats"]["inexact_resume"]


@pytest.fixture
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (settings | {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}).items():
        monkeypatch.setenv(name, value)


def test_mlflow_has_one_run_through_a_resume(tmp_path, offline):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    keys = UNTRIED | {"meta.log_frequency": 8, "env.info_keys": ["costs.rent"]}
    tracker = {"name": "mlflow", "tracking_uri": uri}
    run = slm_lab.train(Wage, "Random", frames=16, callbacks=[tracker], out=tmp_path / "run", overrides=keys).resume(32)
    client = MlflowClient(uri)
    [tracked] = client.search_runs([client.get_experiment_by_name("random_wage").experiment_id])
    assert (tracked.info.status, tracked.data.params["agent.algorithm.name"]) == ("FINISHED", "Random")
    assert (tracked.data.metrics["eval/total_reward"], tracked.data.metrics["train/costs.rent"]) == (4, 4)
    assert {point.step for point in client.get_metric_history(tracked.info.run_id, "train/epi")} == {8, 16, 24, 32}

    elsewhere = shutil.copytree(run.out, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("*.signature"))
    assert slm_lab.open_run(elsewhere).evaluate(episodes=1).total_reward[0] == 4
    with pytest.raises(slm_lab.SpecError, match="would send results to mlflow"):
        slm_lab.open_run(elsewhere).resume(64)


def test_wandb_has_one_run_through_a_resume(tmp_path, offline):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    keys = UNTRIED | {"meta.log_frequency": 8}
    try:
        slm_lab.train(Wage, "Random", frames=16, callbacks="wandb", out=tmp_path / "run", overrides=keys).resume(32)
    finally:
        wandb.teardown()
    files = list((tmp_path / "run").glob("t0/s0/wandb/offline-run-*/*.wandb*"))
    assert len({file.name.partition(".")[0] for file in files}) == 1
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for file in files
        for record in map(Record.FromString, _records(file.read_bytes()))
    ]
    assert {row["frame"]: row["train/epi"] for row in rows if "train/epi" in row} == {8: 2, 16: 4, 24: 6, 32: 8}


def _records(data):
    """After a header of 7 bytes, each has a checksum of 4, a length of 2 and a type. All fit the first block."""
    place = 7
    while place + 7 <= len(data):
        length = int.from_bytes(data[place + 4 : place + 6], "little")
        yield data[place + 7 : place + 7 + length]
        place += 7 + length


def test_a_curriculum_on_the_only_copy_leaves_evaluation_as_it_was(tmp_path):
    keys = BRIEF | {"meta.eval_frequency": 8}
    run = slm_lab.train(Wage(), "Random", frames=32, callbacks=Raise(start=50), out=tmp_path, overrides=keys)
    assert set(run.curves.total_reward) == {4} and slm_lab.load_run(run, "episodes")[0, 0, 0].total_reward.min() == 200


def test_a_vector_environment_refuses_a_misspelt_attribute(tmp_path):
    with pytest.raises(slm_lab.RunError, match='no attribute "pai"'):
        slm_lab.train(wages, "Random", frames=8, callbacks=Raise("pai"), out=tmp_path, overrides=UNTRIED)
