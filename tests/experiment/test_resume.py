"""A resumed run equals one that was never stopped."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import slm_lab
from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.env.gymnasium import copies
from slm_lab.env.pettingzoo import games
from slm_lab.rollout.saved_agent import weights_sha256
from slm_lab.spec.settings import with_defaults
from slm_lab.storage.archive import read_archive
from tests.resuming import finished, outcome, stop_at
from tests.support import (
    EVOLVING,
    OFFLINE,
    OTHER_NAMES,
    ROOT,
    TESTED_IN_GAMES,
    algorithm_of,
    blocks,
    game,
    record,
    session_of,
)

pytestmark = pytest.mark.usefixtures("no_report")

META = {"log_frequency": 70, "eval_frequency": 130, "eval_episodes": 2, "eval_max_t": 20, "checkpoint_frequency": 90}
SCALED = {"normalize_obs": True, "normalize_reward": True, "meta": META | {"trace": True}, "num_envs": 2}
RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 8, "seq_len": 2}
OWN = {"share_weights": False}
AGENTS = {
    "PPO": {"net": RNN | {"lr_scheduler_spec": {"name": "LinearToZero"}}, "algorithm": {"normalize_v_targets": True}},
    "DoubleDQN": {
        "net": RNN,
        "memory": {"name": "PrioritizedReplay", "max_size": 50},
        "algorithm": {"num_step_returns": 2},
    },
    "Rainbow": {"net": RNN, "memory": {"name": "SequenceReplay", "max_size": 50, "burn_in": 2}, "bonus": "RND"},
    "PPOSIL": {"algorithm": {"sil_max_size": 50}, "bonus": "RND"},
    "VanillaDQN": {"net": {"optim_spec": {"name": "RAdam"}}},
    "Reinforce": {"algorithm": {"training_frequency": 2}},
}


def case_for(name):
    if name == "MAPPO":
        return game(name, "mpe/simple_speaker_listener-v4", 300, **SCALED)
    if name in EVOLVING:
        own = {"algorithm": {"population": 6}}
        return blocks(name, "CartPole-v1", None, agent=own, max_generation=8, meta={"eval_generations": 3})
    env = "Pendulum-v1" if name in ("TD3", "CrossQ", "SoftActorCritic", "TQC") else "CartPole-v1"
    spec = blocks(name, env, 300, agent=AGENTS.get(name), **SCALED)
    second = spec["env"] | {"name": "Acrobot-v1", "max_frame": 200, "clock_speed": 2}
    return spec | {"env": [spec["env"], second]} if name in ("HydraDQN", "MultitaskDQN") else spec


CASES = {name: case_for(name) for name in ALGORITHMS.built_in if name not in (*TESTED_IN_GAMES, *OTHER_NAMES)} | {
    "own weights": blocks("PPO", "CartPole-v1", 900, agent=OWN, body={"num": 3}, num_envs=2, meta=META),
    "own replays": blocks("DQN", "CartPole-v1", 600, agent=OWN, body={"num": 2}, num_envs=2, meta=META),
    "births": game("PPO", "Mayflies", 150, steps=40, meta=META, agent={"algorithm": {"time_horizon": 4}}),
    "births with own weights": game("ActorCritic", "Mayflies", 100, steps=40, meta=META, agent=OWN),
    "two that grow": (spec := game("PPO", "Mayflies", 120, meta=META, agent={"algorithm": {"time_horizon": 4}}))
    | {
        "env": [
            spec["env"] | {"steps": 40},
            spec["env"] | {"steps": 40, "births": 3, "clock_speed": 2, "max_frame": 240},
        ]
    },
    "hindsight": blocks(
        "DQN", "tests.goals:Bits", 300, agent={"memory": {"name": "HindsightReplay", "max_size": 50}}, **SCALED
    ),
    "turns": game("DQN", "classic/tictactoe-v3", 300, num_envs=2, meta=META),
    "vector": blocks("PPO", "CartPole-v1", 1200, num_envs=8, meta=META),
    "another vector": blocks("PPO", "CounterVector", 450, num_envs=3, mode="NextStep", meta=META),
    "stacked images": blocks(
        "DQN",
        "NameTheSide",
        300,
        observations="image",
        frame_op_len=16,
        num_envs=2,
        meta=META,
        agent={"memory": {"max_size": 100}},
    ),
    "workers": blocks("PPO", "LunarLander-v3", 300, num_envs=2, stepping="workers", meta=META),
    "mujoco": blocks("PPO", "Hopper-v5", 300, num_envs=2, meta=META),
}


def test_every_algorithm_and_layout_resumes_exactly_in_a_new_process(tmp_path, monkeypatch):
    """Each is stopped at an arbitrary frame, resumed and stopped by a crash, and then finished by another process."""
    expected, rng = {}, random.Random(0)
    filled = {"agent": {"memory": {"dataset": record(tmp_path / "dataset", "CartPole-v1")}}}
    for name, spec in CASES.items():
        spec = with_defaults(spec, filled) if name in (*OFFLINE, "DQN") else spec
        expected[name], run = finished(spec, tmp_path / "whole" / name), tmp_path / name
        first, second = sorted(rng.sample(range(1, 8 if name in EVOLVING else 100), 2))
        stop_at(first, session_of(spec, run).run, monkeypatch)
        stop_at(second, slm_lab.Trial.resume(run).run, monkeypatch, ZeroDivisionError())
    script = [sys.executable, "-m", "tests.resuming", *(tmp_path / name for name in CASES)]
    done = subprocess.run(script, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "back" not in done.stderr and "afresh" not in done.stderr
    for name in CASES:
        assert outcome(tmp_path / name) == expected[name], name


@pytest.mark.parametrize(
    "spec",
    [
        blocks("Random", "SelfSampling", 300),
        blocks("Random", "LunarLander-v3", 600, num_envs=2),
        game("Random", "mpe/simple_spread-v4", 300, api="aec"),
        blocks("Random", "ALE/Breakout-v5", 600, num_envs=2, max_t=60, frame_op_len=1),
    ],
    ids=lambda spec: spec["env"]["name"],
)
def test_episodes_come_back_from_a_later_anchor(spec, tmp_path, monkeypatch, caplog):
    for module, name in [(copies, "ANCHOR_STEPS"), (copies, "ATARI_ANCHOR_STEPS"), (games, "ANCHOR_STEPS")]:
        monkeypatch.setattr(module, name, 70)
    monkeypatch.setattr("slm_lab.rollout.baseline._EPISODES", 1)
    monkeypatch.setattr("slm_lab.env.copy._SNAPSHOT_SHARE", np.inf)  # a mark at every anchor
    spec = with_defaults(spec, {"meta": {"eval_episodes": 1, "eval_max_t": 5}})
    expected = finished(spec, tmp_path / "whole")
    stop_at(270, session_of(spec, tmp_path / "run").run, monkeypatch)
    trial = slm_lab.Trial.resume(tmp_path / "run")
    trial.run()
    assert outcome(tmp_path / "run") == expected
    assert "back" not in caplog.text
    assert all(track["anchor"] > 100 for track in trial.session.envs[0].get_state()["tracks"])


def test_epsilon_and_the_replay_go_on_from_where_they_were(tmp_path, monkeypatch):
    agent = {"algorithm": {"explore_var_spec": {"start_val": 1, "end_val": 0, "end_step": 2000}}}
    stop_at(1000, session_of(blocks("DQN", frames=2000, length=7, agent=agent), tmp_path).run, monkeypatch)
    trial, found = slm_lab.Trial.resume(tmp_path), []
    trial.run(
        lambda *_: found.append((algorithm_of(trial.session).explore_var, len(algorithm_of(trial.session).memory)))
    )
    assert (found[0], found[-1]) == ((0.5, 1000), (0, 2000))


def test_a_larger_budget_gives_the_run_that_had_it_from_the_start_and_a_fork_leaves_the_original(tmp_path):
    agent = {"algorithm": {"explore_var_spec": 0.3}, "memory": {"name": "Replay"}}
    short, long = (blocks("DQN", "CartPole-v1", frames, agent=agent, meta=META) for frames in (260, 500))
    finished(short, tmp_path / "short")
    files = {path: path.read_bytes() for path in (tmp_path / "short").rglob("[!.]*") if path.is_file()}
    trial = slm_lab.Trial.resume(tmp_path / "short", {"env.max_frame": 500}, out=tmp_path / "fork")
    trial.run()
    assert outcome(tmp_path / "fork") == finished(long, tmp_path / "long")
    assert files == {path: path.read_bytes() for path in (tmp_path / "short").rglob("[!.]*") if path.is_file()}
    assert (tmp_path / "fork/history/spec_1.json").read_bytes() == files[tmp_path / "short/spec.json"]
    assert slm_lab.get_session_data(trial.session, "eval")[0, 0, 0].frame.tolist() == [130, 260, 390, 500]


def test_settings_that_can_change_take_effect_and_the_others_are_refused_by_name(tmp_path):
    spec = blocks("PPO", "CartPole-v1", 64, agent={"algorithm": {"clip_eps_spec": {"start_val": 0.2, "end_val": 0}}})
    before = finished(spec, tmp_path)
    for path, value in [
        ("agent.net.hid_layers", [8]),
        ("agent.net.hid_layers_activation", "relu"),
        ("agent.net.optim_spec.name", "AdamW"),
        ("agent.share_weights", False),
        ("env.name", "Acrobot-v1"),
        ("env.num_envs", 2),
        ("env.normalize_obs", True),
        ("body.num", 2),
        ("meta.seed", 5),
    ]:
        with pytest.raises(slm_lab.SpecError, match=f"{path}: cannot change from"):
            slm_lab.Trial.resume(tmp_path, {path: value})
    with pytest.raises(slm_lab.SpecError, match=r"env\.max_frame: .* is at frame 64 already"):
        slm_lab.Trial.resume(tmp_path, {"env.max_frame": 10}).run()
    slm_lab.Trial.resume(tmp_path).run()
    assert outcome(tmp_path) == before

    # Another spec may leave the seed out. A schedule with no end of its own follows the budget.
    changes = {"env": {"max_frame": 256}, "meta": {"seed": None}, "agent": {"net": {"optim_spec": {"lr": 0}}}}
    trial = slm_lab.Trial.resume(tmp_path, spec=slm_lab.Spec.parse(with_defaults(spec, changes)))
    assert trial.run()["sessions"][0]["weights_sha256"] == before["sessions"][0]["weights_sha256"]
    rows = slm_lab.load_run(tmp_path, "train")[0, 0, 0]
    assert rows[["frame", "lr", "clip_eps"]].to_numpy()[1:] == pytest.approx(
        np.array([[128, 0, 0.1], [192, 0, 0.05], [256, 0, 0]])
    )


def test_a_new_rate_reaches_a_critic_that_had_the_same_and_the_best_policy_outlives_a_worse_one(tmp_path):
    spec = blocks("PPO", "Bandit", 300, agent={"critic_net": {"hid_layers": [4]}})
    assert finished(spec, tmp_path)["sessions"][0]["bodies"][0]["eval_return"] == 1
    best = (tmp_path / "t0/s0/checkpoint/best.safetensors").read_bytes()
    trial = slm_lab.Trial.resume(
        tmp_path, {"env.max_frame": 301, "agent.net.optim_spec.lr": 0.5, "meta.log_frequency": None}
    )
    trial.session.evaluators[0].run = lambda *given, run=trial.session.evaluators[0].run: (
        (own := run(*given)) | {"total_reward": own["total_reward"] - 1}
    )
    trial.run()
    assert [optimizer.lr.item() for optimizer in algorithm_of(trial.session).optimizers] == [0.5, 0.5]
    assert trial.spec.meta.log_frequency == 4
    assert (tmp_path / "t0/s0/checkpoint/best.safetensors").read_bytes() == best


def test_code_that_now_builds_other_shapes_is_refused(tmp_path, monkeypatch):
    before = finished(blocks("PPO", frames=20), tmp_path)
    monkeypatch.setattr("tests.envs.Counter.action_space", Discrete(3))
    with pytest.raises(slm_lab.SpecError, match="was saved with other nets or spaces"):
        slm_lab.Trial.resume(tmp_path, {"env.max_frame": 40}).run()
    assert outcome(tmp_path) == before


def test_a_trial_goes_on_with_its_unfinished_sessions_and_takes_more(tmp_path, monkeypatch):
    spec = blocks("PPO", "CartPole-v1", 100, meta={"max_session": 2})
    stop_at(50, slm_lab.Trial(slm_lab.Spec.parse(spec), tmp_path / "run").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "run", {"meta.max_session": 3}).run()
    slm_lab.Trial(slm_lab.Spec.parse(with_defaults(spec, {"meta": {"max_session": 3}})), tmp_path / "whole").run()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_episodes_that_cannot_come_back_end_as_truncated_and_it_is_said(name, tmp_path, monkeypatch, caplog):
    algorithm = {"time_horizon": 100} if name == "PPO" else {"num_step_returns": 3}
    spec = blocks(name, "Unrepeatable", 12, length=5, agent={"algorithm": algorithm})
    stop_at(7, session_of(spec, tmp_path).run, monkeypatch)
    trial = slm_lab.Trial.resume(tmp_path)
    trial.run()
    assert "its open episodes end as truncated" in caplog.text
    assert "At frame 7" in trial.record.summary["sessions"][0]["caveats"]["inexact_resume"]
    episodes = slm_lab.load_run(tmp_path, "episodes")[0, 0, 0]
    assert episodes[["frame", "length", "terminated"]].to_numpy().tolist() == [
        [5, 5, True],
        [7, 2, False],
        [12, 5, True],
    ]
    memory = algorithm_of(trial.session).memory
    goes_on = ~memory.sample()["cut"] if name == "PPO" else memory.successor[:12] >= 0
    assert np.flatnonzero(~goes_on).tolist() == [4, 6, 11]


def test_a_stored_run_of_format_1_opens_whole(tmp_path):
    run = Path(__file__).with_name("format_1")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["format"] == 1
    assert slm_lab.load_run(run)[0, 0, 0].frame.tolist() == [100, 200]
    policy = slm_lab.load_policy(run, checkpoint="last")
    assert weights_sha256([policy.learner.weights()]) == summary["sessions"][0]["weights_sha256"]
    assert slm_lab.load_policy(run, checkpoint="best").act(np.zeros(4)) == 1
    trial = slm_lab.Trial.resume(shutil.copytree(run, tmp_path / "copy"), {"env.max_frame": 300})
    entry = trial.run()["sessions"][0]
    assert (entry["frames"], len(algorithm_of(trial.session).memory)) == (300, 100)
    episodes = slm_lab.load_run(tmp_path / "copy", "episodes")[0, 0, 0]
    assert episodes.terminated.all()
    assert episodes[: len(stored := slm_lab.load_run(run, "episodes")[0, 0, 0])].equals(stored)


def test_a_stored_run_of_format_2_opens_whole(tmp_path):
    """It has tuned PPO in CartPole, and a user's table in an environment of the user's."""
    run = Path(__file__).with_name("format_2")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["format"] == 2
    assert slm_lab.load_run(run)[1, 1, 0].total_reward.tolist() == [1, 1]
    policies = [slm_lab.load_policy(run, agent=a, trust=True) for a in range(2)]
    assert policies[0].act(np.zeros(4)) in (0, 1) and [policies[1].act(5), policies[1].act(6)] == [0, 1]
    saved = read_archive(run / "t0/s0/checkpoint/last.safetensors")["agents"]
    assert weights_sha256([agent["weights"] for agent in saved]) == summary["sessions"][0]["weights_sha256"]
    np.testing.assert_equal(policies[0].learner.weights(), saved[0]["weights"])
    longer = {"env.0.max_frame": 600, "env.1.max_frame": 600}
    trial = slm_lab.Trial.resume(shutil.copytree(run, tmp_path / "copy"), longer, trust=True)
    entry = trial.run()["sessions"][0]
    assert (entry["frames"], entry["caveats"], trial.session.algorithms[1].visits.total) == (1200, {}, 600)
    assert trial.spec.meta.overlap is False
    assert trial.spec.env[0].normalize_obs == "vectors" and entry["updates"] > summary["sessions"][0]["updates"]
    episodes = slm_lab.load_run(tmp_path / "copy", "episodes")[0, 0, 0]
    assert episodes[: len(stored := slm_lab.load_run(run, "episodes")[0, 0, 0])].equals(stored)


def test_a_stored_run_of_format_3_opens_whole(tmp_path):
    """It has tuned DQN, which trains while CartPole steps, and was stopped with a training still to come."""
    run = Path(__file__).with_name("format_3")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["format"] == 3 and summary["sessions"][0]["updates"] == 44
    policy = slm_lab.load_policy(run, checkpoint="last")
    assert weights_sha256([policy.learner.weights()]) == summary["sessions"][0]["weights_sha256"]
    trial = slm_lab.Trial.resume(shutil.copytree(run, tmp_path / "copy"), {"env.max_frame": 300})
    entry = trial.run()["sessions"][0]
    assert (entry["frames"], entry["updates"], entry["caveats"], trial.spec.meta.overlap) == (300, 69, {}, True)
    episodes = slm_lab.load_run(tmp_path / "copy", "episodes")[0, 0, 0]
    assert episodes[: len(stored := slm_lab.load_run(run, "episodes")[0, 0, 0])].equals(stored)
