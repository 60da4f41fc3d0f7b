"""A population that starts from another run's champion or population."""

import numpy as np
import pytest

import slm_lab
from slm_lab.spec.errors import SpecError
from slm_lab.storage.state import capture
from tests.evolution.test_export import CODED, noise
from tests.resuming import finished, outcome, stop_at
from tests.support import algorithm_of, blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")


def descended(spec, ancestor, start=None, **algorithm):
    agent = {"algorithm": spec["agent"]["algorithm"] | algorithm, "init_from": {"run": str(ancestor), **(start or {})}}
    return spec | {"agent": agent, "meta": spec["meta"] | {"seed": 1}}


def fitness(run):
    return slm_lab.load_run(run, "train")[0, 0, 0]


@pytest.mark.parametrize(("name", "population", "changes"), [("NES", 12, {"sigma_init": 0.001}), ("TPG", 60, {})])
def test_the_first_generation_is_as_good_as_the_champion(name, population, changes, tmp_path, monkeypatch):
    spec = blocks(name, "CartPole-v1", 150_000, max_t=200, meta={"log_frequency": 1})
    spec["agent"] = {"algorithm": {"name": name, "population": population, "episodes": 3}}
    finished(spec, tmp_path / "ancestor")
    spec = descended(spec, tmp_path / "ancestor", **changes | {"population": 6})
    spec["env"] = spec["env"] | {"max_frame": 4000}
    whole = finished(spec, tmp_path / "whole")
    assert fitness(tmp_path / "whole").fitness_max[0] == 200
    stop_at(1, session_of(spec, tmp_path / "run").run, monkeypatch)
    (tmp_path / "ancestor").rename(tmp_path / "gone")
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == whole


def test_a_champions_dictionary_is_kept_and_grows(tmp_path):
    spec = noise("NES", {"compressor": CODED | {"max_centroids": 4}}, observations="screen")
    finished(spec, tmp_path / "ancestor")
    finished(descended(spec, tmp_path / "ancestor", compressor=CODED), tmp_path / "run")
    before, after = (slm_lab.load_policy(tmp_path / run).learner.champion["dictionary"] for run in ("ancestor", "run"))
    assert (len(before), len(after)) == (4, 12)
    np.testing.assert_array_equal(after[:4], before)


@pytest.mark.parametrize(
    ("spec", "inherited"),
    [
        (noise("NES", {"compressor": CODED}, observations="screen"), lambda nes: [nes.search.blocks, nes.coding]),
        (noise("NES", {"strategy": "bdnes", "hid_layers": [3]}), lambda nes: nes.search.blocks),
        (noise("TPG", {"population": 12}), lambda tpg: [tpg.graph, tpg.rivals]),
    ],
    ids=["dictionary", "blocks", "graph"],
)
def test_a_whole_population_goes_on_in_another_run(spec, inherited, tmp_path, monkeypatch):
    ancestor = session_of(spec, tmp_path / "ancestor")
    ancestor.run()
    spec = descended(spec, tmp_path / "ancestor", {"population": True})
    heir = session_of(spec)
    heir.begin()
    heir.close()
    np.testing.assert_equal(*(capture(inherited(algorithm_of(session))) for session in (heir, ancestor)))
    assert algorithm_of(heir).generation == 0 < algorithm_of(ancestor).generation
    whole = finished(spec, tmp_path / "whole")
    stop_at(1, session_of(spec, tmp_path / "run").run, monkeypatch)
    (tmp_path / "ancestor").rename(tmp_path / "gone")
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == whole


def test_a_population_that_does_not_fit_is_refused(tmp_path):
    specs = {"NES": noise("NES"), "TPG": noise("TPG"), "PPO": blocks("PPO", frames=20)}
    for name in ("NES", "PPO"):
        finished(specs[name], tmp_path / name)
    cases = [
        ("NES", "NES", {"strategy": "snes"}, 'evolved with algorithm.strategy = "xnes"'),
        ("TPG", "NES", {}, "has a population of NES, but this agent is TPG"),
        ("PPO", "PPO", {}, "PPO cannot start from a population"),
    ]
    for name, ancestor, changes, message in cases:
        with pytest.raises(SpecError, match=message):
            session_of(descended(specs[name], tmp_path / ancestor, {"population": True}, **changes))
