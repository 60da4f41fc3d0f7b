"""Whole runs on the stand-in player."""

import json
import logging
import subprocess
from collections import Counter
from contextlib import closing

import imageio.v3 as imageio
import pandas as pd
import pytest

import slm_lab
from slm_lab.experiment.runs.extraction import extract_agents
from slm_lab.spec.errors import SpecError
from tests.support import run_cli, session_of, write_spec
from tests.unity import scenes
from tests.unity.support import episodes_logged, episodes_sent, free_port, spec_of, trained
from tests.unity.tasks import PPO, TEAMS

CAMERA = {"height": 64, "width": 84, "channels": 3, "first": True}


def returns(session):
    return [body["eval_return"] for body in session.summarize()["bodies"]]


def test_two_teams_learn_from_exactly_the_rewards_that_were_sent(stage, tmp_path):
    spec = spec_of(stage.env("Teams", max_frame=600), meta={"eval_episodes": 3}) | {"agent": TEAMS}
    session = trained(spec, tmp_path / "run")
    assert [body.aeb for body in session.aeb_space.bodies] == [(a, 0, b) for a in range(2) for b in range(3)]
    assert min(returns(session)) > 5
    _survey, training, _evaluation = stage.players()
    sent, logged = (sorted(row[:-1] for row in rows) for rows in (episodes_sent(training), episodes_logged(session)))
    assert logged == sent
    assert len(sent) > 100


def test_an_evolving_individual_plays_all_the_agents_of_a_player_of_its_own(stage, tmp_path):
    agent = {"algorithm": {"name": "NES", "population": 2}}
    spec = spec_of(stage.env(max_frame=None, max_generation=1), meta={"eval_episodes": 1}) | {"agent": agent}
    session = trained(spec, tmp_path / "run")
    rows = [body.train_df.iloc[0] for body in session.aeb_space.bodies]
    assert [row["epi"] for row in rows] == [2] * 12
    assert rows[0]["fitness_mean"] == pytest.approx(sum(row["total_reward"] for row in rows) / 12)
    assert not stage.survivors()


def test_one_agent_in_unity_and_gymnasium_at_once(stage, tmp_path):
    envs = [stage.env(max_frame=1000), {"name": "tests.unity.tasks:Platform", "max_frame": 1000}]
    session = trained(spec_of(envs[0], meta={"eval_episodes": 3}) | {"agent": PPO, "env": envs}, tmp_path / "run")
    *unity, gymnasium = returns(session)
    assert [body.aeb for body in session.aeb_space.bodies] == [*((0, 0, b) for b in range(12)), (0, 1, 0)]
    assert all(body.train_df["epi"].iloc[-1] for body in session.aeb_space.bodies)
    assert len({id(body.memory) for body in session.aeb_space.bodies}) == 1
    assert min(sum(unity) / 12, gymnasium) > 5
    sent = episodes_sent(stage.players()[1])  # its ids never change, so each is its body's b
    assert sorted(row for row in episodes_logged(session) if row[0]) == sorted(sent)
    assert len(sent) > 100


def test_copies_and_evaluation_have_their_own_players_and_a_seed_gives_one_result(stage, tmp_path):
    def run(name, eval_frequency):
        meta = {"eval_frequency": eval_frequency, "eval_episodes": 2}
        spec = spec_of(stage.env(max_frame=80, num_envs=2), "PPO", meta=meta)
        return trained(spec, tmp_path / name).summarize()

    plain = run("plain", None)
    _survey, *players = stage.players()
    assert (
        len({player["port"] for player in players}) == len({player["seed"] for player in players}) == len(players) == 3
    )
    assert [len(player["steps"]) for player in players[:2]] == [41, 41]
    evaluated = run("evaluated", 40)
    assert plain["updates"]
    assert (plain["weights_sha256"], plain["bodies"]) == (evaluated["weights_sha256"], evaluated["bodies"])


def test_evaluation_takes_turns_with_training_in_the_editor(stage, tmp_path, caplog):
    port = free_port()
    env = {"kind": "unity", "max_frame": 20, "port": port}
    spec = spec_of(env, meta={"eval_frequency": 10, "eval_episodes": 1})
    assert slm_lab.Spec.parse(spec).env[0].exclusive
    with subprocess.Popen([stage.player, "--mlagents-port", str(port), "--ledger", stage.ledger]) as editor:
        session = trained(spec, tmp_path / "run")
        assert editor.wait(10) == 0
    assert f"Press Play in the Unity editor. The lab is waiting for it on 127.0.0.1:{port}" in caplog.text
    (seen,) = stage.players()
    assert [step["step"] for step in seen["steps"]].count(0) == 6  # the survey, 2 evaluations, and training around them
    assert all(body.eval_df["frame"].tolist() == [10, 20] for body in session.aeb_space.bodies)
    logged = episodes_logged(session)
    cut = [length for _, frame, length, _, terminated, _ in logged if frame == 10 and not terminated]
    assert cut
    assert max(length for _, _, length, *_ in logged) <= 10


