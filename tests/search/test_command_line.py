"""Searches as a user runs them: with real workers, that fail, and that are stopped."""

import os
import shutil
import signal

import psutil
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from tests.search.support import (
    by_trial,
    hashes,
    quickly,
    read_json,
    rows,
    search,
    started,
    table,
    wait_for,
    without_report,
)
from tests.support import blocks, run_cli, write_spec


def test_failed_trials_are_recorded_and_the_search_goes_on(tmp_path):
    cells = [{"pay": 1}, {"fault": "nan"}, {"fault": "exit"}, {"fault": "raise"}, "invalid", {"pay": 2, "tag": "<b>"}]
    meta = {"leaders": 1, "leader_sessions": 2, "eval_episodes": 2}
    spec = blocks("PPO", "tests.search.envs:Paying", 64, meta=meta) | {"search": {"env.kwargs__grid_search": cells}}
    run = tmp_path / "run"
    done = run_cli(write_spec(tmp_path, spec), "mine", "search", "--out", run)
    assert done.returncode == 0 and "Traceback" not in done.stderr and "The report" not in done.stderr, done.stderr
    assert "Best: trial 5, with total_reward 2 (on 2 fresh seeds)" in done.stdout
    assert [row["state"] for row in table(run)] == ["complete"] * 2 + ["failed"] * 4
    causes = ["nan", "exit status 3", "ZeroDivisionError: the physics broke", "env.kwargs"]
    for row, cause in zip(by_trial(run)[1:5], causes, strict=True):
        assert cause.lower() in row["error"].lower() and row["value"] == ""
    assert "Traceback" in (run / "t3" / "s0" / "error.txt").read_text()

    with without_report():
        again = slm_lab.Trial(slm_lab.load_spec(run / "best_spec.json", "mine"), tmp_path / "best").run()
    assert hashes(again) == hashes(read_json(run / "summary.json"))[-3:-2]

    scored = CliRunner().invoke(app, [f"eval@{run}", "--episodes", "3"])
    assert scored.exit_code == 0 and scored.stdout.count("Return 2.0 over 3 evaluation episodes") == 3
    assert CliRunner().invoke(app, [f"report@{run}", "--with", str(tmp_path / "best")]).exit_code == 0
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Comparison", "On fresh seeds", "the physics broke", "&lt;b&gt;"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_stopped_search_goes_on_to_the_same_results(stop, tmp_path):
    gate, run = tmp_path / "gate", tmp_path / "run"
    meta = {"checkpoint_frequency": 50, "leaders": 1, "leader_sessions": 1, "eval_episodes": 2}
    spec = blocks("PPO", "tests.search.envs:Gated", 400, meta=meta, num_envs=1, gate=str(gate), after=160, stall=2)
    spec["search"] = {"env.pay__grid_search": [1, 2, 3]}
    gate.mkdir()
    with started(write_spec(tmp_path, spec), "mine", "search", "--out", run) as process:
        worker = psutil.Process(int(wait_for(lambda: list(gate.iterdir()))[0].name))
        os.killpg(process.pid, stop)
        assert process.wait(60) == (130 if stop == signal.SIGINT else -stop)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    shutil.rmtree(gate)
    assert read_json(run / "summary.json")["status"] == ("interrupted" if stop == signal.SIGINT else "running")
    first, frames = (run / "t0" / "s0" / "train.csv").stat().st_mtime_ns, []
    with quickly():
        resumed = slm_lab.Experiment.resume(run).run(lambda job, update: frames.append(update.progress.envs[0][1]))
    whole = search(spec, tmp_path / "whole")
    assert frames[0] >= 100 and (run / "t0" / "s0" / "train.csv").stat().st_mtime_ns == first
    assert hashes(resumed) == hashes(whole) and table(run) == table(tmp_path / "whole")
    assert rows(run, trial=1) == rows(tmp_path / "whole", trial=1)
