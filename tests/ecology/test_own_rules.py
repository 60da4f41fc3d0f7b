"""Rules of the user's own, and founders from another run."""

import sys
import threading

import numpy as np
import pytest

import slm_lab
from slm_lab.analysis.run import Run
from slm_lab.analysis.sections.ecology import population
from tests.ecology.test_runs import BUSY, ecology, table
from tests.resuming import finished, outcome, stop_at
from tests.support import session_of
from tests.test_docs import fenced

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def _examples(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text(fenced("ecology.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_rules", None)


@pytest.mark.usefixtures("_examples")
def test_the_examples_change_the_world_give_columns_and_resume_exactly(tmp_path, monkeypatch):
    rules = [{"name": "my_rules:BirthCost", "cost": 0.01}, {"name": "my_rules:Seasons", "year": 8}]
    spec = ecology(rules=rules, census_frequency=1, **BUSY | {"initial_food_regen_prob": 0.4})
    whole = finished(spec, tmp_path / "whole")
    rows = table(tmp_path / "whole", "population")
    assert rows.births.max() > 0
    assert rows.health_paid.tolist() == pytest.approx(0.02 * rows.births)
    assert rows.food_regen_prob[[1, 5]].tolist() == pytest.approx([0.8, 0])
    stop_at(20, session_of(spec, tmp_path / "run").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == whole


@pytest.mark.usefixtures("_examples")
def test_the_report_plots_a_rules_figures(tmp_path):
    for name, rules in {"ruled": ["my_rules:BirthCost"], "plain": []}.items():
        finished(ecology(rules=rules, frames=5), tmp_path / name)
    plots = {name: list(population(Run(tmp_path / name), [])) for name in ("ruled", "plain")}
    assert [axes.get_title("left") or axes.get_title() for axes in plots["ruled"][1].draw().axes] == ["health_paid"]
    assert len(plots["plain"]) == 1


class Plague(slm_lab.WorldRule):
    def before_ageing(self, world):
        if world.frame == 3:
            world.creatures["health"][world.living[:2]] = 0


def test_a_rule_can_end_lives(tmp_path):
    finished(ecology(rules=[f"{__name__}:Plague"], frames=5), tmp_path)
    assert table(tmp_path, "lives").death.dropna().tolist() == [3, 3]


class Clashing(slm_lab.WorldRule):
    def figures(self, world):
        return {"food": 0}


class Fitful(slm_lab.WorldRule):
    def figures(self, world):
        return {"late": 1} if world.frame else {}


class Locked(slm_lab.WorldRule):
    def before_step(self, world):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("Seasons", "should be module:Class"),
        ({"name": f"{__name__}:Plague", "year": 1}, "cannot be built with these arguments"),
        (f"{__name__}:Clashing", "already has one"),
        (f"{__name__}:Fitful", "late only at times"),
        (f"{__name__}:Locked", "lock cannot be saved"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rule, message, tmp_path):
    with pytest.raises((slm_lab.SpecError, slm_lab.RunError), match=message):
        finished(ecology(rules=[rule]), tmp_path)


@pytest.mark.parametrize("file", ["", "t0/s0/genomes.csv"])
def test_founders_are_the_last_born_of_another_run_which_a_resume_does_not_need(file, tmp_path, monkeypatch):
    finished(ecology(**BUSY), tmp_path / "old")
    spec = ecology(founders=str(tmp_path / "old" / file), **BUSY)
    whole = finished(spec, tmp_path / "whole")
    old, new = (table(tmp_path / run, "genomes").drop(columns="life").to_numpy() for run in ("old", "whole"))
    assert len(old) > 6
    np.testing.assert_array_equal(new[:6], old[-6:])
    with pytest.raises(slm_lab.SpecError, match="has 21 genes, and this world 23"):
        finished(spec | {"env": spec["env"] | {"reward_inputs": ["actions", "health"]}}, tmp_path / "misfit")
    stop_at(20, session_of(spec, tmp_path / "run").run, monkeypatch)
    (tmp_path / "old").rename(tmp_path / "gone")
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == whole
