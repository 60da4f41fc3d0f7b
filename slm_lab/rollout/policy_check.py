"""Checking that a saved policy acts as the agent that it was saved from."""

import copy

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.start import pick_bodies
from slm_lab.rollout.policy import Policy
from slm_lab.rollout.saved_agent import pack_agent, stand_in, unpack_agent
from slm_lab.space.seeds import seeded_globals
from slm_lab.spec.errors import RunError
from slm_lab.storage.state import capture

_OBSERVATIONS = 32
_TOLERANCE = 0.01  # in an action's entry
_MOST_DIFFERENT_ON_GPU = 3  # which rounds in another way, and so may break a tie in another


def require_faithful_policy(algorithm: Algorithm, on_gpu: bool) -> None:
    """For an agent with a user's code, whose state may lie where saving does not look. It tries the first body."""
    if not (users_state := algorithm.learner_of(algorithm.context.groups[0])[1].users_state):
        return
    before = users_state.get_state()
    saved = copy.deepcopy(capture(pack_agent(algorithm)))
    packed, index = pick_bodies(saved, None, None)[0]
    try:
        expected = _actions(Policy(saved, packed, index, algorithm))
    except Exception:  # its code need not cope with observations that the environment never gives
        return
    finally:
        users_state.set_state(before)
    rebuilt = unpack_agent(saved, stand_in(saved["a"], packed, [packed["slots"][index]]))
    found = _actions(Policy(saved, packed, index, rebuilt))
    different = int((np.abs(found - expected) > _TOLERANCE).any(1).sum())
    if different > on_gpu * _MOST_DIFFERENT_ON_GPU:
        raise RunError(
            f"the saved policy of {saved['settings']['name']} does not act as the trained one does, on {different} of "
            f"{_OBSERVATIONS} observations. Does it read a `transient` attribute, its memory, or `self.progress`? Keep "
            "what it acts on in an attribute of the algorithm or of a net."
        )


def _actions(policy: Policy) -> np.ndarray:
    space, actions = copy.deepcopy(policy.observation_space), []
    space.seed(0)
    mask = np.ones(sum(policy.group.actions.branches), np.int8)
    with seeded_globals(0):
        for _ in range(_OBSERVATIONS):
            policy.act(space.sample(), mask=mask)
            actions.append(policy.group.rows.action[0].astype(float))
    return np.array(actions)
