"""Telling when an agent is not learning, with the likely cause and the key to try."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from slm_lab.env.base import ENV_KINDS
from slm_lab.experiment.session.parts import SessionParts
from slm_lab.space.logs import GroupLog
from slm_lab.spec.errors import MachineError
from slm_lab.spec.given import plain_name

log = logging.getLogger(__name__)

_PATIENCE = 0.3  # of the budget, before anything is said
_FEWEST_EPISODES, _FEWEST_FRAMES = 10, 1000


class Performance(NamedTuple):
    """How a group of bodies has done. Returns are means over its bodies."""

    first: float  # the return of its first training episodes
    recent: np.ndarray  # those of its latest ones
    greedy: float  # that of its latest evaluation
    greedy_error: float  # the standard error of that
    has_collapsed: bool  # its policy has next to no entropy left


def diagnose(record: Performance, random_return: Callable[[], float]) -> tuple[str, str] | None:
    """The kind of trouble, and a sentence on it. `random_return` is called only where the record gives cause."""
    training = float(record.recent.mean())
    spread = float(record.recent.std())
    error = math.hypot(record.greedy_error, spread / math.sqrt(len(record.recent)))
    gain = training - record.first
    if gain > 3 * error and training - record.greedy > max(gain / 2, 3 * error):
        return "greedy_below_training", (
            f"its greedy play scores {record.greedy:,.4g}, far below the {training:,.4g} of training. It may need its "
            "randomness to get on, as where observations hide the state. Try env.frame_op_len, a RecurrentNet, or a "
            "larger env.max_frame."
        )
    best = max(training, record.greedy)
    if best > record.first + 2 * error + spread or not best <= (random := random_return()) + 2 * error:
        return None
    if not spread and training == record.first:
        return "no_reward", (
            f"it has seen no reward to learn from: every episode returns {training:,.4g}. Check the reward, shape it, "
            "or explore more, with agent.bonus RND, a higher algorithm.noise_color or a larger env.max_frame."
        )
    if record.has_collapsed:
        return "entropy_collapsed", (
            f"its entropy has collapsed, at a return of {best:,.4g} where random play gets {random:,.4g}. Try a lower "
            "net.optim_spec.lr, or a higher algorithm.entropy_coef_spec."
        )
    return "no_better_than_random", (
        f"it is no better than random play, with {best:,.4g} against {random:,.4g}. Check that the observations show "
        "what the reward depends on. Then try a larger env.max_frame, or another net.optim_spec.lr."
    )


class Diagnoses:
    """What holds at a session's latest evaluation, as a sentence for each kind. It changes nothing in training."""

    def __init__(self, session: SessionParts) -> None:
        self._session = session
        self.texts: dict[str, str] = {}
        self._random: dict[int, dict[tuple[int, int], float]] = {}  # by `e`, and then by `a` and `b`

    def update(self, last: bool) -> None:
        session, texts = self._session, dict[str, str]()
        for group_log in session.aeb_space.logs:
            group = group_log.group
            is_time = last or group.clock.frame >= _PATIENCE * group.clock.max_frame
            has_played = group.clock.frame >= _FEWEST_FRAMES
            record = _record_of(group_log) if is_time and has_played and self._can_be_judged(group_log) else None
            if found := record and diagnose(record, partial(self._random_return, group_log)):
                kind, text = found
                agent, env = plain_name(session.spec.agent[group.a].name or ""), plain_name(group.env_name)
                texts.setdefault(kind, f"{agent} has trouble with {env}: {text}")
        self.texts = texts

    def _can_be_judged(self, group_log: GroupLog) -> bool:
        """Where the other seats learn too, a return says as much about them."""
        session, group = self._session, group_log.group
        env, agent = session.envs[group.e], session.spec.agent[group.a]
        if not (agent.learns and agent.net and session.algorithms[group.a].updates):
            return False
        if not ENV_KINDS.find(env.settings.kind).has_seats:
            return True
        if session.rules[group.e].lineups or agent.league:  # training and evaluation have different opponents
            return False
        rivals = [other for other in env.groups if other is not group and session.spec.agent[other.a].learns]
        returns = group_log.recent[~np.isnan(group_log.recent)]
        plays_itself = len(group.slots) > 1 and returns.any() and abs(returns.mean()) < 0.1 * abs(returns).mean()
        return not (rivals or plays_itself)

    def _random_return(self, group_log: GroupLog) -> float:
        """It is NaN where playing would disturb training, or fails."""
        session, group = self._session, group_log.group
        env = session.envs[group.e]
        if env.e not in self._random:
            self._random[env.e] = {}
            try:
                if not env.settings.exclusive:
                    rows = session.random_returns(env.e)
                    self._random[env.e] = {(a, b): mean for a, _, b, _, mean in rows}
            except Exception as error:
                if MachineError.behind(error):
                    raise
                log.debug("Random play could not be measured", exc_info=True)
        return float(np.mean([self._random[env.e].get((group.a, b), np.nan) for b in group.slots]))


def _record_of(group_log: GroupLog) -> Performance | None:
    """None until there are enough episodes to go by."""
    recent = group_log.recent[~np.isnan(group_log.recent)]
    returns = _series(group_log, "total_reward")
    if len(recent) < _FEWEST_EPISODES or not (returns and group_log.eval and group_log.eval[-1]["episodes"].all()):
        return None
    latest, entropy = group_log.eval[-1], _series(group_log, "entropy")
    error = float(np.mean(latest["total_reward_std"] / np.sqrt(latest["episodes"])))
    # A choice has no entropy below 0, and that of a continuous entry falls by 3 as its spread shrinks twentyfold.
    continuous = group_log.group.actions.continuous
    collapsed = bool(entropy) and (entropy[-1] < entropy[0] - 3 * continuous if continuous else entropy[-1] < 0.02)
    return Performance(returns[0], recent, float(latest["total_reward"].mean()), error, collapsed)


def _series(group_log: GroupLog, column: str) -> list[float]:
    """A column's mean over the bodies, at the first and the last log point that have it."""
    blocks = [block[column] for block in group_log.train if column in block and not np.isnan(block[column]).all()]
    return [float(np.nanmean(block)) for block in blocks[:1] + blocks[-1:]]
