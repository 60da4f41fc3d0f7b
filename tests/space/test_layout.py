import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slm_lab
from slm_lab.space.layout import BodySettings
from tests.support import blocks, play

COUNTS = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def resolve(agents, envs, **block):
    counts = BodySettings.parse(block).counts(agents, envs)
    return [(a, e, b) for (a, e), count in counts.items() for b in range(count)]


@given(st.integers(1, 4), COUNTS)
def test_outer_fills_every_pair(agents, counts):
    bodies = resolve(agents, len(counts), num=counts)
    assert bodies == sorted(set(bodies))
    assert len(bodies) == agents * sum(counts)
    assert all(a < agents and b < counts[e] for a, e, b in bodies)


@given(COUNTS)
def test_inner_is_the_diagonal_of_outer(counts):
    size = len(counts)
    assert resolve(size, size, product="inner", num=counts) == [
        body for body in resolve(size, size, num=counts) if body[0] == body[1]
    ]


@given(st.integers(1, 3), COUNTS, st.randoms())
def test_custom_takes_a_layout_in_any_order_but_none_with_a_gap_or_a_double(agents, counts, random):
    bodies = resolve(agents, len(counts), num=counts)
    shuffled = random.sample(bodies, len(bodies))
    assert resolve(agents, len(counts), product="custom", num=shuffled) == bodies
    a, e, _ = shuffled[0]
    for extra, problem in [
        (shuffled[0], "more than once"),
        ((a, e, counts[e] + 1), "skips"),
        ((agents, e, 0), "lacks"),
    ]:
        with pytest.raises(slm_lab.SpecError, match=problem):
            resolve(agents, len(counts), product="custom", num=[*shuffled, extra])


@pytest.mark.parametrize(
    ("block", "problem"),
    [
        ({"product": "inner"}, "as many agents as environments"),
        ({"num": [1, 1, 1]}, "3 counts for 2 environments"),
        ({"num": 0}, "a count of 1 or more"),
        ({"num": 10**9}, "over the limit"),
        ({"product": "custom", "num": [[0, 0, 0]]}, "environment 1 has no body"),
        ({"product": "custom"}, "go together"),
    ],
)
def test_refusals(block, problem):
    with pytest.raises(slm_lab.SpecError, match=problem):
        resolve(1, 2, **block)


def test_volumes_are_live_views_with_nan_only_where_there_is_no_body():
    spec = blocks(frames=12, num_envs=2, body={"num": [1, 2]})
    space = play(spec | {"env": [spec["env"]] * 2}, frames=4).aeb_space
    assert space.body_space.data.shape == (1, 2, 2)
    assert np.isnan(space.state.data[0, 0, 1])
    assert [index for index, _ in slm_lab.ndenumerate_nonan(space.body_space.data)] == [(0, 0, 0), (0, 1, 0), (0, 1, 1)]
    assert space.state.for_env(1)[0, 1].tolist() == [[2], [2]]
    space.groups[1].rows.reward[2:] = np.nan
    assert len(slm_lab.nanflatten(space.reward.data)) == 3
    assert np.isnan(space.reward.for_agent(0)[1, 1]).all()
    with pytest.raises(IndexError, match="no body"):
        space.action[0, 0, 1] = 1
