"""Each script in examples/ runs as it stands, and does what it says."""

import json
import runpy
import shlex

import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
RANDOM_CARTPOLE = 22  # about the return of random play


@pytest.fixture(autouse=True)
def _in_an_empty_folder_on_one_core(tmp_path, monkeypatch, no_report):
    """One core spares a start of torch for each worker."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)


def run_example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_every_example_is_tested_and_listed_in_the_manual():
    index = (ROOT / "docs" / "index.md").read_text(encoding="utf-8")
    scripts = [path for path in EXAMPLES.iterdir() if path.is_file()]
    assert [path.name for path in scripts if f"test_{path.stem}" not in globals() or path.name not in index] == []


def test_own_environment():
    names = run_example("own_environment")
    assert names["orders"][0] > names["orders"][6] == 0
    assert names["episodes"].total_reward.mean() > 20 and names["episodes"].lost.sum() > 0


def test_own_net():
    run = run_example("own_net")["run"]
    net = json.loads((run.out / "spec.json").read_text())["ppo_cartpole-v1"]["agent"]["net"]
    assert (net["type"], net["width"]) == ("__main__:ResidualNet", 32)
    assert run.score > 3 * RANDOM_CARTPOLE


def test_own_algorithm():
    assert run_example("own_algorithm")["run"].best_score > 3 * RANDOM_CARTPOLE


def test_callback():
    names = run_example("callback")
    assert names["frames"] < 10_000
    assert slm_lab.load_run(names["run"], "train")[0, 0, 0].pole_length.max() > 0.5
    assert names["curriculum"].length == pytest.approx(0.7)


def test_search():
    trials = run_example("search")["trials"]
    assert trials.state.tolist() == ["complete"] * 3 and trials.value.is_monotonic_decreasing


def test_comparison():
    assert "Probability that this run wins" in run_example("comparison")["report"].read_text(encoding="utf-8")


def test_league():
    names = run_example("league")
    assert names["games"].total_reward.mean() > 0.5
    assert (names["taken"][2], names["taken"][3]) == (2, 3)


def test_resuming(capsys):
    names = run_example("resuming")
    assert "Interrupted" in capsys.readouterr().out
    assert names["hashes"][0] == names["hashes"][1]
    assert names["resumed"].summary["sessions"][0]["frames"] == 3000


def test_export():
    assert run_example("export")["steps"] > 2 * RANDOM_CARTPOLE


def test_dataset():
    for line in (EXAMPLES / "dataset.sh").read_text().replace("\\\n", "").splitlines():
        if line.startswith("slm-lab "):
            done = CliRunner().invoke(app, shlex.split(line)[1:])
            assert done.exit_code == 0, f"{line}\n{done.output}"
    assert slm_lab.open_run("data/clone").score > 3 * RANDOM_CARTPOLE
