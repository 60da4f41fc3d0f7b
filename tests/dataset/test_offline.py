"""Extracting datasets, and learning from them."""

import json
import signal
import subprocess
import time

import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest
import torch

import slm_lab
from slm_lab.agent.algorithm.iql import expectile_loss
from slm_lab.env.recorded.finding import find_recordings
from tests.envs import ACTION_SPACES, _target
from tests.support import ROOT, algorithm_of, blocks, command, play, record, run_cli, score, session_of, write_spec

DEMOS = ROOT.parent / "shared" / "samples" / "unity-demos"


def test_extract_writes_a_lossless_minari_dataset_of_exactly_so_many_frames(tmp_path, monkeypatch):
    arguments = ("dataset.json", "random_space_invaders", "extract", "--frames", 50, "--set", "extract.max_steps=20")
    arguments += ("--out", tmp_path.name)  # relative, as the default is
    result = json.loads(run_cli(*arguments, "--json", cwd=tmp_path.parent).stdout)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    slm_lab.Extractor({"name": "ALE/Pong-v5"}).close()  # registers the ids
    dataset, rows = minari.load_dataset(result["dataset_id"]), pd.read_csv(tmp_path / "episodes.csv")
    assert (list(rows), rows.length.tolist(), dataset.total_steps) == (
        ["seed", "length", "total_reward"],
        [20, 20, 10],
        50,
    )
    env, episode = gymnasium.make("ALE/SpaceInvaders-v5"), dataset[2]
    frames = [env.reset(seed=int(rows.seed[2]))[0], *(env.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(episode.observations, frames)
    assert (episode.truncations[-1], episode.infos["lives"].tolist()) == (True, [3] * 11)
    assert dataset.recover_environment().spec.id == "ALE/SpaceInvaders-v5"
    again = run_cli(*arguments, cwd=tmp_path.parent)
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)


def test_extract_plays_a_runs_policy_and_keeps_its_finished_episodes_when_interrupted(tmp_path, no_report):
    session_of(blocks("PPO", "Bandit", 300), tmp_path / "run").run()
    out = tmp_path / "episodes"
    with subprocess.Popen(
        command(f"extract@{tmp_path / 'run'}", "--episodes", 10**9, "--out", out), cwd=ROOT
    ) as process:
        while not (out / "episodes.csv").exists() or (out / "episodes.csv").read_text().count("\n") < 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    rows, [recording] = pd.read_csv(out / "episodes.csv"), find_recordings([str(out)])
    assert (process.returncode, recording.steps, set(rows.total_reward)) == (130, len(rows), {1})
    untrained = run_cli(write_spec(tmp_path, blocks("PPO")), "mine", "extract", cwd=ROOT)
    assert (untrained.returncode, "Use extract@RUN" in untrained.stderr) == (2, True)


def offline(name, env, dataset, frames=300, agent=None, **keys):
    return blocks(name, env, frames, agent={"memory": {"dataset": str(dataset)}, **(agent or {})}, **keys)


@pytest.mark.parametrize("actions", ["discrete", "box", "dict", "multi_discrete"])
def test_cloning_copies_actions_of_any_space(actions, tmp_path):
    record(tmp_path, "Bandit", lambda _: _target(ACTION_SPACES[actions]), episodes=40, actions=actions)
    session = play(offline("BehaviorCloning", "Bandit", tmp_path, actions=actions))
    assert score(session) == pytest.approx(1, abs=0.05)
    assert (algorithm_of(session).updates, len(algorithm_of(session).memory)) == (300, 40)


def test_the_expectile_loss():
    assert expectile_loss(torch.tensor([2.0, -2.0]), 0.75).tolist() == [3, 1]


@pytest.mark.parametrize(("name", "best"), [("IQL", True), ("BehaviorCloning", False)])
def test_iql_finds_the_best_action_that_is_rare_in_the_data(name, best, tmp_path):
    record(tmp_path, "Bandit", lambda _, rng: rng.choice([-1, 1], p=[0.2, 0.8]), episodes=100)
    assert score(play(offline(name, "Bandit", tmp_path))) == (1 if best else -3)


@pytest.mark.parametrize(("truncate", "value"), [(True, 2), (False, 1)])
def test_iql_bootstraps_across_a_recorded_truncation_only(truncate, value, tmp_path):
    keys = {"length": 1, "truncate": truncate}
    record(tmp_path, "ContinuousConstant", episodes=40, **keys)
    iql = algorithm_of(play(offline("IQL", "ContinuousConstant", tmp_path, 500, {"algorithm": {"gamma": 0.5}}, **keys)))
    assert iql.value({"state": torch.ones(1, 1)}).item() == pytest.approx(value, abs=0.05)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_filled_replay_holds_what_play_would_have_put_there(steps, tmp_path):
    record(tmp_path / "a", "Recall", lambda _: (1, np.array([0.5], np.float32)), episodes=1, hybrid=True)
    record(tmp_path / "b" / "c", "Counter", lambda _: 1, episodes=2, truncate=True)
    agent, keys = {"algorithm": {"num_step_returns": steps}}, {"truncate": True, "frame_op_len": 2, "reward_scale": 3}
    session = session_of(offline("DQN", "Counter", tmp_path / "b", 6, agent, **keys))
    session.begin()
    memory = algorithm_of(session).memory
    assert len(memory) == 6
    for _ in range(6):
        session.loop.tick()
    recorded, played = memory.read(np.arange(6)), memory.read(np.arange(6, 12))
    np.testing.assert_equal(recorded | {"action": 0}, played | {"action": 0})
    with pytest.raises(
        slm_lab.SpecError, match=r"agent.memory.dataset: .* observations Box.*\(2,\).* but .*Counter has Box.*\(1,\)"
    ):
        session_of(offline("DQN", "Counter", tmp_path))


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        (blocks("IQL"), "agent.memory.dataset: IQL learns from recordings"),
        (offline("IQL", "Counter", "nowhere"), "there is no Minari dataset or .demo file at nowhere"),
        (offline("IQL", "Counter", __file__), "is no .demo file"),
        (blocks("IQL", agent={"memory": {"use_cer": True}}), "must see all of its data evenly"),
        (blocks("IQL") | {"agent": [blocks(name)["agent"] for name in ("IQL", "PPO")]}, "never play while they train"),
    ],
)
def test_refusals(spec, problem):
    with pytest.raises(slm_lab.SpecError, match=problem):
        session_of(spec)


