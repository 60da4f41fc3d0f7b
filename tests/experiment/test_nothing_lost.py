"""Faults of the machine, and commands with nothing to do, lose nothing that was finished."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from slm_lab.experiment.runs import record as records
from slm_lab.spec.errors import MachineError
from slm_lab.storage.saved_run import SavedRun
from tests.envs import Counter
from tests.resuming import finished, outcome, stop_at
from tests.search.support import by_trial, paying, quickly, search, started, wait_for, without_report
from tests.support import algorithm_of, blocks, record, run_cli, session_of, write_spec


def cli(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


def dataset_in(out):
    return minari.MinariDataset(next(Path(out).glob("*/data")))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("writes", range(6, 10))
def test_a_full_disk_at_any_write_leaves_the_episodes_before_it(writes, tmp_path, monkeypatch):
    write, left = Path.write_bytes, iter(range(writes))

    def filling(path, data):
        if next(left, None) is None:
            write(path, bytes(data)[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(MachineError, match="No space left"):
        record(tmp_path, "Counter", episodes=10**7)
    dataset = dataset_in(tmp_path)
    assert [episode.rewards.sum() for episode in dataset.iterate_episodes()] == [3] * dataset.total_episodes != []


def test_a_killed_extraction_opens_in_minari(tmp_path):
    spec, out = write_spec(tmp_path, blocks(env="CartPole-v1")), tmp_path / "out"
    with started(spec, "mine", "extract", "--episodes", 10**7, "--out", out) as process:
        counted = wait_for(
            lambda: (out / "episodes.csv").exists() and (out / "episodes.csv").read_text().count("\n") - 1
        )
        process.kill()
    assert len(list(dataset_in(out).iterate_episodes())) >= counted


@pytest.mark.parametrize("damaged", ["metadata.json", "main_data.hdf5", "parts/00000000.hdf5"])
def test_check_names_a_damaged_dataset(damaged, tmp_path):
    dataset = record(tmp_path / "out", "Counter")
    (next(Path(dataset).glob("*/data")) / damaged).write_bytes(b"")
    spec = blocks("BehaviorCloning", agent={"memory": {"dataset": dataset}})
    done = cli(write_spec(tmp_path, spec), "mine", "check")
    assert done.exit_code == 2 and "spec-v0 is damaged" in done.stderr


def test_an_environment_that_is_registered_with_a_class_is_extracted(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "ByClass-v0", gymnasium.envs.registration.EnvSpec("ByClass-v0", Counter))
    dataset = dataset_in(record(tmp_path, "ByClass-v0", episodes=2))
    assert dataset.total_steps == 6 and type(dataset.recover_environment().unwrapped) is Counter


@pytest.mark.parametrize("kind", ["disk", "memory", "worker"])
def test_a_fault_of_the_machine_stops_a_search_and_is_no_result(kind, tmp_path):
    (sign := tmp_path / "sign").touch()
    spec = paying({"env.pay__grid_search": [1, 2, 0]}, "Starved", sign=str(sign), kwargs={"kind": kind})
    run = tmp_path / "run"
    if kind == "worker":
        done = run_cli(write_spec(tmp_path, spec), "mine", "search", "--out", run)
        assert done.returncode == 1 and "no result of trial 1" in done.stderr
    else:
        with pytest.raises(MachineError, match="no result of trial 1"):
            search(spec, run)
    assert not (run / "best_spec.json").exists()
    sign.unlink()
    with quickly():
        assert slm_lab.Experiment.resume(run).run()["search"]["best_trial"] == 1
    assert [float(row["value"]) for row in by_trial(run)] == [1, 2, 0]


def test_a_report_never_takes_the_place_of_the_users_files(tmp_path, no_report):
    session_of(blocks(frames=9), tmp_path / "run").run()
    (out := tmp_path / "out").mkdir()
    (out / "metrics.csv").write_text("mine")
    refused = cli(f"report@{tmp_path / 'run'}", "--out", out)
    assert refused.exit_code == 2 and contents(out) == {out / "metrics.csv": b"mine"}
    (out / "metrics.csv").unlink()
    assert [cli(f"report@{tmp_path / 'run'}", "--out", out).exit_code for _ in range(2)] == [0, 0]


def test_a_run_keeps_the_commit_that_it_began_with(tmp_path, monkeypatch):
    began = session_of(blocks(frames=9), tmp_path).run()["git_commit"]
    before = contents(tmp_path)
    monkeypatch.setattr(records, "_git_commit", lambda: "later")
    assert cli(f"train@{tmp_path}").exit_code == 0
    assert contents(tmp_path) == before
    with without_report():
        summary = slm_lab.Trial.resume(tmp_path, {"env.max_frame": 12}).run()
    assert (summary["git_commit"], summary["resumed_with"][0]["git_commit"]) == (began, "later")


def test_latest_is_the_run_that_trained_last(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    for out in ("data/old", "data/project/new"):
        session_of(blocks(frames=9), out).run()
    shutil.copytree("data/old", "data/copy", copy_function=shutil.copyfile)
    shutil.copytree("data/project/new", "data/zcopy", copy_function=shutil.copyfile)
    assert SavedRun("latest").path == Path("data/project/new")


def test_weights_that_are_not_finite_fail_the_run_and_are_not_saved(tmp_path, no_report):
    session = session_of(blocks("PPO", frames=16, num_envs=1), tmp_path)
    learner, learn = algorithm_of(session), algorithm_of(session).learn

    def spoiling():
        learn()
        next(learner.parameters()).data.fill_(np.nan)

    learner.learn = spoiling
    with pytest.raises(slm_lab.RunError, match="not finite"):
        session.run()
    assert SavedRun(tmp_path).summary["status"] == "failed"
    weights = slm_lab.load_policy(tmp_path).learner.weights()
    assert all(np.isfinite(array).all() for array in weights.values())


class Reporting(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"a\r\nb\x00\x1b": 1.0}


def test_control_characters_in_an_info_key_harm_neither_resuming_nor_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.envs.Reporting", Reporting, raising=False)
    spec = blocks(env="Reporting", frames=30, info_keys=["a\r\nb\x00\x1b"], meta={"log_frequency": 6})
    with without_report():
        expected = finished(spec, tmp_path / "whole")
        stop_at(20, session_of(spec, tmp_path / "run").run, monkeypatch)
        slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == expected
    assert "\x00" not in slm_lab.write_report(tmp_path / "run").read_text()


def test_workers_leave_nothing_in_the_temporary_folder(tmp_path):
    with tempfile.TemporaryDirectory() as scratch:
        spec = blocks("PPO", frames=1, meta={"compile": True, "max_session": 2, "workers": 2}, num_envs=4)
        arguments = write_spec(tmp_path, spec), "mine", "train", "--json", "--out", tmp_path / "run"
        done = run_cli(*arguments, env=os.environ | {"TMPDIR": scratch})
        assert all(entry["compiled"] for entry in json.loads(done.stdout)["sessions"])
        assert not [path for path in Path(scratch).rglob("*") if path.is_file() or "aotinductor" in path.name]


def test_what_is_written_of_the_summary_grows_in_step_with_the_sessions(tmp_path, monkeypatch, no_report):
    written, write = [], records.write_atomically
    monkeypatch.setattr(records, "_MOST_INDENTED", 2)
    monkeypatch.setattr(records, "write_atomically", lambda path, data: (written.append(len(data)), write(path, data)))

    def watch(job, update):
        if update.status == "finished":  # and so it would be found after a kill
            assert SavedRun(tmp_path).summary["sessions"][job.index]["status"] == "finished"

    slm_lab.Trial(slm_lab.Spec.parse(blocks(frames=3, meta={"max_session": 40, "eval_episodes": 1})), tmp_path).run(
        watch
    )
    assert sum(written) < 12 * (tmp_path / "summary.json").stat().st_size
