import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from slm_lab import SpecError
from slm_lab.agent.memory.prioritized import find_leaves, set_leaves
from slm_lab.storage.state import capture
from tests.envs import Counter
from tests.support import algorithm_of, blocks, play, session_of

NEVER = {"training_start_step": 10**9}


class Wide(Counter):
    """Large enough for its frames to be stored once."""

    observation_space = spaces.Box(0, 255, (84, 84), np.uint8)

    def observe(self):
        return np.full((84, 84), self.t, np.uint8)


class Camera(Counter):
    observation_space = spaces.Dict(image=Wide.observation_space, speed=spaces.Box(0, 9, (2,), np.float64))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.5 if self.t > 1 else 0, *rest

    def observe(self):
        return {"image": Wide.observe(self), "speed": np.full(2, self.t, np.float64)}


def local(spec, env):
    return spec | {"env": spec["env"] | {"name": f"tests.agent.test_memories:{env}"}}


def replay_after(frames, memory, algorithm=None, **keys):
    spec = blocks("DQN", frames=frames, agent={"algorithm": NEVER | (algorithm or {}), "memory": memory}, **keys)
    return algorithm_of(play(spec)).memory


def test_the_last_observation_survives_a_reset_and_a_wrap_around():
    memory = replay_after(50, {"max_size": 7, "batch_size": 7}, truncate=True)
    kept = memory.read(np.arange(7))
    assert len(memory) == 7
    assert (kept["next_state"] == kept["state"] + 1).all()
    assert kept["truncated"].any()


def test_combined_replay_always_has_the_newest():
    memory = replay_after(40, {"max_size": 16, "batch_size": 2, "use_cer": True}, length=99)
    assert {memory.sample()["state"][-1, 0] for _ in range(20)} == {39}


def test_n_step_windows_stop_at_the_episodes_end_and_at_the_present():
    memory = replay_after(
        12, {"batch_size": 1}, {"num_step_returns": 3, "gamma": 0.5}, length=4, truncate=True, num_envs=2
    )
    row = memory.read(np.arange(0, 12, 2))
    assert row["reward"].tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1]
    assert row["discount"].tolist() == [0.125, 0.125, 0.25, 0.5, 0.25, 0.5]
    assert row["next_state"].ravel().tolist() == [3, 4, 4, 4, 2, 2]
    assert not row["terminated"].any()


@given(
    ticks=st.lists(st.dictionaries(st.integers(0, 2), st.booleans(), min_size=1), min_size=1, max_size=30),
    capacity=st.integers(3, 12),
    frames=st.sampled_from([1, 4]),
)
def test_frames_stored_once_read_back_as_they_were_added(ticks, capacity, frames):
    """Each tick maps the rows that have a transition to whether it ends their episode."""
    agent = {"memory": {"max_size": capacity, "batch_size": 1}, "net": {"hid_layers": []}}
    memory = algorithm_of(session_of(local(blocks("DQN", num_envs=3, frame_op_len=frames, agent=agent), "Wide"))).memory
    labels, stacks, added = iter(range(256)), {}, []
    for tick in ticks:
        for row, ended in tick.items():
            before = stacks.pop(row, None) or [next(labels)] * frames
            added.append((before, [*before[1:], next(labels)]))
            stacks |= {} if ended else {row: added[-1][1]}
        state, next_state = np.repeat(np.uint8(added[-len(tick) :]), 84 * 84, axis=2).swapaxes(0, 1)
        ends = np.array(list(tick.values()))
        memory.add(
            {
                "row": np.array(list(tick)),
                "state": state,
                "next_state": next_state,
                "terminated": ends,
                "truncated": ends,
            }
        )
        read = memory.read(np.arange(len(added))[-capacity:] % capacity)
        found = np.stack([read[name].reshape(len(memory), frames, -1)[:, :, -1] for name in ("state", "next_state")], 1)
        assert found.tolist() == [list(pair) for pair in added[-capacity:]]


def test_images_stay_bytes_and_are_stored_once_and_rewards_keep_their_fraction():
    agent = {"algorithm": {"training_start_step": 990}, "net": {"hid_layers": [4]}}
    algorithm = algorithm_of(play(local(blocks("DQN", frames=1000, length=250, frame_op_len=4, agent=agent), "Camera")))
    state = capture(algorithm.memory)
    frames = state["frames"]
    assert 7.056e6 < frames["frames"].filled.nbytes + sum(heads.nbytes for _, heads in frames["heads"]) < 7.2e6
    assert state["columns"]["reward"].filled[:2].tolist() == [0, 0.5]
    assert algorithm.updates == 3


def test_a_replay_that_cannot_fit_is_refused():
    with pytest.raises(SpecError, match=r"memory\.max_size: 1,000,000,000,000 transitions need"):
        session_of(blocks("DQN", frames=10**12, agent={"memory": {"max_size": 1e12}}))


@given(st.lists(st.floats(0, 100), min_size=1, max_size=16).filter(any), st.floats(0, 1))
def test_the_sum_tree_finds_the_slot_that_holds_a_fraction(priorities, fraction):
    tree = np.zeros(32)
    set_leaves(tree, np.arange(len(priorities)), np.array(priorities))
    slot, target = find_leaves(tree, np.array([fraction]))[0], fraction * sum(priorities)
    assert priorities[slot] > 0
    assert sum(priorities[:slot]) - 1e-9 <= target <= sum(priorities[: slot + 1]) + 1e-9


def test_priorities_set_the_chances_and_weights_undo_them():
    block = {"name": "PrioritizedReplay", "batch_size": 4, "alpha": 0.5, "epsilon": 0, "beta_spec": 1}
    memory = replay_after(4, block, length=9)
    first = memory.sample()["state"].ravel()
    assert sorted(first) == [0, 1, 2, 3]  # all new, so equally likely
    memory.take_errors((first + 1) ** 2)
    batches = [memory.sample() for _ in range(2000)]
    drawn = np.concatenate([batch["state"].ravel() for batch in batches]).astype(int)
    assert np.bincount(drawn) / len(drawn) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
    priority = batches[0]["state"].ravel() + 1
    assert batches[0]["weight"] == pytest.approx(priority.min() / priority)


def test_rollouts_are_sorted_by_row_and_cut_where_a_sequence_breaks():
    spec = blocks("PPO", frames=8, num_envs=2, agent={"algorithm": {"time_horizon": 100}})
    rollout = algorithm_of(play(spec)).memory.sample()
    assert rollout["state"].ravel().tolist() == [0, 1, 2, 0] * 2
    assert rollout["cut"].tolist() == [False, False, True, True] * 2


def test_an_episodic_memory_keeps_open_episodes_back():
    memory = algorithm_of(play(blocks("Reinforce", frames=8, num_envs=2))).memory
    assert memory.sample()["state"].ravel().tolist() == [0, 1, 2] * 2
    assert len(memory) == 2
