import gc
import tracemalloc

import numpy as np
import pytest

import slm_lab
from slm_lab.cli import printing
from tests.support import advance, algorithm_of, game, play, session_of

RECORDER = "tests.components:Recorder"
SPREAD, TICTACTOE = "mpe/simple_spread-v4", "classic/tictactoe-v3"


def seen(session, aeb, *names):
    transitions = session.agents[aeb[0]].algorithm.transitions(aeb)
    return np.column_stack([transitions[name] for name in names]).tolist()


def test_a_reward_earned_on_the_opponents_turn_reaches_the_last_move(tmp_path):
    session = session_of(game(RECORDER, "SecondWins", 4), tmp_path)
    bodies = session.run()["sessions"][0]["bodies"]
    columns = "state", "next_state", "reward", "terminated"
    assert seen(session, (0, 0, 0), *columns) == [[0, 2, -1, True]] * 2
    assert seen(session, (0, 0, 1), *columns) == [[1, 2, 1, True]] * 2
    assert [(body["seat"], body["eval_return"], body["episodes"]) for body in bodies] == [("A", -1, 10), ("B", 1, 10)]


def test_max_t_truncates_every_seat_that_is_in_the_game():
    session = play(game(RECORDER, "SecondWins", 2, max_t=1))
    assert seen(session, (0, 0, 0), "state", "next_state", "terminated", "truncated") == [[0, 1, False, True]] * 2


@pytest.mark.parametrize("copies", [1, 3])
def test_seats_join_and_leave_in_mid_episode(copies, tmp_path):
    session = session_of(game(RECORDER, "Shifts", 5 * copies, num_envs=copies), tmp_path)
    assert [body["eval_return"] for body in session.run()["sessions"][0]["bodies"]] == [5, 2, 2]
    for b, steps in enumerate([range(5), range(2), range(3, 5)]):
        expected = [[t, t + 1, 1, t == steps[-1]] for t in steps for _ in range(copies)]
        assert seen(session, (0, 0, b), "state", "next_state", "reward", "terminated") == expected


def test_ever_new_seats_reuse_bodies_and_keep_their_own_rewards(tmp_path):
    session = session_of(game(RECORDER, "Mayflies", 50, meta={"eval_max_t": 4}), tmp_path)
    session.run()
    rows = np.concatenate([seen(session, aeb, "state", "next_state", "reward") for aeb in algorithm_of(session).seen])
    assert (rows == rows[:, :1]).all()
    assert np.bincount(rows[:, 0].astype(int)).tolist() == [2] * 98 + [1] * 2
    episodes = [row for own in slm_lab.load_run(tmp_path, "episodes").values() for row in own.itertuples()]
    assert sorted((row.life, row.total_reward) for row in episodes) == [(n, 2 * n) for n in range(98)]
    assert session.aeb_space.body_space.data.shape == (1, 1, 8)


def test_memory_is_flat_over_100000_lives():
    session = play(game("Random", "Mayflies", 50_000), 100)

    def size_at(frame):
        advance(session, frame)
        for log in session.aeb_space.logs:
            log.take_episodes()  # as a log point does
        gc.collect()
        return tracemalloc.get_traced_memory()[0] if tracemalloc.is_tracing() else 0

    size_at(48_000)
    tracemalloc.start()
    sizes = size_at(49_000), size_at(50_000)
    tracemalloc.stop()
    assert sum(log.epi.sum() for log in session.aeb_space.logs) == 99_998
    assert len(session.aeb_space.bodies) == 8
    assert sizes[1] - sizes[0] < 100_000  # the open game's actions, which resuming needs, take 32 bytes a step


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_learner_takes_in_bodies_that_are_added(name):
    agent = {"algorithm": {"num_step_returns": 2}} if name == "DQN" else {}
    session = play(game(name, "Mayflies", 100, agent=agent, normalize_reward=True, normalize_obs=True))
    assert algorithm_of(session).progress.transitions == 398
    assert algorithm_of(session).updates > 10