def test_an_editor_that_never_plays_times_out():
    with pytest.raises(slm_lab.RunError, match=r"Unity editor\): the editor was silent for 0.2 s"):
        session_of(spec_of({"kind": "unity", "max_frame": 1, "port": free_port(), "timeout": 0.2}))


def test_dev_shows_graphics_at_normal_speed(stage, tmp_path, monkeypatch):
    for variable in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(variable, raising=False)
    script = [[{"id": 1, "cameras": [CAMERA], "done": t == 2}] for t in range(3)]
    spec = slm_lab.Spec.parse(spec_of(stage.script(script, time_scale=50), meta={"eval_episodes": 1}))
    slm_lab.Session(spec, tmp_path / "run", dev=True).run()
    training = stage.players()[1]
    assert "-nographics" not in training["argv"]
    assert (training["told"]["time_scale"], training["told"]["capture_frame_rate"]) == (1, 0)
    assert imageio.imread(tmp_path / "run" / "dev.gif").shape[1:] == scenes.picture(64, 84, 3).shape


def test_a_crash_on_the_command_line(stage, tmp_path):
    spec = spec_of(stage.env("Balance", "--fault", "exit", "--at", 5, num_envs=2))
    done = run_cli(write_spec(tmp_path, spec), "mine", "train", "--out", tmp_path / "run")
    assert done.returncode == 1
    assert "frame 8, copy 0: the player exited with status 3 during a step" in done.stderr
    assert "NullReferenceException at 5" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_extra_gives_the_install_command(stage, monkeypatch):
    # Reaching it through `env` imports that module first, while the extra is still there for later tests.
    monkeypatch.setattr("slm_lab.env.unity.env.compat.is_installed", lambda: False)
    with pytest.raises(SpecError, match=r'pip install "\.\[unity\]"'):
        session_of(spec_of(stage.env()))


@pytest.mark.parametrize("name", ["ppo_3dball", "sac_3dball", "ppo_gridworld"])
def test_the_shipped_specs_train(stage, tmp_path, name, caplog):
    env = stage.env()
    if name == "ppo_gridworld":
        step = [{"id": id, "cameras": [CAMERA], "action_mask": [False] * 4 + [True]} for id in range(2)]
        env = stage.script([step] * 40, {"GridWorld?team=0": {"branches": [5]}})
    frames = {"ppo_3dball": 260, "sac_3dball": 110, "ppo_gridworld": 35}[name]
    overrides = {"env.args": env["args"], "env.max_frame": frames, "meta.eval_frequency": None, "meta.compile": False}
    spec = slm_lab.load_spec("unity.json", name, overrides=overrides, variables={"player": env["name"]})
    with closing(slm_lab.Session(spec)) as session, caplog.at_level(logging.WARNING):
        session.loop.reset(0)
        while not session.clocks[0].spent:
            session.loop.tick()
    assert session.agents[0].algorithm.updates
    assert not caplog.text
    resolved = session.spec.to_json()
    assert slm_lab.Spec.model_validate(json.loads(json.dumps(resolved))).to_json() == resolved


def test_extract_gives_each_behaviour_a_dataset_of_what_was_sent(stage, tmp_path):
    spec = spec_of(stage.env("Teams")) | {"agent": {"algorithm": {"name": "Random"}}}
    summary = extract_agents(slm_lab.Spec.parse(spec), [], tmp_path / "out", 2, None, 0)
    assert [dataset["episodes"] for dataset in summary["datasets"]] == [6, 6]
    recorded = [
        (row.seat, row.length, round(row.total_reward, 4))
        for table in (tmp_path / "out").glob("*/episodes.csv")
        for row in pd.read_csv(table).itertuples()
    ]
    sent = [(name, length, round(total, 4)) for name, _, length, total, *_ in episodes_sent(stage.players()[-1])]
    assert len(recorded) == 12 and not Counter(recorded) - Counter(sent)
