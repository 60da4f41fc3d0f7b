"""What a search draws, finds and records."""

import json

import numpy as np
import pytest
from optuna.trial import TrialState

import slm_lab
from tests.search.support import (
    by_trial,
    hashes,
    paying,
    quickly,
    read_json,
    search,
    stored_trials,
    table,
    trial_spec,
    without_report,
)
from tests.support import blocks, session_of


def test_every_sampler_draws_what_the_trial_then_trains_with(tmp_path):
    space = {
        "env.kwargs.pay__uniform": [2, 3],
        "env": {
            "kwargs": {"rate__loguniform": [1e-6, 1], "count__randint": [1, 3], "size__qrandint": [5, 33, 8]},
            "kwargs.shift__normal": [100, 0.5],
            "kwargs.layers__choice": [[8, 8], None, True, "wide"],
        },
    }
    search(paying(space, meta={"max_trial": 14}), tmp_path)
    drawn = [trial_spec(tmp_path, number)["env"]["kwargs"] for number in range(14)]
    for row, stored, own in zip(by_trial(tmp_path), stored_trials(tmp_path), drawn, strict=True):
        assert float(row["value"]) == stored.value == pytest.approx(own["pay"])
        for key, value in own.items():
            text = value if isinstance(value, str) else json.dumps(value)
            assert row[f"env.kwargs.{key}"] == str(stored.params[f"env.kwargs.{key}"]) == text
    seen = {key: [own[key] for own in drawn] for key in drawn[0]}
    assert len(set(seen["pay"])) == 14 and all(2 <= pay <= 3 for pay in seen["pay"])
    assert 1e-6 <= min(seen["rate"]) < 1e-2
    assert set(seen["count"]) == {1, 2} and {8, 16, 24, 32} >= set(seen["size"])
    assert 0.1 < np.std(seen["shift"][:10]) < 0.9 and all(98 <= shift <= 102 for shift in seen["shift"])
    assert all(layers in ([8, 8], None, True, "wide") for layers in seen["layers"])


def test_a_planted_optimum_is_found(tmp_path):
    space = {"env.x__uniform": [-2, 2], "env.shape__choice": ["flat", "peak", "dip"]}
    summary = search(paying(space, "hill", frames=1, meta={"max_trial": 40, "eval_episodes": 1}), tmp_path)
    best = summary["search"]["best_parameters"]
    assert best["env.shape"] == "peak" and best["env.x"] == pytest.approx(0.3, abs=0.25)
    assert summary["search"]["best_value"] == pytest.approx(1 - (best["env.x"] - 0.3) ** 2)
    values = [float(row["value"]) for row in by_trial(tmp_path)]
    assert np.median(values[20:]) > 0  # as only a sixth of even draws are


def test_the_sampler_learns_to_avoid_what_fails(tmp_path):
    space = {"env.pay__uniform": [0, 1], "env.num_envs__choice": [1, 2, 0]}
    search(paying(space, frames=2, meta={"max_trial": 40}), tmp_path)
    assert [row["state"] for row in by_trial(tmp_path)[20:]].count("failed") < 20 / 3


def test_a_pure_grid_runs_each_cell_once_on_the_same_seeds(tmp_path):
    spec = paying({"env.noise__grid_search": [0, 1]}, meta={"max_session": 2, "max_trial": 7}, pay="${value}")
    path = tmp_path / "grid.json"
    path.write_text(json.dumps({"grid": spec | {"spec_params": {"value": [1, 2, 3]}}}))
    with quickly():
        summary = slm_lab.Experiment(slm_lab.load_spec(path, "grid"), tmp_path / "run").run()
    cells = {(int(row["${value}"]), int(row["env.noise"])): float(row["value"]) for row in table(tmp_path / "run")}
    assert len(table(tmp_path / "run")) == 6 and summary["search"]["parameters"] == ["${value}", "env.noise"]
    luck = cells[1, 1] - 1
    assert luck and cells == pytest.approx({(pay, noise): pay + noise * luck for pay in (1, 2, 3) for noise in (0, 1)})
    seeds = [entry["seed"] for entry in summary["sessions"]]
    assert seeds == seeds[:2] * 6 and seeds[0] != seeds[1]


@pytest.mark.parametrize(
    ("pruner", "pruned"),
    [
        (None, []),
        ({"name": "median", "startup_trials": 2}, [2, 4]),
        ({"name": "asha", "reduction_factor": 2}, [1, 2, 4]),
    ],
)
def test_pruning_stops_poor_trials_after_their_grace(pruner, pruned, tmp_path):
    meta = {"pruner": pruner, "eval_frequency": 10, "max_session": 2}
    summary = search(paying({"env.pay__grid_search": [5, 4, 1, 6, 2]}, frames=100, meta=meta), tmp_path)
    for number, (row, stored) in enumerate(zip(by_trial(tmp_path), stored_trials(tmp_path), strict=True)):
        if number in pruned:
            assert (row["state"], stored.state, row["sessions"]) == ("pruned", TrialState.PRUNED, "1")
            assert 20 <= int(row["frames"]) < 30
        else:
            assert (row["state"], row["frames"]) == ("complete", "200")
    assert summary["search"]["best_trial"] == 3


def test_an_objective_is_named_and_directed(tmp_path):
    meta = {"objective": {"key": "cost", "direction": "minimize"}}
    search(paying({"env.pay__grid_search": [2, 1, 3]}, meta=meta, info_keys=["cost"]), tmp_path)
    assert [(row["trial"], float(row["value"])) for row in table(tmp_path)] == [("1", 10), ("0", 20), ("2", 30)]