def test_other_action_bounds_are_refused_links_are_followed_and_a_resumed_run_needs_no_dataset(tmp_path, no_report):
    record(tmp_path / "real", "ContinuousCounter", episodes=20)
    (tmp_path / "mix").mkdir()
    (tmp_path / "mix" / "link").symlink_to(tmp_path / "real")
    with pytest.raises(slm_lab.SpecError, match=r"actions Box\(-1.0, 1.0.* but .* Box\(-inf, inf"):
        session_of(offline("BehaviorCloning", "Bandit", tmp_path / "mix", actions="unbounded"))
    session_of(offline("IQL", "ContinuousCounter", tmp_path / "mix", 5), tmp_path / "run").run()
    (tmp_path / "mix" / "link").unlink()
    trial = slm_lab.Trial.resume(tmp_path / "run", {"env.max_frame": 9})
    assert (trial.run()["sessions"][0]["updates"], len(algorithm_of(trial.session).memory)) == (9, 60)


def test_masks_of_several_branches_are_stored(tmp_path):
    session = session_of(offline("BehaviorCloning", "DictMask", record(tmp_path, "DictMask", episodes=11)))
    session.begin()
    assert algorithm_of(session).memory.read(np.arange(33))["mask"].tolist() == [[True, False, False, True]] * 33


def test_a_dataset_needs_no_live_environment_and_must_fit_its_memory(tmp_path):
    record(tmp_path / "data", "MaskedBandit", lambda _: 1, episodes=40)
    spec = blocks("BehaviorCloning", frames=100) | {
        "env": {"kind": "dataset", "name": str(tmp_path / "data"), "max_frame": 100}
    }
    [entry] = session_of(spec, tmp_path / "run").run()["sessions"]
    assert (entry["updates"], entry["bodies"][0]["eval_return"]) == (100, None)
    assert (tmp_path / "run" / "report.html").exists()
    assert slm_lab.load_policy(tmp_path / "run").act([1.0], mask=[0, 1, 1]) == 1
    with pytest.raises(slm_lab.SpecError, match="has 40 transitions, and max_size is 39"):
        session_of(spec | {"agent": spec["agent"] | {"memory": {"max_size": 39, "batch_size": 8}}})


@pytest.mark.skipif(not DEMOS.is_dir(), reason="needs a folder of Unity's example recordings")
def test_a_real_recording_pairs_each_observation_with_its_own_action(tmp_path):
    """In Basic, action 2 moves one cell to the right, and the goal pays 1 less a step's cost."""
    session = session_of(
        blocks("BehaviorCloning")
        | {"env": {"kind": "dataset", "name": str(DEMOS / "ExpertBasic.demo"), "max_frame": 1}}
    )
    session.begin()
    steps = algorithm_of(session).memory.read(np.arange(62))
    moved, goes_on = steps["next_state"].argmax(1) - steps["state"].argmax(1), ~steps["terminated"]
    assert moved[goes_on].tolist() == np.choose(steps["action"][goes_on, 0], [0, -1, 1]).tolist()
    assert (len(algorithm_of(session).memory), steps["terminated"].sum(), steps["reward"].max()) == (
        62,
        10,
        pytest.approx(0.99),
    )
    # GridWorld's records hold the action that led to them. Paired with their own, some would be forbidden.
    grid = blocks("BehaviorCloning") | {
        "env": {"kind": "dataset", "name": str(DEMOS / "ExpertGrid.demo"), "max_frame": 1}
    }
    (session := session_of(grid)).begin()
    steps = algorithm_of(session).memory.read(np.arange(39))
    assert np.take_along_axis(steps["mask"], steps["action"], 1).all() and not steps["mask"].all()
    (tmp_path / "cut.demo").write_bytes((DEMOS / "ExpertBasic.demo").read_bytes()[:4000])
    with pytest.raises(slm_lab.SpecError, match="no whole Unity recording"):
        find_recordings([str(tmp_path)])
