"""HindsightReplay gives the goals, rewards and ends that it should."""

import logging

import numpy as np
import pytest

import slm_lab
from slm_lab import SpecError
from slm_lab.experiment.assembly.resolve import announce
from slm_lab.spec.errors import RunError
from slm_lab.spec.settings import with_defaults
from tests.support import algorithm_of, blocks, play, score, session_of

HINDSIGHT = {"memory": {"name": "HindsightReplay"}}


def replayed(env="Line", frames=42, memory=None, **keys):
    """The distinct (place, goal, reward, terminated) in a large sample. The latest episodes are still open."""
    agent = {"algorithm": {"training_start_step": 10**6}, "memory": {"batch_size": 20} | (memory or {})}
    agent = with_defaults(HINDSIGHT, agent)
    memory = algorithm_of(play(blocks("DQN", f"tests.goals:{env}", frames, agent=agent, **keys))).memory
    codec, found = memory.context.states, set()
    parts = {part.key: part for part in codec.parts}

    def read(states, key):
        return codec.values_of(parts[key], states[:, -1] if states.ndim == 3 else states).ravel().tolist()

    for _ in range(20):
        batch = memory.sample()
        goal = read(batch["state"], "desired_goal")
        assert goal == read(batch["next_state"], "desired_goal")
        found |= set(
            zip(read(batch["state"], "achieved_goal"), goal, batch["reward"], batch["terminated"], strict=True)
        )
    return found


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"goals": "bytes"},
        {"goals": "choice", "num_envs": 3},
        {"frame_op_len": 2, "padding": 600},
        {"memory": {"max_size": 23}, "reward_scale": 0.5},
    ],
    ids=["floats", "bytes", "choices in several copies", "large stacked states", "overwritten and scaled"],
)
def test_a_goal_is_one_that_was_achieved_later_in_the_episode(keys):
    pay = keys.get("reward_scale", 1)
    later = {(t, goal, pay * (goal == t + 1), t == 3) for t in range(4) for goal in range(t + 1, 5)}
    assert replayed(**keys) == later | {(t, 9, 0, t == 3) for t in range(4)}


def test_reaching_the_new_goal_ends_an_episode_where_the_environment_says_so():
    found = replayed("EndingLine", memory={"relabel_fraction": 1})
    assert found == {(t, goal, goal == t + 1, goal == t + 1) for t in range(4) for goal in range(t + 1, 5)}


def test_a_goal_that_never_varies_is_scaled_as_those_that_replace_it():
    session = play(blocks("DQN", "tests.goals:Line", 400, agent=HINDSIGHT, normalize_obs=True))
    assert algorithm_of(session).reader.std[1].item() == pytest.approx(np.std([0, 1, 2, 3, 9, 9, 9, 9]), rel=0.02)


@pytest.mark.parametrize(("memory", "solved"), [("HindsightReplay", True), ("Replay", False)])
def test_ten_bits_are_flipped_with_hindsight_only(memory, solved):
    spec = blocks("DQN", "tests.goals:Bits", 8000, bits=10, num_envs=8, meta={"defaults": "tuned"})
    spec["agent"] = {"algorithm": {"name": "DQN"}, "memory": {"name": memory}}
    assert (score(play(spec), 50) > -5) == solved  # the best is −4 on average, and failing scores −10


def test_bodies_with_their_own_weights_and_copies_in_other_processes():
    agent = HINDSIGHT | {"share_weights": False}
    session = play(blocks("Rainbow", "tests.goals:Line", 160, agent=agent, body={"num": 2}, isolation="process"))
    session.close()
    assert all(
        member.updates and member.memory.sample()["reward"].any() for member in algorithm_of(session).members.values()
    )


@pytest.mark.parametrize(
    ("name", "env", "algorithm", "problem"),
    [
        ("DQN", "tests.envs:Counter", {}, "needs a Dict observation"),
        ("DQN", "tests.goals:Unjudged", {}, "compute_reward"),
        ("DQN", "tests.goals:Line", {"num_step_returns": 3}, "must be 1"),
        ("PPO", "tests.goals:Line", {}, "on-policy"),
    ],
)
def test_what_cannot_work_is_refused(name, env, algorithm, problem):
    with pytest.raises(SpecError, match=problem):
        session_of(blocks(name, env, agent=HINDSIGHT | {"algorithm": algorithm}))


@pytest.mark.parametrize(
    ("env", "problem"), [("Overpaying", "paid 1, but compute_reward gives 0"), ("ReadingInfo", "speed")]
)
def test_rewards_that_cannot_be_worked_out_again_stop_the_run(env, problem):
    with pytest.raises(RunError, match=problem):
        play(blocks("DQN", f"tests.goals:{env}", 100, agent=HINDSIGHT))


@pytest.mark.parametrize(("agent", "hinted"), [({}, True), (HINDSIGHT, False)])
def test_goals_without_hindsight_get_a_hint(agent, hinted, caplog):
    session = slm_lab.Session(slm_lab.Spec.parse(blocks("DQN", "tests.goals:Line", agent=agent)), None)
    with caplog.at_level(logging.WARNING):
        announce(session.spec, session.aeb_space.groups, ())
    assert ("HindsightReplay" in caplog.text) == hinted
