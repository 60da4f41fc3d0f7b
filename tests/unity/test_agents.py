"""From the reports of Unity's agents to the transitions of bodies."""

from contextlib import closing

import numpy as np
import pytest

from slm_lab.spec.errors import RunError, SpecError
from tests.support import session_of
from tests.unity.support import episodes_logged, spec_of, started, trained, transitions

TWO = {"Red?team=0": {"continuous": 1}, "Blue?team=1": {"branches": [2]}}


def ask(id, reward=0, **fields):
    return {"id": id, "reward": reward, **fields}


def end(id, reward=0, **fields):
    return ask(id, reward, done=True, **fields)


def trace(env, **others):
    """Each transition as (b, state, reward, next state, end), and each episode as (b, length, return).

    A scripted state is the agent's id and the step.
    """
    with started(spec_of(env, **others)) as session:
        steps = [
            (
                step["b"],
                step["state"].tolist(),
                step["reward"],
                step["next_state"].tolist(),
                "terminated" if step["terminated"] else "truncated" if step["truncated"] else None,
            )
            for step in transitions(session)
        ]
        tables = filter(None, (log.take_episodes() for log in session.aeb_space.logs))
        columns = "b", "length", "total_reward"
        return steps, [row for table in tables for row in zip(*map(table.get, columns), strict=True)]


def test_shuffled_rows_skipped_steps_and_an_id_that_ends_and_restarts(stage):
    script = [
        [ask(2), ask(1)],
        [ask(1, 1)],
        [],
        [ask(1, 100), ask(2, 2), end(1, 1)],  # the 100 belongs to the new episode, and to no action
        [end(2, 2, max_step_reached=True)],
        [end(1, 1, group_reward=0.5), end(9, 9)],  # 9 never asked for a decision
    ]
    steps, episodes = trace(stage.script(script))
    assert steps == [
        (0, [1, 0], 1, [1, 1], None),
        (0, [1, 1], 1, [1, 3], "terminated"),
        (1, [2, 0], 2, [2, 3], None),
        (1, [2, 3], 2, [2, 4], "truncated"),
        (0, [1, 3], 1.5, [1, 5], "terminated"),
    ]
    assert episodes == [(0, 2, 2), (1, 2, 4), (0, 1, 101.5)]


def test_a_returning_id_keeps_its_body_and_newcomers_add_bodies(stage):
    script = [
        [ask(5), ask(6)],
        [end(5, 5), end(6, 6, group_reward=50)],
        [ask(1), ask(5), ask(2)],
        [end(1, 1), end(2, 2), end(5, 5)],
    ]
    _, episodes = trace(stage.script(script, group_rewards=False))
    assert episodes == [(0, 1, 5), (1, 1, 6), (0, 1, 5), (1, 1, 2), (2, 1, 1)]


def test_an_agent_that_vanishes_without_a_word_frees_its_body(stage, caplog):
    script = [[ask(1)], [ask(1, 1)], [], [], [ask(2)], [end(2, 2)]]
    steps, _ = trace(stage.script(script, max_absence=2))
    assert steps[1:] == [(0, [1, 1], 0, [1, 1], "truncated"), (0, [2, 4], 2, [2, 5], "terminated")]
    assert "Agent 1 of One was silent for env.max_absence" in caplog.text


def test_max_t_truncates_and_resets_the_scene(stage):
    script = [[ask(1), ask(2), ask(3)], [ask(1, 1)], [ask(1, 1), end(2, 2), ask(2, 7)], [ask(1, 99)]]
    steps, episodes = trace(stage.script(script, max_t=2))
    assert steps[1:] == [
        (0, [1, 1], 1, [1, 2], "truncated"),
        (1, [2, 0], 2, [2, 2], "terminated"),
        (2, [3, 0], 0, [3, 0], "truncated"),
        (0, [1, 0], 1, [1, 1], None),
    ]
    assert episodes == [(0, 2, 2), (1, 1, 2), (2, 1, 0)]


def test_stacked_frames_skip_the_steps_that_an_agent_does(stage):
    steps, _ = trace(stage.script([[ask(1)], [ask(2)], [ask(1)], [end(1), end(2)]], frame_op_len=2))
    assert [(b, after) for b, _, _, after, _ in steps] == [
        (0, [[1, 0], [1, 2]]),
        (0, [[1, 2], [1, 3]]),
        (1, [[2, 1], [2, 3]]),
    ]


def test_respawning_agents_reuse_bodies_in_every_player(stage):
    with started(spec_of(stage.env("Churn", max_frame=1000, num_envs=2))) as session:
        steps = transitions(session)
        assert len(steps) == 4000
        assert all(step["state"] == step["reward"] == step["next_state"] for step in steps)
        assert len(session.aeb_space.bodies) == 4
        (cast,) = session.envs[0]._slots.values()
        assert [len(roster.present) + len(roster.resting) for roster in cast._rosters] == [4, 4]


