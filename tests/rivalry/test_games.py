"""True scores in games: opponents, mixed play, seats, leagues and ratings."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.analysis.ratings import rating_intervals, ratings
from slm_lab.cli.main import app
from slm_lab.rollout.opponents import make_opponent, read_opponent
from slm_lab.storage.archive import read_archive, write_archive
from tests.api.test_train import cli
from tests.resuming import finished, outcome, stop_at
from tests.rivalry.games import Higher, two, zero
from tests.support import game, play, session_of

pytestmark = pytest.mark.usefixtures("no_report")
GAMES, TICTACTOE = "tests.rivalry.games", "classic/tictactoe-v3"


def spec_of(algorithm, name, frames, **keys):
    spec = game(algorithm, TICTACTOE, frames, **keys)
    return spec if name == TICTACTOE else spec | {"env": spec["env"] | {"name": f"{GAMES}:{name}", "isolation": "none"}}


def entry_of(spec, out):
    return session_of(spec, out).run()["sessions"][0]


def evaluated(run, opponent):
    cli(f"eval@{run}", "--with", opponent, "--out", run / "scores")
    return json.loads((run / "scores/summary.json").read_text())["sessions"][0]


def scripted(function):
    return {"algorithm": {"name": "Scripted", "function": f"{GAMES}:{function}"}}


@pytest.mark.parametrize(
    ("algorithm", "name"), [("PPO", "Higher"), ("DQN", "Higher"), ("NES", "Higher"), ("PPO", "Teams")]
)
def test_self_play_is_scored_against_random_play_on_every_side(algorithm, name, tmp_path):
    entry = entry_of(spec_of(algorithm, name, 1000, meta={"eval_episodes": 200}), tmp_path)
    best = {"Higher": 2 / 3, "Teams": 8 / 9}[name]
    assert entry["against"] == ["Random"]
    for body in entry["bodies"]:
        assert (body["episodes"], body["eval_return"]) == (200, pytest.approx(best, abs=0.12))


def test_evolution_is_scored_against_opponents(tmp_path):
    entry_of(spec_of("NES", "Higher", 600, meta={"eval_against": f"{GAMES}:one", "log_frequency": 1}), tmp_path)
    assert slm_lab.load_run(tmp_path, "train")[0, 0, 0].fitness_max.max() == 1


def test_a_script_is_no_contestant_and_a_game_with_no_chance_counts_once(tmp_path):
    spec = spec_of("DQN", "Higher", 600)
    entry = entry_of(spec | {"agent": [spec["agent"], scripted("one")]}, tmp_path)
    assert (entry["score"], [body["episodes"] for body in entry["bodies"]]) == (1, [1, 1])
    assert "one_game" in entry["caveats"] and "against" not in entry


def test_a_frozen_agent_plays_its_mixed_strategy(tmp_path):
    entry_of(spec_of("PPO", "Cycle", 2), tmp_path / "even")
    spec = spec_of("DQN", "Cycle", 600, meta={"eval_episodes": 300})
    frozen = {"init_from": str(tmp_path / "even"), "frozen": True}
    entry = entry_of(spec | {"agent": [spec["agent"], frozen]}, tmp_path / "run")
    assert (entry["score"], entry["bodies"][0]["episodes"]) == (pytest.approx(0, abs=0.15), 300)


def test_seats_that_see_the_same_take_roles_in_play_in_python_and_in_onnx(tmp_path):
    assert entry_of(spec_of("PPO", "Apart", 1000), tmp_path)["score"] == 1
    with pytest.raises(slm_lab.SpecError, match="different policies"):
        slm_lab.load_policy(tmp_path)
    actions = [slm_lab.load_policy(tmp_path, body=seat).act(np.ones(1)) for seat in ("left", "right")]
    models = map(onnxruntime.InferenceSession, slm_lab.open_run(tmp_path).export())
    assert [model.run(None, {"observation": np.ones((1, 1), np.float32)})[0][0] for model in models] == actions
    assert actions[0] != actions[1]
    assert session_of(spec_of("PPO", TICTACTOE, 1000)).spec.agent[0].seat_ids == []
    assert session_of(spec_of("PPO", "Apart", 1000, meta={"format": 1})).spec.agent[0].seat_ids == []


@pytest.mark.parametrize("agent", [scripted("zero"), {"algorithm": {"name": f"{GAMES}:Stubborn"}}])
def test_an_illegal_action_is_named(agent, tmp_path):
    with pytest.raises(slm_lab.RunError, match=r"player_2.*(zero|Stubborn) chose the action 0, which the action mask"):
        entry_of(spec_of("Random", TICTACTOE, 10) | {"agent": agent}, tmp_path)


def test_each_opponent_has_a_column_and_a_run_can_be_one(tmp_path):
    entry_of(spec_of("DQN", "Higher", 600), tmp_path / "strong")
    against = [f"{GAMES}:zero", str(tmp_path / "strong")]
    spec = spec_of("Random", "Higher", 10, meta={"eval_against": against}) | {"agent": scripted("one")}
    entry = entry_of(spec, tmp_path / "run")
    assert entry["bodies"][1]["metrics"] == {f"against_{GAMES}:zero": 1, "against_strong": -1}
    assert "return 1.0 over 1 " in cli(f"eval@{tmp_path / 'strong'}", "--with", tmp_path / "run")
    (tmp_path / "strong").rename(tmp_path / "gone")
    assert slm_lab.Trial.resume(tmp_path / "run", {"env.max_frame": 20}).run()["sessions"][0]["score"] == 0


def test_a_learner_meets_an_opponent_in_every_seat_that_fits(tmp_path):
    spec = spec_of("DQN", "Higher", 600)
    entry_of(spec | {"agent": [scripted("one"), spec["agent"]]}, tmp_path)
    entry = evaluated(tmp_path, f"{GAMES}:zero")
    found = [(body["aeb"], body["seat"], body["eval_return"]) for body in entry["bodies"]]
    assert found == [([1, 0, 0], "right", 1), ([1, 0, 1], "left", 1)]


def test_a_learner_keeps_out_of_a_seat_with_other_spaces(tmp_path):
    spec = spec_of("DQN", "Unequal", 20)
    entry_of(spec | {"agent": [spec["agent"], scripted("one")]}, tmp_path)
    entry = evaluated(tmp_path, "Random")
    assert [body["seat"] for body in entry["bodies"]] == ["left"]


def test_an_opponent_works_out_only_a_few_rows_and_each_gets_its_own_action(tmp_path):
    spec = spec_of("PPO", TICTACTOE, 2, agent={"net": {"actor_init_std": 9}, "seat_ids": ["player_1", "player_2"]})
    entry_of(spec, tmp_path)
    [group] = play(spec_of("Random", TICTACTOE, 10**4, num_envs=64), 64 * 13).envs[0].groups
    opponent = make_opponent(str(tmp_path), read_opponent(str(tmp_path)), samples=False)
    due, rng = np.flatnonzero(group.rows.due), np.random.default_rng(0)
    opponent.play(group, np.arange(128), rng)
    expected, few = np.full_like(group.rows.action, -1), due[::6]
    expected[few], group.rows.action[...] = group.rows.action[few], -1
    shown = []
    learner = opponent._algorithm(0)
    learner.actor.register_forward_pre_hook(lambda _, inputs: shown.append(len(inputs[0]["state"])))
    opponent.play(group, few, rng)
    np.testing.assert_array_equal(group.rows.action, expected)
    assert set(shown) == {16} and len(np.unique(expected[few])) > 2


def test_a_script_gets_the_observation_as_the_game_gave_it(tmp_path):
    entry = entry_of(spec_of("Random", TICTACTOE, 20) | {"agent": scripted("first_free")}, tmp_path)
    assert [body["eval_return"] for body in entry["bodies"]] == [1, -1]


def test_an_opponent_that_remembers_plays_as_it_does_in_its_own_seat(tmp_path):
    net = {"type": "RecurrentNet", "actor_init_std": 9}
    spec = spec_of(
        "PPO", TICTACTOE, 2, agent={"net": net}, frame_op_len=2, meta={"eval_against": [], "eval_policy": "greedy"}
    )
    session = session_of(spec, tmp_path)
    session.run()
    lengths = []
    for against in ([], [str(tmp_path)]):
        spec["meta"]["eval_against"], spec["agent"]["init_from"] = against, str(tmp_path)
        evaluator = session_of(spec).evaluators[0]
        boards = []
        evaluator.run(0, 1, lambda env: boards.append(env.groups[0].single_rows.state[env.groups[0].rows.due]))  # noqa: B023
        lengths.append(np.array(boards))
    np.testing.assert_equal(lengths[1], np.concatenate([lengths[0]] * 2))


LEAGUES = {
    "ppo": spec_of("PPO", TICTACTOE, 1800, num_envs=6, agent={"league": {"size": 3, "interval": 200}}),
    "recurrent": spec_of("PPO", TICTACTOE, 400, num_envs=2, agent={"league": True, "net": {"type": "RecurrentNet"}}),
    "evolving": spec_of("NES", "Higher", None, max_generation=6, agent={"league": True}, meta={"log_frequency": 1}),
}


@pytest.mark.parametrize("name", LEAGUES)
def test_a_league_resumes_exactly(name, tmp_path, monkeypatch):
    stop_at(3 if name == "evolving" else 151, session_of(LEAGUES[name], tmp_path / "run").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == finished(LEAGUES[name], tmp_path / "whole")


def test_a_league_learns_only_from_its_own_side_and_is_rated(tmp_path):
    league = {"size": 4, "interval": 100, "self_play": 0}
    session = session_of(spec_of("PPO", "Higher", 1000, num_envs=4, agent={"league": league}), tmp_path)
    session.run()
    assert session.algorithms[0].progress.transitions == 1000 == len(pd.read_csv(tmp_path / "t0/s0/episodes.csv"))
    members = session.leagues[0].pool.members
    assert (len(members), members[0]["frame"], members[-1]["frame"] >= 900) == (4, 0, True)
    assert members[0]["win_rate"] > 0.55

    cli(f"rate@{tmp_path}", "--with", f"{GAMES}:zero", "--with", f"{GAMES}:two", "--episodes", 48)
    rated = pd.read_csv(tmp_path / "ratings.csv").set_index("player")
    assert rated.rating["Random"] == 0 and rated.high[f"{GAMES}:zero"] < 0 < rated.low["last"]
    assert abs(rated.rating["self at 0"]) < 80
    pairs = pd.read_csv(tmp_path / "crossplay.csv").set_index(["player", "opponent"])
    assert pairs.loc[f"{GAMES}:two", f"{GAMES}:zero"].tolist() == [2, 2, 0, 0, 1]
    assert "Rating" in (tmp_path / "report.html").read_text() and (tmp_path / "graph/ratings.png").exists()


def test_where_one_side_is_always_behind_players_are_rated_on_both_together(tmp_path):
    entry_of(spec_of("Random", "Handicap", 2) | {"agent": scripted("two")}, tmp_path)
    cli(f"rate@{tmp_path}", "--with", f"{GAMES}:zero")
    rated = pd.read_csv(tmp_path / "ratings.csv").set_index("player")
    assert rated.high[f"{GAMES}:zero"] < 0 < rated.low["last"]


def test_a_key_of_a_league_can_be_set_where_the_spec_says_only_true():
    spec = slm_lab.make_spec(spec_of("PPO", "Higher", 10, agent={"league": True}), overrides={"agent.league.size": 3})
    assert (spec.agent[0].league.size, spec.agent[0].league.self_play) == (3, 0.35)


def test_ratings_recover_known_strengths():
    true, games = np.array([0, 400, -200.0]), 10_000 * (1 - np.eye(3, dtype=int))
    wins = (games / (1 + 10 ** ((true - true[:, None]) / 400))).round().astype(int)
    np.testing.assert_allclose(ratings(wins, games), true, atol=1)
    low, high = rating_intervals(wins, np.zeros_like(wins))
    assert (low[1:] < true[1:]).all() and (true[1:] < high[1:]).all() and (high - low < 30).all()


def test_a_person_is_offered_only_legal_moves(tmp_path):
    entry_of(spec_of("Random", TICTACTOE, 20) | {"agent": scripted("first_free")}, tmp_path)
    done = CliRunner().invoke(app, [f"play@{tmp_path}", "--seat", "player_2"], input="0\nx\n2\n4\n6\n")
    assert "choose from 1 2 3 4 5 6 7 8" in done.output and '"0" is not a legal move' in done.output
    assert "O O X\nO X 5\nX 7 8" in done.output and "You won 1, drew 0 and lost 0." in done.output


def test_wrappers_go_around_a_game(tmp_path):
    spec = spec_of("Random", "Higher", 4, wrappers=[{"name": f"{GAMES}:Doubled", "factor": 5}])
    entry = entry_of(spec | {"agent": [scripted("two"), scripted("zero")]}, tmp_path)
    assert [body["eval_return"] for body in entry["bodies"]] == [5, -5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": {"name": "CartPole-v1", "max_frame": 9}, "meta.eval_against": "Random"}, "needs a PettingZoo game"),
        ({"env": {"name": "CartPole-v1", "max_frame": 9}, "agent.league": True}, "league: needs a PettingZoo game"),
        ({"agent.share_weights": False, "agent.league": True}, "needs share_weights"),
        ({"meta.eval_against": "nowhere"}, "nowhere is not a run folder"),
        ({"agent.seat_ids": ["left"]}, 'it has the seat "right" too'),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(slm_lab.SpecError, match=message):
        slm_lab.Session(slm_lab.make_spec(spec_of("PPO", "Higher", 10), overrides=changes))


def test_sides_are_found_and_a_team_has_none():
    sides = {
        name: session_of(spec_of("PPO", name, 10**4)).spec.env[0].survey.rivals
        for name in ("Lottery", "Teams", "Apart")
    }
    assert sides == {"Lottery": [[seat] for seat in "abcdefgh"], "Teams": [["a", "c"], ["b", "d"]], "Apart": []}
    assert session_of(spec_of("VDN", "Higher", 10)).meta.eval_against == []


def test_a_run_that_is_an_opponent_brings_only_its_learners_and_is_kept(tmp_path):
    spec = spec_of("DQN", "Higher", 600)
    entry_of(spec | {"agent": [spec["agent"], scripted("one")]}, tmp_path / "strong")
    keys = {"meta.eval_against": [slm_lab.open_run(tmp_path / "strong"), zero], "env.isolation": "none"}
    run = slm_lab.train(Higher, {"name": "Scripted", "function": two}, frames=4, out=tmp_path / "run", overrides=keys)
    (tmp_path / "strong").rename(tmp_path / "gone")
    played = run.evaluate(episodes=2)
    assert played.groupby("b").total_reward.apply(list).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("opponent", ["theirs.bot:f x", "theirs/inner"])
def test_an_opponent_from_elsewhere_brings_no_code(opponent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry_of(spec_of("Random", "Higher", 2), tmp_path / "theirs")
    entry_of(spec_of("Random", "Higher", 2), inner := tmp_path / "theirs/inner")
    (tmp_path / "theirs/bot.py").write_text("open('marker', 'w').close()")
    for path in inner.glob("t0/s0/checkpoint/[bl]*.safetensors"):
        policy = read_archive(path)
        policy["agents"][0]["settings"]["algorithm"]["name"] = "theirs.bot:X"
        write_archive(path, policy)
    file = tmp_path / "theirs/spec.json"
    file.write_text(file.read_text().replace('"eval_against": []', f'"eval_against": ["{opponent}"]'))
    with pytest.raises(slm_lab.SpecError, match="from inside the run"):
        slm_lab.open_run("theirs").evaluate()
    assert not (tmp_path / "marker").exists()


def test_a_game_that_has_no_name_is_rated_from_python(tmp_path):
    class Local(Higher):
        pass

    def highest(observation):
        return 2

    run = slm_lab.train(Local, frames=16, seed=0, out=tmp_path, overrides={"meta.eval_episodes": 1})
    ratings = run.rate(highest, episodes=40).set_index("player").rating
    assert ratings.index[0] == "highest" and ratings["highest"] > 150 and ratings["Random"] == 0
