"""Searches and reports that span environments."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import trim_mean

import slm_lab
from slm_lab.analysis.metrics import interquartile_mean, performance_profile, stratified_interval
from slm_lab.analysis.paper import _latex_text
from tests.api.test_train import cli
from tests.envs import Counter
from tests.support import blocks


class Task(Counter):
    """One step, which pays what the table has for this task and this knob. Knob 0 is best on average, and 1 on all."""

    def __init__(self, task="small", knob=0):
        super().__init__(length=1)
        self.pay = {"small": [0, 0.9, 1, 0.5], "large": [1000, 900, 0, None]}[task][knob] + 0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


def spanning(search, **meta):
    spec = blocks(env=f"{__name__}:Task", frames=4, task="${task}", meta={"max_session": 2, "workers": 2, **meta})
    return slm_lab.make_spec(spec | {"spec_params": {"task": ["small", "large"]}, "search": search}, "span")


def test_a_grid_gives_a_table_and_the_setting_that_is_best_on_all(tmp_path):
    summary = slm_lab.Experiment(spanning({"env.knob__grid_search": [0, 1, 2, 3]}), tmp_path).run()
    search = summary["search"]
    assert (search["best_parameters"], search["best_value"]) == ({"env.knob": 1}, pytest.approx(0.9))
    assert not any(entry["confirmation"] for entry in summary["sessions"])

    cells = pd.read_csv(tmp_path / "comparison.csv").set_index(["env.knob", "env"])
    assert (cells.iqm[0, "large"], cells.iqm[2, "small"], cells.iqm[3, "small"], len(cells)) == (1000, 1, 0.5, 7)
    aggregate = pd.read_csv(tmp_path / "aggregate.csv").set_index("env.knob").normalized_iqm
    np.testing.assert_allclose(aggregate[[1, 0, 2, 3]], [0.9, 0.5, 0.5, np.nan])
    trials = pd.read_csv(tmp_path / "trials.csv").set_index("trial")
    assert (list(trials.index[:2]), list(trials.state[[6, 7]])) == ([2, 3], ["complete", "failed"])
    curves = pd.read_csv(tmp_path / "curves.csv")
    assert {"env", "algorithm", "task", "env.knob"} <= {*curves} & {*pd.read_csv(tmp_path / "metrics.csv")}
    assert set(curves.query("task == 'large' and `env.knob` == 1").total_reward) == {900}
    assert "knob=1 & $0.9$ & $900$ & $0.9$" in (tmp_path / "comparison.tex").read_text()
    assert all((tmp_path / "graph" / f"{name}.pdf").exists() for name in ("environments", "aggregate", "effects"))

    assert all(text in cli(f"eval@{tmp_path}") for text in ("Trial 2, session 1", "Return 0.9 ", "Return 900.0 "))
    with pytest.raises(slm_lab.SpecError, match="2 for small, 3 for large"):
        slm_lab.load_policy(tmp_path)
    best = slm_lab.load_spec(tmp_path / "best_spec.json", "span", variables={"task": "large"})
    assert best.env[0].kwargs == {"task": "large", "knob": 1}


def test_each_sample_runs_in_every_environment_and_the_search_resumes(tmp_path, no_report):
    spec = spanning({"env.knob__choice": [0, 1, 2]}, max_trial=3, max_session=1, leaders=1, leader_sessions=1)
    slm_lab.Experiment(spec, tmp_path).run()
    search = slm_lab.Experiment.resume(tmp_path, {"meta.max_trial": 12}).run()["search"]
    assert (search["best_parameters"], search["best_confirmed"]) == ({"env.knob": 1}, True)
    trials = pd.read_csv(tmp_path / "trials.csv").sort_values("trial")
    assert trials.task.tolist() == ["small", "large"] * 12
    assert trials["env.knob"].tolist()[::2] == trials["env.knob"].tolist()[1::2]


def test_separate_runs_give_the_same_table(tmp_path, no_report):
    runs = []
    for name, task, knob in [("=A&B", "small", 1), ("=A&B", "large", 1), ("other", "small", 2), ("other", "large", 2)]:
        spec = blocks(env=f"{__name__}:Task", frames=4, task=task, agent={"name": name})
        runs.append(tmp_path / f"{knob}{task}")
        slm_lab.Session(slm_lab.make_spec(spec), runs[-1]).run()
        summary = json.loads((runs[-1] / "summary.json").read_text())
        summary["sessions"][0]["bodies"][0]["eval_return"] = Task(task, knob).pay
        (runs[-1] / "summary.json").write_text(json.dumps(summary))
    page = slm_lab.write_report(runs[0], runs[1:], tmp_path / "out").read_text()
    assert "Across environments" in page and "is not compared" not in page
    aggregate = pd.read_csv(tmp_path / "out/aggregate.csv")
    assert (aggregate.setting.tolist(), aggregate.normalized_iqm.tolist()) == (["'=A&B", "other"], [0.9, 0.5])
    assert "=A\\&B &" in (tmp_path / "out/comparison.tex").read_text()


def test_text_stays_text_in_latex():
    assert _latex_text("[a_b] \\input{x} 5%") == r"{[a\_b] \textbackslash{}input\{x\} 5\%}"


@pytest.mark.parametrize("count", range(1, 14))
def test_the_interquartile_mean_is_rliables(count):
    scores = np.random.default_rng(count).normal(size=count)
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25))


def test_a_stratified_interval_sees_no_noise_in_the_gaps_between_environments():
    assert stratified_interval([np.zeros(5), np.ones(5)]) == (0.5, 0.5)
    low, high = stratified_interval(list(np.random.default_rng(0).normal(size=(4, 100))))
    assert high - low == pytest.approx(2 * 1.96 * 1.093 / 20, rel=0.2)  # a normal IQM's error is 1.093 times a mean's
    profile = performance_profile([np.array([0.0, 1.0]), np.array([1.0] * 6)], np.array([-1, 0, 1]))
    assert profile.tolist() == [1, 0.75, 0]
