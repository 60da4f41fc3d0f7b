"""TPG in whole sessions."""

import gymnasium
import numpy as np
import pandas as pd
import pytest

import slm_lab
from slm_lab.analysis.plots import render
from slm_lab.analysis.run import Run
from slm_lab.analysis.sections.program_graph import program_graph
from tests.resuming import finished, outcome
from tests.support import blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")


def evolving(env, generations, algorithm=None, **keys):
    own = {"algorithm": {"population": 20, "initial_program_size": 16, **(algorithm or {})}}
    spec = blocks("TPG", env, agent=own, **keys)
    del spec["env"]["max_frame"], spec["meta"]["log_frequency"]
    spec["env"]["max_generation"] = generations
    return spec


def train(spec, out):
    slm_lab.Trial(slm_lab.Spec.parse(spec), out).run()
    return out


def test_it_learns_and_its_champion_is_saved_and_drawn(tmp_path):
    run = train(evolving("CartPole-v1", 20, {"population": 100, "keep_registers": False}, max_t=100), tmp_path / "run")
    rows = pd.read_csv(run / "t0/s0/train.csv")
    assert rows["generation"].tolist() == list(range(1, 21))
    assert rows["fitness_mean"].iloc[-1] > 2 * rows["fitness_mean"][0]
    policy, env = slm_lab.load_policy(run, checkpoint="last"), gymnasium.make("CartPole-v1")
    state = env.reset(seed=0)[0]
    for _ in range(90):
        state, _, fallen, *_ = env.step(policy.act(state))
        assert not fallen
    (plot,) = program_graph(Run(run))
    assert render(plot.draw)["png"].startswith(b"\x89PNG")


def test_other_runs_have_no_graph(tmp_path):
    assert not list(program_graph(Run(train(blocks(frames=20), tmp_path / "run"))))


def test_chunks_and_resuming_change_nothing_with_memory_and_two_tasks(tmp_path):
    def spec(generations, **keys):
        own = evolving("CartPole-v1", generations, {"memory_writes": "quadratic", "episodes": 2}, max_t=20, **keys)
        return own | {"env": [own["env"], own["env"] | {"name": "Pendulum-v1"}]}

    whole = finished(spec(6), tmp_path / "whole")
    assert finished(spec(6, num_envs=3), tmp_path / "chunked")["sessions"] == whole["sessions"]
    finished(spec(3), tmp_path / "resumed")
    slm_lab.Trial.resume(tmp_path / "resumed", {f"env.{e}.max_generation": 6 for e in range(2)}).run()
    resumed = outcome(tmp_path / "resumed")
    assert resumed["sessions"] == whole["sessions"]
    assert resumed["t0/s0/train.csv"] == whole["t0/s0/train.csv"]
    fitness = pd.read_csv(tmp_path / "whole/t0/s0/train.csv").groupby("e")["fitness_max"].max()
    assert np.sign(fitness).tolist() == [1, -1]


def test_it_keeps_to_an_action_mask(tmp_path):
    session_of(evolving("MaskedBandit", 3), tmp_path).run()
    assert pd.read_csv(tmp_path / "t0/s0/train.csv")["champion_fitness"].iloc[-1] == 0


def test_seats_with_different_spaces_are_one_task(tmp_path):
    pytest.importorskip("mpe2")
    spec = evolving("mpe2.simple_speaker_listener_v4:parallel_env", 2, {"population": 4}, kind="pettingzoo")
    session = session_of(spec, tmp_path)
    session.run()
    algorithm = session.algorithms[0]
    assert (len(algorithm.context.groups), algorithm.scores.shape[1]) == (2, 1)