def two_agents(first, second, name=SPREAD, **keys):
    spec = game("Random", name, 25, **keys)
    return spec | {"agent": [spec["agent"] | ({"seats": own} if own else {}) for own in (first, second)]}


def test_patterns_give_out_the_seats_and_check_prints_them():
    session = session_of(two_agents(["agent_[02]"], ["*1"]))
    seats = [(body.aeb, body.seat) for body in session.aeb_space.bodies]
    assert seats == [((0, 0, 0), "agent_0"), ((0, 0, 1), "agent_2"), ((1, 0, 0), "agent_1")]
    assert "agent_0 (0, 0, 0), agent_2 (0, 0, 1)" in printing.describe("check", printing.inspect(session))
    in_order = session_of(two_agents(None, None, TICTACTOE)).aeb_space.bodies
    assert [(body.aeb[0], body.seat) for body in in_order] == [(0, "player_1"), (1, "player_2")]


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        (two_agents(["agent_0"], ["agent_1"]), 'seat "agent_2" is empty'),
        (two_agents(["agent_*"], ["agent_1"]), 'seat "agent_1" is filled twice: by agent 0 and by agent 1'),
        (two_agents(None, None), "each must say which are its own"),
        (two_agents(["agent_0"], None), "Give agent 1 a list"),
        (two_agents(["agent_*"], ["agnet_1"]), 'no seat matches agent 1.*Did you mean "agent_1"'),
        (two_agents(["agent_0", "agent_7"], ["agent_[12]"]), 'agent.0.seats.1: "agent_7" matches no seat'),
        (game("Random", SPREAD, body={"num": 2}), "body.num gives agent 0 2 bodies here, but it has 3"),
        (game("Random", "mpe/simple_spred-v4"), 'Did you mean "mpe/simple_spread-v4"'),
        (game("Random", SPREAD, agents=3), "cannot be built like this.*agents"),
        (game("Random", TICTACTOE, api="parallel"), "has no parallel form"),
        (game("Random", SPREAD, kind="gymnasium"), 'Add "kind": "pettingzoo"'),
        (game("Random", "CartPole-v1", kind="gymnasium", agent={"seats": "*"}), "agent.seats: none of this agent's"),
        (game("MAPPO", "Seats"), r"needs state\(\)"),
        (game("MAPPO", "CartPole-v1", kind="gymnasium"), "needs the state.* of a PettingZoo"),
    ],
)
def test_refusals(spec, problem):
    with pytest.raises(slm_lab.SpecError, match=problem):
        session_of(spec)


@pytest.mark.parametrize("name", ["Random", "PPO", "DQN", "SoftActorCritic"])
def test_no_move_is_ever_illegal(name, monkeypatch):
    from pettingzoo.utils.env_logger import EnvLogger

    monkeypatch.setattr(EnvLogger, "warn_on_illegal_move", lambda: pytest.fail("an illegal move"))
    session = play(game(name, TICTACTOE, 600, num_envs=4))
    session.evaluators[0].run(0)
    returns = session.aeb_space.groups[0].assembler.take_episodes()["total_reward"]
    assert returns.sum() == 0 < len(returns) - 100  # an illegal move would cost one side, and pay neither


def test_both_apis_and_any_number_of_workers_give_what_pettingzoo_itself_gives():
    import pettingzoo

    from slm_lab.space.seeds import derive_seed

    returns = []
    for keys in ({}, {"api": "aec"}, {"stepping": "workers"}):
        session = play(game(RECORDER, SPREAD, 150 if "api" in keys else 50, num_envs=2, **keys))
        session.close()
        episodes = session.aeb_space.groups[0].assembler.take_episodes()
        returns.append(episodes["total_reward"][np.argsort(episodes["row"])])
    env, expected = pettingzoo.make("parallel", SPREAD), np.zeros((3, 2))
    for copy in range(2):
        env.reset(seed=derive_seed(derive_seed(0, "env", 0), copy, 0))
        while env.agents:
            expected[:, copy] += list(env.step({"agent_0": 0, "agent_1": 1, "agent_2": 0})[1].values())
    np.testing.assert_allclose(returns, [expected.ravel()] * 3)
