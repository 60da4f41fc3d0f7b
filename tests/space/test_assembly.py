import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from slm_lab.space.actions import ActionCodec
from slm_lab.space.assembly import Assembler
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Rows
from slm_lab.space.stacking import FrameStack

# What happens to one row on one tick: its reward, how its episode ends, and whether it is then due.
EVENT = st.tuples(st.integers(-3, 3), st.sampled_from([None, None, None, "terminated", "truncated"]), st.booleans())
ORDINARY = st.tuples(st.integers(-3, 3), st.none(), st.just(True))
SCRIPTS = st.integers(1, 4).flatmap(
    lambda rows: st.lists(st.tuples(*[EVENT] * rows) | st.tuples(*[ORDINARY] * rows), min_size=1, max_size=25)
)


def make_rows(count):
    rows = Rows.allocate(count, StateCodec(spaces.Box(-np.inf, np.inf, (1,))), ActionCodec(spaces.Discrete(1000)))
    rows.due[:] = True
    return rows


def apply(rows, tick, events):
    """On tick t a row acts t. It then sees t + 1, or as its last state -(t + 1)."""
    rows.state[:], rows.final["state"][:] = tick + 1, -(tick + 1)
    for row, (reward, end, due) in enumerate(events):
        rows.reward[row], rows.due[row] = reward, due
        rows.terminated[row], rows.truncated[row] = end == "terminated", end == "truncated"


def assemble(script):
    rows = make_rows(len(script[0]))
    assembler, found = Assembler(rows), []
    for tick, events in enumerate(script):
        rows.action[:] = tick
        assembler.open()
        apply(rows, tick, events)
        if columns := assembler.close(tick):
            names = "row", "state", "action", "reward", "next_state", "terminated", "truncated"
            found += zip(*(columns[name].ravel().tolist() for name in names), strict=True)
    episodes = assembler.take_episodes() or {"row": [], "length": [], "total_reward": []}
    return found, list(zip(episodes["row"], episodes["length"], episodes["total_reward"], strict=True))


def one_row_at_a_time(script):
    transitions, episodes = [], []
    for row in range(len(script[0])):
        due, acted, earned, length, total = True, None, 0, 0, 0
        for tick, events in enumerate(script):
            if due:
                acted, earned, length = tick, 0, length + 1
            reward, end, due = events[row]
            earned, total = earned + reward, total + reward
            if acted is not None and (due or end):
                following = -(tick + 1) if end else tick + 1
                transitions.append((row, acted, acted, earned, following, end == "terminated", end == "truncated"))
                acted = None
            if end:
                episodes.append((row, length, total))
                length = total = 0
    return transitions, episodes


@given(SCRIPTS)
def test_any_script_gives_what_each_row_would_alone(script):
    for found, expected in zip(assemble(script), one_row_at_a_time(script), strict=True):
        assert sorted(found, key=lambda entry: entry[0]) == expected


def test_a_reward_earned_on_the_opponents_turn_is_credited():
    a_waits_b_moves = (0, None, False), (0, None, True)
    b_wins = (-1, "terminated", False), (1, "terminated", False)
    transitions, episodes = assemble([a_waits_b_moves, b_wins])
    assert [entry for entry in transitions if entry[0] == 0] == [(0, 0, 0, -1, -2, True, False)]
    assert [total for _, _, total in episodes] == [-1, 1]


@given(SCRIPTS, st.integers(2, 4))
def test_a_stack_holds_the_latest_states_of_its_own_episode(script, frames):
    rows = make_rows(len(script[0]))
    stack = FrameStack(rows, frames)
    stack.reset()
    histories = [[0] * frames for _ in script[0]]
    for tick, events in enumerate(script):
        apply(rows, tick, events)
        stack.step()
        for row, (_, end, due) in enumerate(events):
            if end and histories[row]:
                assert stack.rows.final["state"][row, :, 0].tolist() == [*histories[row][1 - frames :], -(tick + 1)]
            if end:
                histories[row] = []
            if due:
                histories[row] += [tick + 1] * (1 if histories[row] else frames)
                assert stack.rows.state[row, :, 0].tolist() == histories[row][-frames:]
