import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.gymnasium.wrappers import FrameSkip
from slm_lab.spec.errors import SpecError

FRAMES = [[5, 5], [9, 2], [250, 0], [1, 1], [7, 8], [3, 9]]


class Film(gymnasium.Env):
    """Shows FRAMES in one reused array, and pays each action's number."""

    action_space = spaces.Discrete(3)

    def __init__(self, dtype=np.uint8):
        self.observation_space, self.frame = spaces.Box(0, 255, (2,), dtype), np.zeros(2, dtype)

    def reset(self, *, seed=None, options=None):
        self.t, self.frame[:] = 0, FRAMES[0]
        return self.frame, {}

    def step(self, action):
        self.t += 1
        self.frame[:] = FRAMES[self.t]
        return self.frame, action, self.t == 5, False, {"t": self.t}


@pytest.mark.parametrize(
    ("aggregate", "dtype", "expected"),
    [
        ("last", np.uint8, [[5, 5], [1, 1], [3, 9]]),
        ("first", np.uint8, [[5, 5], [9, 2], [7, 8]]),
        ("max", np.uint8, [[5, 5], [250, 2], [7, 9]]),
        ("avg", np.uint8, [[5, 5], [87, 1], [5, 8]]),
        ("avg", np.float64, [[5, 5], [260 / 3, 1], [5, 8.5]]),
        ("new", np.uint8, [[0, 0], [4, 0], [2, 3]]),
        ("new", np.float32, [[0, 0], [4, -3], [2, 3]]),
    ],
)
def test_frames_are_aggregated_up_to_the_episodes_end(aggregate, dtype, expected):
    env = FrameSkip(Film(dtype), 3, aggregate=aggregate)
    frames = [env.reset()[0].copy(), env.step(0)[0].copy(), env.step(0)[0].copy()]
    assert [frame.tolist() for frame in frames] == expected
    assert all(frame.dtype == dtype and env.observation_space.contains(frame) for frame in frames)


@pytest.mark.parametrize(("fill", "rewards"), [("repeat", (6, 4)), ("noop", (2, 2))])
def test_a_spec_can_name_it(fill, rewards):
    wrapper = {"name": "slm_lab.env.gymnasium.wrappers:FrameSkip", "skip": 3, "fill": fill}
    env = Factory(GymnasiumSettings.parse({"name": f"{__name__}:Film", "max_frame": 9, "wrappers": [wrapper]}))()
    env.reset()
    assert env.step(2)[1:] == (rewards[0], False, False, {"t": 3})
    assert env.step(2)[1:] == (rewards[1], True, False, {"t": 5})


def test_bad_arguments():
    odd = Film()
    odd.action_space, odd.observation_space = spaces.Discrete(2, start=1), spaces.Discrete(9)
    for keys, message in [
        ({"skip": 0}, "skip: should be a whole number"),
        ({"aggregate": "mean"}, "aggregate: unknown value"),
        ({"fill": "no-op"}, 'Did you mean "noop"'),
        ({"fill": "noop"}, "a no-op is action 0"),
        ({"aggregate": "max"}, "needs a Box observation"),
    ]:
        with pytest.raises(SpecError, match=message):
            FrameSkip(odd, **{"skip": 2, **keys})


def test_atari_fetches_only_the_screens_that_are_used(monkeypatch):
    ale_py = pytest.importorskip("ale_py")
    fetch, fetched = ale_py.AtariEnv._get_obs, []
    monkeypatch.setattr(ale_py.AtariEnv, "_get_obs", lambda game: fetched.append(game) or fetch(game))
    game = gymnasium.make("ALE/Qbert-v5", disable_env_checker=True)
    for aggregate, used in [("last", 1), ("new", 1), ("max", 6)]:
        played = []
        for inner, count in ((game, used), (gymnasium.Wrapper(game), 6)):  # another wrapper might read them all
            env = FrameSkip(inner, 6, "noop", aggregate)
            env.reset(seed=0)
            fetched.clear()
            played.append([env.step(3)[:4] for _ in range(12)])
            assert len(fetched) == 12 * count
        np.testing.assert_equal(*played)


@pytest.mark.parametrize("preprocess", [{}, {"preprocess": "none"}])
def test_max_t_counts_its_steps_on_atari(preprocess):
    pytest.importorskip("ale_py")
    wrappers = [{"name": "slm_lab.env.gymnasium.wrappers:FrameSkip", "skip": 3}]
    block = {"name": "ALE/Qbert-v5", "max_frame": 9, "max_t": 20, "wrappers": wrappers}
    with Factory(GymnasiumSettings.parse(block | preprocess))() as env:
        env.reset(seed=0)
        assert [bool(env.step(0)[3]) for _ in range(20)] == [False] * 19 + [True]
