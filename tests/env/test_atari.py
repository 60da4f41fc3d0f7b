import numpy as np
import pytest

from slm_lab import SpecError
from tests.support import algorithm_of, blocks, play, session_of


@pytest.mark.parametrize(
    "keys",
    [
        {"env": "ALE/Pong-v5"},
        {"env": "PongNoFrameskip-v4"},
        {"env": "ALE/Pong-v5", "wrappers": ["RecordEpisodeStatistics"]},
    ],
)
def test_standard_preprocessing_gives_four_grey_frames_and_a_convolutional_net(keys):
    spec = blocks(frames=8, **keys)
    spec["agent"] = {"algorithm": {"name": "PPO", "time_horizon": 8, "training_epoch": 1}}
    session = play(spec)
    state = session.aeb_space.groups[0].rows.state
    assert (state.squeeze().shape, state.dtype) == ((4, 84, 84), np.uint8)
    assert (session.spec.agent[0].net.type, session.meta.eval_max_t) == ("ConvNet", 27_000)
    assert sum(p.numel() for p in algorithm_of(session).parameters()) == 1_687_719  # the Nature CNN, with two heads


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_a_step_is_four_emulator_frames(name):
    session = play(
        blocks(env=name, frames=20, max_t=10, info_keys=["episode_frame_number"], noop_max=0, use_fire_reset=False), 5
    )
    assert session.aeb_space.groups[0].rows.info.tolist() == [[20]]


def test_lost_lives_and_clipping_shape_learning_but_not_scores():
    agent = {"algorithm": {"training_start_step": 10**6}}
    session = play(blocks("DQN", "ALE/SpaceInvaders-v5", 1500, agent=agent))
    first = {name: column[0] for name, column in session.aeb_space.groups[0].assembler.take_episodes().items()}
    game = algorithm_of(session).memory.read(np.arange(int(first["length"])))
    assert game["terminated"].sum() == 3
    assert set(game["reward"]) == {0, 1}
    assert first["total_reward"] >= 5 * game["reward"].sum()


def test_no_preprocessing_gives_the_emulators_own_screen():
    session = play(blocks(env="ALE/Pong-v5", frames=2, preprocess="none"))
    assert session.aeb_space.groups[0].rows.state.shape == (1, 210, 160, 3)
    assert session.spec.env[0].reward_scale is None


def test_arguments_that_would_change_the_scores_are_refused():
    with pytest.raises(SpecError, match=r"Use env\.reward_scale"):
        session_of(blocks(env="ALE/Pong-v5", reward_clipping=True))


def test_a_policy_that_never_fires_still_finishes_breakout():
    episodes = (
        session_of(blocks("tests.components:Recorder", "BreakoutNoFrameskip-v4", meta={"eval_episodes": 1}))
        .evaluators[0]
        .run(0)
    )
    assert episodes["terminated"].all()
    assert episodes["length"] < 1000


@pytest.mark.parametrize("wrappers", [[], ["RecordEpisodeStatistics"]], ids=["vector", "single copies"])
def test_info_keys_are_those_of_a_games_last_step_and_change_no_game(wrappers):
    def episodes(**keys):
        session = play(blocks(env="ALE/Breakout-v5", frames=500, num_envs=2, wrappers=wrappers, **keys))
        return session.aeb_space.logs[0].take_episodes()

    plain, informed = episodes(), episodes(info_keys=["lives"])
    assert informed["lives"].tolist() == [0] * len(plain["length"])
    assert informed["length"].tolist() == plain["length"].tolist()