def test_teams_go_to_their_agents_even_if_one_comes_late(stage, tmp_path):
    blue = {"of": "Blue?team=1"}
    script = [[ask(1)], [end(1, 1)], [], [ask(2, **blue)], [end(2, 2, **blue)]]
    spec = spec_of(stage.script(script, TWO), meta={"eval_episodes": 2})
    spec["agent"] = [spec["agent"] | {"seats": [pattern]} for pattern in ("*team=1", "Red*")]
    bodies = trained(spec, tmp_path / "run").summarize()["bodies"]
    assert [(body["aeb"], body["episodes"], body["eval_return"]) for body in bodies] == [
        ([0, 0, 0], 2, 2),
        ([1, 0, 0], 2, 1),
    ]


def test_a_behaviour_that_first_appears_mid_run_is_learned_from(stage, tmp_path):
    behaviours, late = {"Old": {"branches": [2]}, "New": {"branches": [2]}}, {"of": "New"}
    script = [[ask(1)], *[[ask(2, 2, **late)]] * 40, [end(1, 1), end(2, 2, **late)]]
    spec = spec_of(stage.script(script, behaviours), "PPO", meta={"eval_episodes": 1})
    summary = trained(spec, tmp_path / "run").summarize()
    assert len(stage.players()[0]["steps"]) == 1  # so the survey cannot have seen it
    assert [(body["aeb"], body["eval_return"]) for body in summary["bodies"]] == [([0, 0, 0], 1), ([0, 0, 1], 82)]
    assert summary["updates"]


def test_a_resumed_run_has_the_bodies_that_were_added_and_a_fresh_seed(stage, tmp_path):
    behaviours, late = {"Old": {"branches": [2]}, "New": {"branches": [2]}}, {"of": "New"}
    script = [[ask(1)], [ask(1, 1)], [ask(1, 1), ask(2, **late), ask(3)], [ask(1, 1)], [end(1), end(2, **late), end(3)]]
    for frames in 3, 4:
        spec = spec_of(stage.script(script, behaviours, max_frame=frames), "PPO", meta={"eval_episodes": 1})
        session = trained(spec, tmp_path / "run")
    assert [body.seat for body in session.aeb_space.bodies] == ["Old", "New", "Old"]
    assert episodes_logged(session) == [
        ("Old", 3, 3, 3, False, 0),
        ("New", 3, 1, 0, False, 1),
        ("Old", 3, 1, 0, False, 2),
    ]
    _, first, _, _, resumed, _ = stage.players()
    assert len(resumed["steps"]) == 2  # too few to meet the late agents again
    assert first["seed"] != resumed["seed"]


def test_a_late_behaviour_that_nobody_seats_stops_the_run(stage):
    env = stage.script([[ask(1)], [ask(2, of="Blue?team=1")]], TWO)
    with pytest.raises(RunError, match=r'frame 0: the seat "Blue\?team=1" is empty'):
        trace(env, agent={"seats": ["Red*"]})


@pytest.mark.parametrize(
    ("script", "others", "message"),
    [
        ([[], []], {}, "no agent asked for a decision"),
        ([[ask(1)], []], {"agent": {"seats": ["Two"]}}, 'after 20 steps of the scene, the seat "One" is empty'),
        ([[ask(1), ask(2)], []], {"body": {"num": 3}}, "but the scene starts it with 2"),
    ],
)
def test_a_scene_that_does_not_suit_the_spec(stage, monkeypatch, script, others, message):
    monkeypatch.setattr("slm_lab.env.unity.discovery.DISCOVERY_STEPS", 20)
    with pytest.raises(SpecError, match=message), closing(session_of(spec_of(stage.script(script), **others))):
        pass


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (ask(2, np.nan), r"body \(0, 0, 1\) \(One\), frame 1: the reward is nan"),
        (ask(2, see=[0, np.inf]), r"body \(0, 0, 1\) \(One\), frame 1: entry 1 of the observation is inf"),
        (ask(2, see=[1, 2, 3]), "the observations of One do not fit"),
        (ask(2, action_mask=[True, True]), "the mask of agent 2 of One allows no action in branch 0"),
    ],
)
def test_a_bad_report_stops_the_run(stage, report, message):
    with pytest.raises(RunError, match=message):
        trace(stage.script([[ask(1), ask(2)], [report]], {"One": {"branches": [2]}}))


def test_a_reward_that_was_pending_at_a_scene_reset_counts_in_no_later_episode(stage):
    """The script starts again at each reset, so its first reward is a true one once, and then a stale one."""
    script = [[ask(1, 100)], [ask(1, 1)], [ask(1, 1)], [ask(1, 1)], [ask(1, 1)]]
    _, episodes = trace(stage.script(script, max_t=2, num_areas=6))
    assert episodes == [(0, 2, 102), (0, 2, 2)]
    assert {player["num_areas"] for player in stage.players()} == {6}
