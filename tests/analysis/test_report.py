import logging
from math import sqrt

import numpy as np
import pandas as pd
import pytest

from slm_lab import SpecError
from slm_lab.analysis.importance import importances, read_parameter, variance_shares
from slm_lab.analysis.report import write_report
from slm_lab.analysis.run import Run
from slm_lab.analysis.sections import learning
from tests.analysis.folders import Page, planted_trials, write_run, write_search, write_session, write_summary

LR = "agent.net.optim_spec.lr"
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture(autouse=True)
def _nothing_is_left_out(caplog):
    """The report survives its own bugs by logging them, which would hide them from these tests."""
    yield
    assert [record.exc_text for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


def report(run, *others):
    return Page(write_report(run, others))


def graphs(folder):
    return sorted(path.name for path in folder.glob("graph/*"))


def test_the_files_are_self_contained_and_repeatable(tmp_path):
    run = write_run(tmp_path / "run", [[1, n] for n in (100, 0, 10, 20, 50)], baseline=2)
    page = report(run)
    assert page.tiles["scores"] == ["26.67", "2", "5", "300"]
    assert "95% interval" in page.text["scores"]
    assert "lr = 0.001" in page.text["losses-and-schedules"]
    assert "script" not in page.tags
    assert {link.partition(";")[0] for link in page.links if link[0] != "#"} == {"data:image/png"}
    assert graphs(run) == ["learning_curve.pdf", "learning_curve.png", "training.pdf", "training.png"]
    assert (run / "graph/learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert (run / "graph/learning_curve.pdf").read_bytes().startswith(b"%PDF")
    curves = (run / "curves.csv").read_text().splitlines()
    assert curves[:2] == [
        "trial,session,seed,a,e,b,frame,episodes,total_reward,env,algorithm",
        "0,0,70,0,0,0,100,10,1.0,Pole,PPO",
    ]

    first = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    assert write_report(run, out=tmp_path / "out").read_bytes() == first
    assert not (run / "report.html").exists()


def test_metrics_of_seeds_of_unequal_length(tmp_path):
    write_report(write_run(tmp_path, [[20, 50, 40], [30, 70]], baseline=10))
    first, second = pd.read_csv(tmp_path / "metrics.csv").to_dict("records")
    expected = {"eval_return": 40, "random_return": 10, "strength": 80 / 3, "max_strength": 40, "final_strength": 30}
    expected |= {"sample_efficiency": 0.4 / 80, "training_efficiency": 4 / 80, "stability": 1 - 10 / 50}
    expected["consistency"] = 1 - 2 * (sqrt(50) + sqrt(200)) / (15 + 50)
    assert {name: first[name] for name in expected} == pytest.approx(expected)
    assert (second["session"], second["frame"], second["strength"], second["stability"]) == (1, 200, 40, 1)


def test_one_seed_without_a_baseline(tmp_path):
    page = report(write_run(tmp_path, [[30]]))
    assert "1 seed is too few for an interval" in page.text["scores"]
    assert "Random play was not measured" in page.text["metrics"]
    assert pd.read_csv(tmp_path / "metrics.csv").loc[:, "random_return":"consistency"].isna().all(axis=None)


def test_bodies_are_not_seeds(tmp_path):
    page = report(write_run(tmp_path, [{(0, 0, b): [b] for b in range(4)}], seats="wxyz"))
    assert page.tiles["scores"][:2] == ["1.5", "1"]
    assert page.rows["bodies"][-1][:3] == ["(0, 0, 3) z", "1", "3"]


@pytest.mark.parametrize("sessions", [0, 1])
def test_a_run_that_failed_at_once(tmp_path, sessions):
    entries = [write_session(tmp_path, [], status="failed")][:sessions]
    page = report(write_summary(tmp_path, entries, status="failed", error="no such game"))
    assert "This run failed. no such game" in page.text["scores"]
    assert "nothing has been evaluated" in page.text["scores"]
    assert pd.read_csv(tmp_path / "metrics.csv").empty


def test_tables_that_are_missing_empty_or_cut_short(tmp_path):
    entries = [write_session(tmp_path, {(0, 0, 0): [1, np.inf, 5], (0, 1, 0): [None]})]
    entries += [write_session(tmp_path, [], session=k, status="failed") for k in (1, 2)]
    (tmp_path / "t0/s1").mkdir()
    (tmp_path / "t0/s1/eval.csv").write_text("a,e,b,frame,episodes,total_reward\n")
    (tmp_path / "t0/s1/train.csv").write_text("")
    with (tmp_path / "t0/s0/eval.csv").open("a") as file:
        file.write("0,0,0,400,10,12")
    page = report(write_summary(tmp_path, entries, env=[{"name": "A"}, {"name": "B"}], baseline=0))
    assert [row[:3] for row in page.rows["scores"][1:]] == [
        ["(0, 0) PPO in A", "1", "5"],
        ["(0, 1) PPO in B", "0", "–"],
    ]
    assert "These sessions failed, and are left out of the scores: s1, s2" in page.text["scores"]
    assert pd.read_csv(tmp_path / "metrics.csv")["strength"].tolist() == [3]


def test_a_plot_that_fails_is_left_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(learning, "draw_curve", None)
    page = report(write_run(tmp_path, [[1, 2]]))
    assert "leaves out its plot 'learning_curve'" in caplog.text
    assert (page.tiles["scores"][0], page.tags.count("img")) == ("2", 1)
    assert graphs(tmp_path) == ["training.pdf", "training.png"]
    caplog.clear()


def test_a_folder_that_is_no_run_is_refused_before_writing(tmp_path):
    run = write_run(tmp_path / "run", [[1]])
    with pytest.raises(SpecError, match="nowhere is not a run folder"):
        write_report(run, [tmp_path / "nowhere"])
    (run / "summary.json").write_text("{")
    with pytest.raises(SpecError, match=r"summary\.json is damaged"):
        write_report(run)
    assert not (run / "curves.csv").exists()


def test_names_stay_text(tmp_path):
    name = "=<script>$\\x^$</script>{{7*7}}/../漢"
    trials = planted_trials(6).assign(**{name: [name, "NA"] * 3})
    run = write_search(tmp_path, trials, name=name, agent={"name": name}, env={"name": name}, baseline=0)
    log = run / f"t{trials['trial'][0]}/s0/train.csv"
    pd.read_csv(log).assign(**{name: [1, 2]}).to_csv(log, index=False)
    page = report(run, run)
    assert "script" not in page.tags
    assert all(name in page.text[section] for section in ("header", "scores", "comparison", "search"))
    assert "NA" in page.rows["search"][2]
    plots = ["comparison", "effects", "importance", "learning_curve", "training"]
    assert graphs(run) == [f"{plot}.{suffix}" for plot in plots for suffix in ("pdf", "png")]
    for table in ("metrics.csv", "curves.csv"):
        assert set(pd.read_csv(run / table).env) == {f"'{name}"}


def test_a_thousand_bodies_make_a_small_page(tmp_path):
    page = report(write_run(tmp_path, [{(0, 0, b): [0, b] for b in range(1000)}], baseline=0))
    returns = [row[2] for row in page.rows["bodies"][1:]]
    assert (len(returns), returns[0], returns[-1]) == (12, "999", "0")
    assert (tmp_path / "report.html").stat().st_size < 600_000
    assert len(pd.read_csv(tmp_path / "metrics.csv")) == 1000


def test_runs_are_compared_only_in_the_same_environment(tmp_path):
    run = write_run(tmp_path / "ours", [[1], [3], [5]])
    same = write_run(tmp_path / "same", [[3], [4]], env={"name": "Pole", "max_t": 5})
    unlike = [
        write_run(tmp_path / "named", [[9]], env={"name": "Pong"}),
        write_run(tmp_path / "built", [[9]], env={"name": "Pole", "kwargs": {"gravity": 1}}),
        write_run(tmp_path / "seated", [[9]], seats=["prey"]),
    ]
    page = report(run, same, *unlike)
    assert page.rows["comparison"][1:3] == [["Pole", "1. ours", "2. same", "0.42", "too few seeds"], []]
    cells = pd.read_csv(run / "comparison.csv")
    assert (cells.env.nunique(), cells.groupby("env").iqm.max().tolist().count(9)) == (4, 3)
    assert "differ in env.max_t" in page.text["comparison"]


def test_a_search_is_scored_on_fresh_seeds(tmp_path):
    trials = planted_trials(12)
    trials.loc[0, "confirmed_value"] = 20
    trials.loc[10, "state"] = "pruned"
    trials.loc[11, ["state", "value", "error"]] = ["failed", np.nan, "diverged"]
    page = report(write_search(tmp_path, trials, confirmations=[10, 20, 30], baseline=0))
    assert page.tiles["scores"][:3] == ["20", "0", "3"]
    assert page.tiles["search"] == [f"no. {trials['trial'][0]}", "20", f"{trials['value'][0]:.4g}", "12"]
    assert [row[0] for row in page.rows["search"][1:]] == list(map(str, trials["trial"]))
    assert page.rows["search"][-1][-1] == "diverged"
    assert len(pd.read_csv(tmp_path / "curves.csv").groupby(["trial", "session"])) == 11 + 3


def test_a_search_with_no_result(tmp_path):
    page = report(write_search(tmp_path, planted_trials(3).assign(state="failed", value=np.nan), status="failed"))
    assert page.tiles["search"] == ["3"]
    (tmp_path / "trials.csv").unlink()
    assert "search" not in report(tmp_path).text


def shares(path, trials, direction="maximize"):
    trials.to_csv(path / "trials.csv", index=False)
    rows = Run(write_summary(path, [])).trials
    return importances(rows, [read_parameter(rows[name], name == LR) for name in rows.columns[7:]], direction)


def test_importance_finds_the_planted_parameter(tmp_path):
    trials = planted_trials()
    found = shares(tmp_path, trials)
    assert found[LR] > 0.8
    assert shares(tmp_path, trials.assign(value=-trials["value"]), "minimize") == found
    pruned = trials.assign(state=["complete"] * 6 + ["pruned"] * 34, value=[1] * 6 + [9] * 34)
    assert shares(tmp_path, pruned)[LR] > 0.6
    assert shares(tmp_path, trials.assign(value=500)) == shares(tmp_path, trials[:3]) == {}


def test_importance_on_a_grid_is_the_share_of_variance():
    grid = pd.DataFrame({"state": "complete", "value": [0, 2, 6, 8], "y": list("abab"), "x": list("1122")})

    def of(rows):
        return variance_shares(rows, [read_parameter(rows[name], False) for name in "yx"])

    assert list(of(grid).items()) == [("x", pytest.approx(9 / 10)), ("y", pytest.approx(1 / 10))]
    assert of(grid[:3]) == of(grid.assign(state="pruned")) == of(grid.assign(value=1)) == {}