def test_an_objective_that_no_trial_gives_fails_the_search(tmp_path):
    with pytest.raises(slm_lab.RunError, match="no value for the objective, happiness"):
        search(paying({"env.pay__grid_search": [1]}, meta={"objective": "happiness"}), tmp_path)
    assert read_json(tmp_path / "summary.json")["status"] == "failed"


def test_with_several_agents_the_objective_says_whose_result_counts(tmp_path):
    spec = paying({"env.0.pay__grid_search": [1, 2], "env.1.pay__grid_search": [30]})
    spec |= {"agent": [spec["agent"]] * 2, "env": [spec["env"], dict(spec["env"])], "body": {"product": "inner"}}
    with pytest.raises(slm_lab.SpecError, match="whose result counts"):
        search(spec, tmp_path)
    spec["meta"]["objective"] = {"agent": 0}
    assert search(spec, tmp_path)["search"]["best_value"] == 2


def test_the_winner_is_the_leader_that_does_best_on_fresh_seeds(tmp_path):
    """Noise of either sign: on one seed, one of the two noisy trials is lucky, and leads."""
    meta = {"leaders": 2, "leader_sessions": 6, "eval_episodes": 1}
    summary = search(paying({"env.noise__grid_search": [100, -100, 0]}, meta=meta), tmp_path)
    lucky, steady, unlucky = sorted(table(tmp_path), key=lambda row: -float(row["value"]))
    assert (steady["confirmed_value"], unlucky["confirmed_value"]) == ("0.0", "")
    own = [entry for entry in summary["sessions"] if entry["trial"] == int(lucky["trial"])]
    assert [entry["confirmation"] for entry in own] == [False] + [True] * 6
    assert len({entry["seed"] for entry in own}) == 7
    fresh = np.mean([entry["bodies"][0]["eval_return"] for entry in own[1:]])
    assert float(lucky["confirmed_value"]) == pytest.approx(fresh)
    winner = lucky if fresh > 0 else steady
    assert table(tmp_path)[0] == winner and summary["search"]["best_trial"] == int(winner["trial"])
    assert summary["search"]["best_value"] == pytest.approx(max(fresh, 0))


def test_a_leader_that_was_only_lucky_loses(tmp_path):
    """The first trial is worth -1 and the second 0, but the search's own seed flatters the first."""
    spec = paying({"env.pay__grid_search": [0]}, meta={"eval_episodes": 1}, noise=1)
    search(spec | {"meta": spec["meta"] | {"leaders": 1, "leader_sessions": 3}}, tmp_path / "probe")
    luck, later = (float(table(tmp_path / "probe")[0][key]) for key in ("value", "confirmed_value"))
    noise = 2 / (luck - later)
    cells = [{"pay": -1 - noise * later, "noise": noise}, {"pay": 0}]
    meta = {"eval_episodes": 1, "leaders": 2, "leader_sessions": 3}
    summary = search(paying({"env.kwargs__grid_search": cells}, meta=meta), tmp_path / "run")
    assert [float(row["value"]) for row in by_trial(tmp_path / "run")] == pytest.approx([1, 0], abs=1e-4)
    assert (summary["search"]["best_trial"], summary["search"]["best_value"]) == (1, 0)
    assert summary["search"]["best_confirmed"]


def test_names_stay_text_in_the_table(tmp_path):
    names = ["=1+1", "@home", "-x", 'a,"b"\nc', "NA", -1]
    search(paying({"env.kwargs.tag__grid_search": names}, frames=1), tmp_path)
    assert [row["env.kwargs.tag"] for row in by_trial(tmp_path)] == ["'=1+1", "'@home", "'-x", 'a,"b"\nc', "NA", "-1"]


def test_a_larger_max_trial_adds_trials_and_nothing_else_may_change(tmp_path):
    spec = paying({"env.pay__uniform": [0, 1]}, meta={"max_trial": 2, "leaders": 1, "leader_sessions": 1})
    search(spec, tmp_path / "run")
    search(spec | {"meta": spec["meta"] | {"max_trial": 5}}, tmp_path / "whole")
    with quickly():
        slm_lab.Experiment.resume(tmp_path / "run", {"meta.max_trial": 5}).run()
    drawn = [[(row["value"], row["env.pay"]) for row in table(tmp_path / name)] for name in ("run", "whole")]
    assert drawn[0] == drawn[1] and len(set(drawn[0])) == 5
    with pytest.raises(slm_lab.SpecError, match="max_frame: cannot change"):
        slm_lab.Experiment.resume(tmp_path / "run", {"env.max_frame": 40})
    with pytest.raises(slm_lab.SpecError, match="is a search"):
        slm_lab.Trial.resume(tmp_path / "run")


def test_latest_means_one_run_for_the_whole_search(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with without_report():
        source = session_of(blocks("PPO", frames=64)).run()
    spec = blocks("PPO", frames=8, agent={"init_from": "latest", "frozen": True}, meta={"leaders": 0})
    summary = search(spec | {"search": {"env.length__grid_search": [2, 3]}}, None)
    assert hashes(summary) == hashes(source) * 2
    assert trial_spec(tmp_path / summary["run"], 1)["agent"]["init_from"]["run"] == source["run"]
