"""Extracting the play of a spec's own agents: a dataset for each kind of seat."""

import re

import minari
import numpy as np
import pandas as pd
import pytest
from pettingzoo.classic import tictactoe_v3
from typer.testing import CliRunner

from slm_lab.cli.main import app
from tests.support import algorithm_of, blocks, game, play, score, session_of, write_spec

pytestmark = pytest.mark.usefixtures("no_report")

TICTACTOE = "pettingzoo.classic.tictactoe_v3"


def first_free(observation):
    return int(observation["action_mask"].argmax())


def own_side(observation, seat):
    return int(seat == "right")


def push_right(observation):
    return 1


def scripted(function, **keys):
    return {"algorithm": {"name": "Scripted", "function": f"{__name__}:{function}"}} | keys


def tictactoe(algorithm="Random", frames=100, **keys):
    spec = game(algorithm, "Seats", frames, **keys)
    return spec | {"env": spec["env"] | {"name": f"{TICTACTOE}:env"}}


def extracted(tmp_path, spec, *options, out="out"):
    """The episodes and frames of each dataset, by its id."""
    source = [spec] if isinstance(spec, str) else [str(write_spec(tmp_path, spec)), "mine", "extract"]
    result = CliRunner().invoke(app, [*source, "--out", str(tmp_path / out), *map(str, options)])
    assert result.exit_code == 0, result.output
    found = re.findall(r"(\d+) episodes, (\d+) frames.*\nDataset: (.*?),", result.stdout)
    return {name: (int(episodes), int(frames)) for episodes, frames, name in found}


def episodes_in(folder):
    [path] = folder.glob("*-v0/data")
    return list(minari.MinariDataset(path).iterate_episodes())


def test_the_seats_episodes_replay_in_the_real_game(tmp_path, monkeypatch):
    summary = extracted(tmp_path, tictactoe(frame_op_len=2), "--episodes", 6)
    assert list(summary) == ["player/mine-v0"] and summary["player/mine-v0"][0] == 12
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "out"))
    episodes = list(minari.load_dataset("player/mine-v0").iterate_episodes())
    table = pd.read_csv(tmp_path / "out/player/episodes.csv")
    for _, of_game in table.groupby("seed"):
        by_seat, env = {seat: episodes[index] for index, seat in of_game.seat.items()}, tictactoe_v3.env()
        turns = dict.fromkeys(by_seat, 0)
        env.reset()
        for seat in env.agent_iter():
            (observation, reward, terminated, _, _), episode, turn = env.last(), by_seat[seat], turns[seat]
            assert (episode.observations["observation"][turn] == observation["observation"]).all()
            if terminated:
                assert (turn, episode.rewards.sum(), episode.terminations[-1]) == (len(episode), reward, True)
            else:
                assert (episode.observations["action_mask"][turn] == observation["action_mask"]).all()
            env.step(None if terminated else episode.actions[turn])
            turns[seat] += 1
    assert table.seed.nunique() == 6 and table.length.nunique() > 1


def test_each_agent_has_its_own_dataset_and_frames_are_exact(tmp_path):
    agents = [scripted("first_free"), {"algorithm": {"name": "Random"}}]
    summary = extracted(tmp_path, tictactoe() | {"agent": agents}, "--frames", 25)
    assert sum(frames for _, frames in summary.values()) == 25
    assert summary.keys() == {"player_1/mine-v0", "player_2/mine-v0"}
    for episode in episodes_in(tmp_path / "out/player_1"):
        assert (episode.actions == episode.infos["action_mask"][:-1].argmax(1)).all()


def test_a_game_depends_only_on_the_seed_and_its_number(tmp_path):
    def actions(out, *options):
        extracted(tmp_path, tictactoe(), *options, out=out)
        return [episode.actions.tolist() for episode in episodes_in(tmp_path / out / "player")]

    assert actions("few", "--episodes", 2) == actions("more", "--episodes", 4)[:4]
    assert actions("other", "--episodes", 2, "--seed", 1) != actions("again", "--episodes", 2)


def test_a_saved_run_plays_itself_and_a_game_that_is_cut_short_is_truncated(tmp_path):
    session_of(tictactoe("PPO", 64, meta={"eval_episodes": 1}), tmp_path / "run").run()
    summary = extracted(tmp_path, f"extract@{tmp_path / 'run'}", "--episodes", 4, "--set", "extract.max_steps=4")
    episodes = episodes_in(tmp_path / "out/player")
    assert list(summary.values()) == [(8, 12)]  # the fourth move of a game has no outcome yet
    assert all(episode.truncations[-1] for episode in episodes)
    assert len({episode.actions[0] for episode in episodes}) > 2  # in a competitive game, it draws its moves


def test_seats_that_see_the_same_clone_their_own_roles(tmp_path):
    def apart(algorithm, frames, **keys):
        spec = game(algorithm, "Seats", frames, **keys)
        return spec | {"env": spec["env"] | {"name": "tests.rivalry.games:Apart"}}

    extracted(tmp_path, apart("Random", 10) | {"agent": scripted("own_side")})
    session = play(apart("BehaviorCloning", 100, agent={"memory": {"dataset": str(tmp_path / "out")}}))
    assert session.spec.agent[0].seat_ids == ["left", "right"] and len(algorithm_of(session).memory) == 20
    assert score(session) == 1


def test_a_scripted_agent_plays_its_function_in_a_gymnasium_environment(tmp_path):
    summary = extracted(tmp_path, blocks(env="CartPole-v1") | {"agent": scripted("push_right")}, "--episodes", 3)
    assert summary["mine-v0"][0] == 3
    assert np.concatenate([episode.actions for episode in episodes_in(tmp_path / "out")]).all()


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("PPO", [], "PPO has learned nothing yet"),
        ("Random", ["--policy", "model.onnx"], "Leave out --policy"),
        ("Random", ["--set", "extract.frame_skip=2"], "has no effect"),
    ],
)
def test_what_cannot_be_played_is_refused(algorithm, options, message, tmp_path):
    arguments = [str(write_spec(tmp_path, tictactoe(algorithm))), "mine", "extract", "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(app, arguments + options)
    assert result.exit_code == 2 and message in result.output and not (tmp_path / "out").exists()
