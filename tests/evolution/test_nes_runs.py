"""Whole runs of NES."""

import signal

import gymnasium
import numpy as np
import pytest

import slm_lab
from slm_lab.analysis.plots import render
from slm_lab.analysis.run import Run
from slm_lab.analysis.sections.dictionary import dictionary
from tests.resuming import finished, outcome
from tests.support import blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")


class Spot(gymnasium.Env):
    """Lights one of six stripes on a grey screen, and pays for naming the half that it is in."""

    observation_space, action_space = gymnasium.spaces.Box(0, 255, (9, 12, 3), np.uint8), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stripe = 0
        return np.full((9, 12, 3), 60, np.uint8), {}

    def step(self, action):
        reward, screen = float(action == self.stripe // 3), np.full((9, 12, 3), 60, np.uint8)
        self.stripe = int(self.np_random.integers(6))
        screen[:, 2 * self.stripe] = 200
        return screen, reward, False, False, {}


def evolving(env, generations, algorithm, **keys):
    spec = blocks("NES", env, None, agent={"algorithm": algorithm}, **keys)
    spec["env"]["max_generation"] = generations
    return spec


def spot(generations, algorithm=None, **keys):
    own = {"compressor": True, "episodes": 2} | (algorithm or {})
    return evolving(f"{__name__}:Spot", generations, own, max_t=20, **keys)


def final_return(result):
    return result["sessions"][0]["bodies"][0]["eval_return"]


@pytest.mark.parametrize("subtract", [False, True])
def test_it_learns_from_screens_and_shows_its_dictionary(subtract, tmp_path):
    spec = spot(25, {"compressor": {"subtract_background": subtract}})
    assert final_return(finished(spec, tmp_path)) == 20
    screen = np.full((9, 12, 3), 60, np.uint8)
    screen[:, 8] = 200
    assert slm_lab.load_policy(tmp_path).act(screen) == 1
    (plot,) = dictionary(Run(tmp_path))
    assert "The 7 centroids" in plot.caption
    shown = np.array([image.get_array() for image in plot.draw().axes[0].images])
    assert (shown[0] == (0 if subtract else 60)).all()
    assert (shown[1:].sum(0) == 140).all()  # each stripe once
    assert render(plot.draw)["png"].startswith(b"\x89PNG")


def test_a_recurrent_net_remembers_under_a_mask(tmp_path):
    algorithm = {"strategy": "snes", "recurrent": True, "episodes": 4, "population": 20, "sigma_init": 0.2}
    assert final_return(finished(evolving("Recall", 60, algorithm, hybrid=True), tmp_path)) > 0.9
    assert not list(dictionary(Run(tmp_path)))


def test_neither_workers_nor_resuming_change_a_growing_run(tmp_path):
    algorithm = {"variant": "paper", "champion": "best", "recurrent": True, "population": 5, "episodes": 1}
    whole = finished(spot(5, algorithm), tmp_path / "whole")
    assert finished(spot(5, algorithm, meta={"workers": 2}), tmp_path / "workers") == whole
    session = session_of(spot(5, algorithm), tmp_path / "resumed")
    tell = session.algorithms[0].tell

    def interrupted(*told):
        tell(*told)
        signal.raise_signal(signal.SIGINT)

    session.algorithms[0].tell = interrupted
    with pytest.raises(KeyboardInterrupt):
        session.run()
    slm_lab.Trial.resume(tmp_path / "resumed").run()
    assert outcome(tmp_path / "resumed") == whole
