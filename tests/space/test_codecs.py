import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from slm_lab import RunError, SpecError
from slm_lab.agent.normalize import StateReader
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec

LEAVES = st.sampled_from(
    [
        spaces.Box(-3, 5, (2, 3), np.float64),
        spaces.Box(0.1, 0.7, (), np.float32),
        spaces.Box(0, np.inf, (2,), np.float32),
        spaces.Box(-4, 4, (2,), np.int32),
        spaces.Box(0, 255, (3, 3), np.uint8),
        spaces.Discrete(4, start=-2),
        spaces.Discrete(3),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-1, 2]]),
        spaces.MultiBinary((2, 2)),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(SPACES, st.integers(0, 99))
def test_a_net_sees_each_part_as_gymnasium_flattens_it(space, seed):
    space.seed(seed)
    codec, observation = StateCodec(space), space.sample()
    states = np.ones((2, *codec.shape), codec.dtype)
    codec.check(observation)
    codec.write(states, 1, observation)
    features = StateReader(codec, normalize=False)(torch.tensor(states))[1].numpy()
    assert features.shape == (spaces.flatdim(space),)
    for part in codec.parts:
        value = observation
        for key in part.path:
            value = value[key]
        expected = spaces.flatten(part.space, value) / (255 if part.space.dtype == np.uint8 else 1)
        np.testing.assert_allclose(features[part.start : part.stop], expected, rtol=1e-6)


@given(SPACES, st.integers(0, 99))
def test_any_action_reaches_the_environment_inside_its_space(space, seed):
    codec, rng = ActionCodec(space), np.random.default_rng(seed)
    indices = rng.integers(0, codec.branches or 1, (3, len(codec.branches)))
    actions = np.hstack([indices, 3 * rng.standard_normal((3, codec.continuous))]).astype(codec.dtype)
    assert codec.invalid_rows(actions) is None
    assert all(space.contains(action) for action in codec.decode_rows(actions))


def test_bounded_entries_run_from_minus_one_to_one_and_others_get_no_invented_bounds():
    huge = np.finfo(np.float32).max
    codec = ActionCodec(spaces.Box(np.float32([10, -np.inf, 0, -huge]), np.float32([14, np.inf, np.inf, huge])))
    assert codec.decode_rows(np.float32([[0.5, 300, -2, 7]]))[0].tolist() == [13, 300, 0, 7]


def test_bad_observations_are_named():
    with pytest.raises(RunError, match=r"shape \(1,\), but its space is Box"):
        StateCodec(spaces.Box(0, 1, (3,))).check(np.zeros(1))
    with pytest.raises(RunError, match=r"entry 0 of the observation is 0\.5, but its space is uint8"):
        StateCodec(spaces.Box(0, 255, (2,), np.uint8)).check(np.array([0.5, 0.25]))
    with pytest.raises(RunError, match=r"observation\['cell'\] is -1, outside"):
        StateCodec(spaces.Dict(cell=spaces.Discrete(3))).write(np.zeros((1, 3), np.float32), 0, {"cell": -1})
    with pytest.raises(SpecError, match="has a Text"):
        StateCodec(spaces.Tuple([spaces.Text(5)]))
