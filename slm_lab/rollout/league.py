"""Training against earlier selves, by prioritised fictitious self-play (Vinyals et al. 2019, Nature 575)."""

import copy
from typing import Any

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.env.base import Env
from slm_lab.rollout.opponents import SavedOpponent
from slm_lab.rollout.saved_agent import pack_agent
from slm_lab.storage.state import capture, restore

_LINEUP = 4  # members that play at one time. Each acts for all its games in one batch.
_MEMORY = 0.02  # the weight of the latest game in a win rate
_SELF = -1


class Pool:
    """Frozen earlier selves of an agent. Each member has its `weights`, its `frame` and the agent's `win_rate`."""

    saved = ("members",)

    def __init__(self, algorithm: Algorithm, budget: int) -> None:
        assert algorithm.context.agent.league
        self._algorithm, self.settings = algorithm, algorithm.context.agent.league
        self._interval = self.settings.interval or max(budget // self.settings.size, 1)
        self.members: list[dict[str, Any]] = []

    def grow(self, frame: int) -> None:
        """Add the agent as it is now, if that is due."""
        members = self.members
        if members and frame < members[-1]["frame"] + self._interval:
            return
        members.append({"weights": copy.deepcopy(capture(self._algorithm.weights())), "frame": frame, "win_rate": 0.5})
        if len(members) > self.settings.size:
            frames = np.array([member["frame"] for member in members])
            del members[1 + int(np.argmin(frames[2:] - frames[:-2])) if len(members) > 2 else 0]

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        chances = np.array([(1 - member["win_rate"]) ** self.settings.focus for member in self.members]) + 1e-6
        return self.members[rng.choice(len(chances), p=chances / chances.sum())]

    def note_result(self, frame: int, points: float, weight: float = _MEMORY) -> None:
        """`points` are the agent's, from 0 to 1, against the member from this frame."""
        for member in self.members:
            if member["frame"] == frame:
                member["win_rate"] += weight * (points - member["win_rate"])

    def opponent(self, samples: bool, weights: Any = None) -> SavedOpponent:
        saved = copy.deepcopy(capture(pack_agent(self._algorithm)))
        return SavedOpponent("an earlier self", [saved | {"weights": weights or saved["weights"]}], samples)


class League:
    """For a loop. In each game the agent plays itself, or takes one side against a member of its pool.

    It learns only from its own side's turns, and only those are logged.
    """

    def __init__(self, algorithm: Algorithm, env: Env, rng: np.random.Generator, samples: bool) -> None:
        self.pool, self._env, self._rng = Pool(algorithm, env.clock.max_frame), env, rng
        sides, copies = env.settings.survey.sides, env.purpose.copies
        side_of = {seat: index for index, side in enumerate(sides) for seat in side}
        self._side_of_seats = {group: np.array([side_of[seat] for seat in group.seats]) for group in env.groups}
        self._players = [self.pool.opponent(samples) for _ in range(min(_LINEUP, copies))]
        self._lineup: list[dict[str, Any]] = []  # each player's weights and frame, and its games since it took those
        self._player = np.full(copies, _SELF)  # of each copy's opponent
        self._member = np.zeros(copies, np.int64)  # the frame of the member with which each copy's game began
        self._side = np.zeros(copies, np.int64)  # that the agent has
        self._earned = np.zeros((len(sides), copies))

    def after_act(self) -> None:
        if not self._lineup:
            self._begin()
        for group in self._env.groups:
            players = np.where(group.assembler.ignored, np.tile(self._player, len(group.slots)), _SELF)
            for index, player in enumerate(self._players):
                player.play(group, np.flatnonzero((players == index) & group.rows.due), self._rng)

    def after_step(self) -> None:
        has_ended, is_open = np.zeros((2, len(self._player)), bool)
        for group in self._env.groups:
            rows, by_seat = group.rows, (len(group.slots), group.copies)
            np.add.at(self._earned, self._side_of_seats[group], rows.reward.reshape(by_seat))
            has_ended |= (rows.terminated | rows.truncated).reshape(by_seat).any(0)
            is_open |= group.assembler.length.reshape(by_seat).any(0)
            if (transitions := group.transitions) is not None:
                kept = ~group.assembler.ignored[transitions["row"] - group.first_row]
                group.transitions = {name: column[kept] for name, column in transitions.items()} if kept.any() else None
        if len(over := np.flatnonzero(has_ended & ~is_open)):
            self.pool.grow(self._env.clock.frame)
            for index in over.tolist():
                self._note_result(index)
                self._deal(index)
            self._mark_opponents()

    def get_state(self) -> dict[str, Any]:
        shadows = [player.shadows_of(group) for player in self._players for group in self._env.groups]
        arrays = [self._player, self._member, self._side, self._earned]
        return {"pool": self.pool, "rng": self._rng, "lineup": self._lineup, "arrays": arrays, "shadows": shadows}

    def set_state(self, state: dict[str, Any]) -> None:
        restore(self.get_state(), state)
        for player, seated in zip(self._players, self._lineup, strict=False):
            player.load_weights(seated["weights"])
        self._mark_opponents()

    def _begin(self) -> None:
        self.pool.grow(self._env.clock.frame)
        self._lineup += [self._seat(player) for player in self._players]
        for index in range(len(self._player)):
            self._deal(index)
        self._mark_opponents()

    def _seat(self, player: SavedOpponent) -> dict[str, Any]:
        member = self.pool.draw(self._rng)
        player.load_weights(member["weights"])
        return {"weights": member["weights"], "frame": member["frame"], "games": 0}

    def _note_result(self, index: int) -> None:
        """Once a player has had a game for each copy, it becomes another member. Its open games then count for none."""
        player = self._player[index]
        if player == _SELF:
            return
        earned, seated = self._earned[:, index], self._lineup[player]
        if self._member[index] == seated["frame"]:
            margin = earned[self._side[index]] - np.delete(earned, self._side[index]).mean()
            self.pool.note_result(seated["frame"], float(1 + np.sign(margin)) / 2)
        seated["games"] += 1
        if seated["games"] >= len(self._player):
            self._lineup[player] = self._seat(self._players[player])

    def _deal(self, index: int) -> None:
        rng, self._earned[:, index] = self._rng, 0
        player = _SELF if rng.random() < self.pool.settings.self_play else int(rng.integers(len(self._players)))
        self._player[index], self._side[index] = player, rng.integers(len(self._earned))
        self._member[index] = self._lineup[player]["frame"]

    def _mark_opponents(self) -> None:
        for group, sides in self._side_of_seats.items():
            group.assembler.ignored[:] = ((sides[:, None] != self._side) & (self._player != _SELF)).ravel()
