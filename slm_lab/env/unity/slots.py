"""Which body each of a behaviour's agents has, as they come and go."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slm_lab.env.unity.behaviour import Behaviour
from slm_lab.env.unity.settings import UnitySettings
from slm_lab.space.group import Group
from slm_lab.space.roster import Roster
from slm_lab.space.rows import Columns, Rows
from slm_lab.spec.errors import RunError

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Episode:
    """An agent's open episode. Times are counted in steps of its player."""

    id: int
    group: Group
    rows: Rows  # the group's, before any frame stacking
    row: int
    began: int
    heard: int
    opening_reward: float  # what came with its first observation, before any action


class AgentSlots:
    """The agents of one behaviour, in all copies. `grow(count)` is to add at least that many bodies, by `add`."""

    def __init__(self, behaviour: Behaviour, settings: UnitySettings, copies: int, grow: Callable[[int], None]) -> None:
        self.behaviour, self._settings, self._grow = behaviour, settings, grow
        self.bodies: list[tuple[Group, Rows, int]] = []  # each with its first row
        self._blocks: list[Rows] = []
        self._rosters = [Roster() for _ in range(copies)]  # ids are each player's own
        self._open: list[dict[int, _Episode]] = [{} for _ in range(copies)]  # by id, oldest first
        self._asking: list[list[_Episode]] = [[] for _ in range(copies)]
        self._told_of_absence = False

    def add(self, group: Group, rows: Rows) -> None:
        self._blocks.append(rows)
        self.bodies += [(group, rows, row) for row in range(0, len(rows), group.copies)]
        for roster in self._rosters:
            roster.size = len(self.bodies)

    def forget(self) -> None:
        """Free every body, for a fresh start."""
        for roster, episodes, asking in zip(self._rosters, self._open, self._asking, strict=True):
            roster.forget()
            episodes.clear()
            asking.clear()
        self.lower_flags()

    def lower_flags(self) -> None:
        for rows in self._blocks:
            rows.flags[...] = rows.reward[...] = False

    def actions(self, copy: int, now: int) -> np.ndarray | None:
        """The actions of the agents that asked for one on step `now`, in the order in which they asked."""
        asking, self._asking[copy] = self._asking[copy], []
        for episode in asking:
            if episode.began == now:  # on that step, the row may still have been showing the end of another episode
                episode.group.assembler.total_reward[episode.row] += episode.opening_reward
        return np.array([episode.rows.action[episode.row] for episode in asking]) if asking else None

    def take(self, copy: int, agents: Sequence[Any], now: int) -> None:
        """Write one step's messages into the rows. An id may end one episode and begin another in it."""
        episodes, percepts = self._open[copy], self.behaviour.read(agents)
        deciding = []
        for index, agent in enumerate(agents):
            if not agent.done:
                deciding.append((index, agent))
            elif episode := episodes.get(agent.id):
                _copy_row(percepts, index, episode.rows.final, episode.row)
                episode.rows.reward[episode.row] += self._reward(agent)
                self._end(copy, episode, truncated=agent.max_step_reached)
        if arriving := {agent.id: agent for _, agent in deciding if agent.id not in episodes}:
            self._admit(copy, arriving, now)
        for index, agent in deciding:
            episode = episodes[agent.id]
            rows, row, episode.heard = episode.rows, episode.row, now
            _copy_row(percepts, index, rows.percept, row)
            rows.due[row] = True
            if episode.began != now:
                rows.reward[row] += self._reward(agent)
            self._asking[copy].append(episode)

    def drop_absent(self, copy: int, now: int) -> None:
        """Free the bodies of agents that have gone without a word."""
        limit, episodes = self._settings.max_absence, self._open[copy]
        if limit is None or len(self._asking[copy]) == len(episodes):
            return
        for episode in [episode for episode in episodes.values() if now - episode.heard >= limit]:
            self._cut_short(copy, episode)
            if not self._told_of_absence:
                self._told_of_absence = True
                log.warning(
                    "Agent %d of %s was silent for env.max_absence, %d steps, so its episode counts as truncated.",
                    *(episode.id, self.behaviour.name, limit),
                )

    def longest_episode(self, copy: int, now: int) -> int:
        return next((now - episode.began for episode in self._open[copy].values()), 0)

    def interrupt(self, copy: int, now: int) -> None:
        """Truncate the open episodes, before their player is reset. One in which nothing was done is forgotten."""
        for episode in list(self._open[copy].values()):
            episode.rows.due[episode.row] = False
            if episode.began == now:
                self._release(copy, episode)
            else:
                self._cut_short(copy, episode)
        self._asking[copy] = []

    def _admit(self, copy: int, arriving: dict[int, Any], now: int) -> None:
        """Ids that are back get their old bodies first. New ones take the rest, lowest first."""
        roster = self._rosters[copy]
        if (missing := len(roster.present) + len(arriving) - roster.size) > 0:
            self._grow(missing)
        for id in sorted(arriving, key=lambda id: (str(id) not in roster.resting, id)):
            group, rows, first_row = self.bodies[roster.enter(str(id))[0]]
            reward = self._reward(arriving[id])
            if not math.isfinite(reward):
                raise RunError(f"the first reward of agent {id} of {self.behaviour.name} is {reward}")
            self._open[copy][id] = _Episode(id, group, rows, first_row + copy, now, now, reward)

    def _reward(self, agent: Any) -> float:
        return agent.reward + agent.group_reward if self._settings.group_rewards else agent.reward

    def _cut_short(self, copy: int, episode: _Episode) -> None:
        _copy_row(episode.rows.percept, episode.row, episode.rows.final, episode.row)
        self._end(copy, episode, truncated=True)

    def _end(self, copy: int, episode: _Episode, truncated: bool) -> None:
        (episode.rows.truncated if truncated else episode.rows.terminated)[episode.row] = True
        self._release(copy, episode)

    def _release(self, copy: int, episode: _Episode) -> None:
        del self._open[copy][episode.id]
        self._rosters[copy].leave(str(episode.id))


def _copy_row(source: Columns, index: int, target: Columns, row: int) -> None:
    for name, column in source.items():
        target[name][row] = column[index]
