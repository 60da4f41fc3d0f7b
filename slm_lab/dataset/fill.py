"""Filling a replay memory from recordings."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.recorded.recording import Recording, Steps
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import RunError, SpecError

log = logging.getLogger(__name__)


def check_fit(algorithm: Algorithm, recordings: Sequence[Recording]) -> None:
    if not isinstance(algorithm, Learner):
        raise SpecError("a dataset fills one memory, so the agent's bodies need equal spaces and shared weights")
    for recording in recordings:
        recording.require_spaces(algorithm.context.groups[0])
    steps, room = (
        sum(recording.steps for recording in recordings),
        getattr(algorithm.memory.settings, "max_size", math.inf),
    )
    if steps > room:
        raise SpecError(f"has {steps:,} transitions, and max_size is {room:,}. Raise max_size, or some would be lost.")


def fill(learner: Learner, recordings: Sequence[Recording]) -> None:
    """Hand over every transition as if the learner's first row had made it, before it has made any."""
    group, size = learner.context.groups[0], learner.trainer.largest_block()
    env = learner.context.envs[group.e]
    seat_ids = group.env.seating.seat_ids.get(group.a, ()) if group.seats else ()
    for recording in recordings:
        log.info("Reading %s steps from %s", f"{recording.steps:,}", recording.path)
        for number, steps in enumerate(recording.episodes(group.states, group.actions, seat_ids)):
            if problem := _problem(steps, group):
                raise RunError(f"episode {number} of {recording.path} has {problem}")
            transitions = _transitions(steps, group)
            if (
                steps.lives is not None
                and isinstance(env, GymnasiumSettings)
                and env.life_loss_info
                and env.is_standard_atari()
            ):
                transitions["terminated"] |= np.diff(steps.lives) < 0
            for start in range(0, len(steps.rewards), size):
                learner.trainer.take(
                    group.e, {name: column[start : start + size] for name, column in transitions.items()}
                )
    learner.progress.transitions = 0


def _problem(steps: Steps, group: Group) -> str | None:
    if not all(np.isfinite(values).all() for values in (group.states.float_entries(steps.states), steps.rewards)):
        return "a NaN or an infinity"
    if group.actions.invalid_rows(steps.actions) is not None:
        return f"an action that is not of {group.actions.space}"
    branches = group.actions.branches
    chosen = steps.actions[:, : len(branches)].astype(int) + np.cumsum([0, *branches])[:-1]
    if steps.masks is not None and not np.take_along_axis(steps.masks[:-1], chosen, 1).all():
        return "an action that its own mask forbids"
    return None


def _transitions(steps: Steps, group: Group) -> Columns:
    count, frames = len(steps.rewards), group.states.frames
    percept = {"state": steps.states}
    if frames > 1:  # an episode starts with its first state repeated
        percept["state"] = steps.states[np.maximum(np.arange(count + 1)[:, None] + np.arange(1 - frames, 1), 0)]
    if "mask" in group.rows.percept:
        percept["mask"] = (
            np.ones((count + 1, sum(group.actions.branches)), bool) if steps.masks is None else steps.masks
        )
    last = np.arange(count) == count - 1
    return {
        **{name: column[:-1] for name, column in percept.items()},
        **{f"next_{name}": column[1:] for name, column in percept.items()},
        "action": steps.actions,
        "reward": steps.rewards.astype(np.float64),
        "terminated": last & steps.terminated,
        "truncated": last & (not steps.terminated),
        "row": np.zeros(count, np.intp),
    }
