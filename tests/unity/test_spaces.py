"""Observations, actions and masks, scripted and from Unity's own recordings."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

from slm_lab.env.unity.behaviour import Behaviour, describe, picture
from slm_lab.env.unity.demo import read_demo
from tests.support import ROOT
from tests.unity import scenes
from tests.unity.support import spec_of, started, transitions

DEMOS = ROOT.parent / "shared" / "samples" / "unity-demos"


def seeing(*observations):
    agent = scenes.AgentInfoProto(observations=observations)
    return Behaviour(**describe(scenes.behaviour("One", continuous=1), agent)), agent


@pytest.mark.parametrize("png", [True, False])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("shape", [(5, 8, 3), (5, 8, 1), (5, 8, 7), (3, 3, 3)])
def test_images_keep_the_layout_that_the_player_declares(shape, first, png):
    behaviour, agent = seeing(scenes.camera(*shape, first, png))
    (state,) = behaviour.read([agent])["state"]
    pixels = scenes.picture(*shape)
    expected = pixels.transpose(2, 0, 1) if first else pixels
    assert state.dtype == (np.uint8 if png else np.float32)
    np.testing.assert_array_equal(state, expected if png else (expected / 255).astype(np.float32))
    np.testing.assert_array_equal(picture(agent), None if shape[2] > 3 else np.broadcast_to(pixels, (*shape[:2], 3)))


def test_continuous_actions_are_clipped():
    behaviour, _ = seeing(scenes.vector([0]))
    assert behaviour.split(np.array([[9.0], [-0.5]]))[0].tolist() == [[1], [-0.5]]


def test_several_observations_in_a_message_over_4_mib(stage, caplog):
    cameras = [{"height": 620, "width": 600, "channels": 3, "png": False}]
    cameras.append({"height": 4, "width": 6, "channels": 3, "first": True})
    with started(spec_of(stage.script([[{"id": 7, "cameras": cameras}], []]))) as session:
        (group,) = session.aeb_space.groups
        floats = group.states.float_entries(group.rows.state)[0]
        assert [box.shape for box in group.states.space] == [(620, 600, 3), (3, 4, 6), (2,)]
        assert floats.nbytes > 4 * 2**20
        np.testing.assert_allclose(floats[:-2], scenes.picture(620, 600, 3).ravel() / 255, rtol=1e-6)
        assert floats[-2:].tolist() == [7, 0]
        np.testing.assert_array_equal(group.rows.state[0, -72:], scenes.picture(4, 6, 3).transpose(2, 0, 1).ravel())
    assert 'they are blank without "graphics": true' in caplog.text


def test_hybrid_actions_reach_the_agent_that_asked_and_obey_its_mask(stage):
    masks = {1: [True, False, True, True, False], 2: [False, True, True, False, True], 3: []}
    script = [[{"id": id, "action_mask": masks[id]} for id in np.roll([1, 2, 3], t).tolist()] for t in range(40)]
    env = stage.script(script, {"One": {"continuous": 2, "branches": [3, 2]}})
    with started(spec_of(env, "PPO")) as session:
        steps = transitions(session)
        assert session.aeb_space.groups[0].actions.space == spaces.Tuple(
            [spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (2,))]
        )
    received = {
        (id, step["step"] - 1): action for step in stage.players()[-1]["steps"] for id, *action in step["actions"]
    }
    assert len(steps) == len(received) == 3 * 39
    for step in steps:
        assert received[tuple(step["state"])] == [*step["action"][:2], *step["action"][2:].clip(-1, 1)]
    chosen = {id: {tuple(action[:2]) for (own, _), action in received.items() if own == id} for id in masks}
    assert (chosen[1], chosen[2]) == ({(1, 1)}, {(0, 0)})
    assert len(chosen[3]) > 2


@pytest.mark.skipif(not DEMOS.exists(), reason="Unity's recordings are not beside this checkout")
@pytest.mark.parametrize(
    ("file", "records", "shapes", "branches", "continuous"),
    [
        ("Expert3DBall", 549, [(8,)], (), 2),
        ("ExpertBasic", 73, [(20,)], (3,), 0),
        ("ExpertFood", 3733, [(49,), (4,)], (3, 3, 3, 2), 0),
        ("ExpertGrid", 53, [(64, 84, 3)], (5,), 0),
    ],
)
def test_real_recordings(stage, file, records, shapes, branches, continuous):
    """Each of these is of one agent at a time, so each record after the first of an episode closes a transition."""
    path = DEMOS / f"{file}.demo"
    agents = [step.agent_info for step in read_demo(path)[1]]
    with started(spec_of(stage.env("Replay", "--source", path, max_frame=records - 1, graphics=True))) as session:
        steps = transitions(session)
        (group,) = session.aeb_space.groups
    assert [part.shape for part in group.states.parts] == shapes
    assert (len(agents), group.actions.branches, group.actions.continuous) == (records, branches, continuous)
    pairs = [(before, after) for before, after in itertools.pairwise(agents) if not before.done]
    assert len(steps) == len(pairs) > records / 2
    for step, (before, after) in zip(steps, pairs, strict=True):
        for state, agent in (step["state"], before), (step["next_state"], after):
            assert state.ravel().tolist() == [value for seen in agent.observations for value in seen.float_data.data]
        assert (step["reward"], step["terminated"] or step["truncated"]) == (after.reward, after.done)
        assert step["truncated"] == after.max_step_reached
        if before.action_mask:
            assert (~step["mask"]).tolist() == before.action_mask
