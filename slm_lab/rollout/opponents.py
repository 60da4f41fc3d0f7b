"""Players that take over seats from the agents of a spec: in an evaluation, a league or a rating.

The seat's own agent still acts, and an opponent's action then takes the place of that one. So the bodies stay as they
are, and each copy of a game can have other players.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import ALGORITHMS, Algorithm
from slm_lab.agent.algorithm.scripted import Script
from slm_lab.rollout.saved_agent import seat_ids_of, stand_in, unpack_agent
from slm_lab.space.actions import draw_into
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.space.seat_ids import SEAT, bare_path, bare_space
from slm_lab.space.seeds import stream
from slm_lab.spec.errors import SpecError, show
from slm_lab.spec.given import plain_name
from slm_lab.spec.registry import import_object
from slm_lab.storage.saved_run import SavedRun

_SMALLEST_VIEW = 16  # rows. Fewer cost no less.


class Opponent(Protocol):
    name: str

    def play(self, group: Group, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Write the actions of these rows, which are due. It is called on every tick, even for none."""


class RandomOpponent:
    name = "Random"

    def play(self, group: Group, rows: np.ndarray, rng: np.random.Generator) -> None:
        if len(rows):
            actions, mask = group.rows.action[rows], group.rows.percept.get("mask")
            draw_into(actions, group.actions, None if mask is None else mask[rows], rng)
            group.rows.action[rows] = actions


class SavedOpponent:
    """The agents of a saved policy. Each seat is played by the body that had it, or else by one with its spaces."""

    def __init__(self, name: str, agents: Sequence[dict[str, Any]], samples: bool) -> None:
        self.name, self.agents, self._samples = name, agents, samples
        self._algorithms: dict[int, Algorithm] = {}
        self.shadows: dict[Group, list[Shadow]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedOpponent, (self.name, self.agents, self._samples)

    def load_weights(self, weights: Columns) -> None:
        """Become another self of its only agent."""
        self._algorithm(0).load_weights(weights)

    def require_fit(self, group: Group) -> None:
        for index in range(len(group.slots)):
            self._body_for(group, index)

    def shadows_of(self, group: Group) -> "list[Shadow]":
        if group not in self.shadows:
            picks: dict[tuple[int, int], dict[int, int]] = {}
            for index in range(len(group.slots)):
                a, number, place = self._body_for(group, index)
                picks.setdefault((a, number), {})[index] = place
            self.shadows[group] = [
                Shadow(
                    group, self._algorithm(a), self.agents[a], self.agents[a]["groups"][number], places, self._samples
                )
                for (a, number), places in picks.items()
            ]
        return self.shadows[group]

    def play(self, group: Group, rows: np.ndarray, rng: np.random.Generator) -> None:
        for shadow in self.shadows_of(group):
            shadow.play(rows, rng)

    def _algorithm(self, a: int) -> Algorithm:
        if a not in self._algorithms:
            self._algorithms[a] = unpack_agent(self.agents[a], float32=True)
        return self._algorithms[a]

    def _body_for(self, group: Group, index: int) -> tuple[int, int, int]:
        """The saved agent, its group, and the body's place there."""
        fitting = [
            (packed["seats"][place : place + 1] != [group.seats[index]], a, number, place)
            for a, saved in enumerate(self.agents)
            for number, packed in enumerate(saved["groups"])
            if _spaces_of(stand_in(a, packed, [0])) == _spaces_of(group)
            for place in range(len(packed["slots"]))
        ]
        if not fitting:
            spaces = f"{bare_space(group.states.space)} and {group.actions.space}"
            raise SpecError(f"{self.name} has no policy for the seat {show(group.seats[index])}, which has {spaces}")
        return min(fitting)[1:]


def _spaces_of(group: Group) -> object:
    parts = {bare_path(part.path): part.shape for part in group.states.parts if part.path != (SEAT,)}
    return parts, group.actions.branches, group.actions.continuous, "mask" in group.rows.percept


class _Seated:
    """A saved agent in a group that stands in for one of its own."""

    def __init__(
        self, algorithm: Algorithm, a: int, packed: dict[str, Any], samples: bool, slots: Sequence[int], copies: int
    ) -> None:
        self.view = stand_in(a, packed, list(slots), copies)
        space, self.parts = AEBSpace([self.view]), _parts_by_path(self.view)
        self._agent, self._states = Agent(algorithm, a, space, stream(0), True, samples), space.state.for_agent(a)

    def act(self, rng: np.random.Generator) -> None:
        self._agent.rng = rng
        self._agent.space_act(self._states)


class Shadow:
    """A saved agent's own view of a group: with its own frames, recurrent state and seat ids."""

    saved = ("view",)

    def __init__(
        self,
        group: Group,
        algorithm: Algorithm,
        saved: dict[str, Any],
        packed: dict[str, Any],
        places: Mapping[int, int],
        samples: bool,
    ) -> None:
        """`places` leads from the index of each body that it plays to that body's place in `packed`."""
        self._group, self._seat = group, partial(_Seated, algorithm, saved["a"], packed, samples)
        self._rows = (np.array(list(places))[:, None] * group.copies + np.arange(group.copies)).ravel()
        self._whole = self._seat([packed["slots"][place] for place in places.values()], group.copies)
        self.view = view = self._whole.view
        view.seats = [group.seats[index] for index in places]
        self._parts = _parts_by_path(group)
        self._seat_ids: np.ndarray | None = None
        if seat_ids := seat_ids_of(saved):
            told = np.repeat([seat_ids.index(packed["seats"][place]) for place in places.values()], group.copies)
            self._seat_ids = np.eye(len(seat_ids))[told]
        learner = algorithm.learner_of(view)[1]
        self._remembers = view.stack is not None or bool(getattr(learner, "acting_carriers", True))
        self._rows_are_alike = not self._remembers and algorithm.context.agent.share_weights
        self._smaller: dict[int, _Seated] = {}  # by their numbers of rows

    def play(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        source, wanted = self._group.single_rows, np.isin(self._rows, rows)
        if not (self._remembers or wanted.any()):
            return
        seated, shown = self._view_for(np.flatnonzero(wanted))
        view, own = seated.view, self._rows[shown]
        for path, part in seated.parts.items():
            part[...] = (
                self._seat_ids[shown] if path == (SEAT,) and self._seat_ids is not None else self._parts[path][own]
            )
        if "mask" in source.percept:
            view.rows.percept["mask"][...] = source.percept["mask"][own]
        if self._remembers:
            self._follow()
        view.rows.due[:] = source.due[own]
        seated.act(rng)
        if self._remembers:
            view.assembler.open()
        source.action[own[wanted[shown]]] = view.rows.action[wanted[shown]]

    def _view_for(self, wanted: np.ndarray) -> "tuple[_Seated, np.ndarray]":
        """A view, and which of its own rows to show there. A member of a league plays only a few on each tick."""
        size = max(1 << (len(wanted) - 1).bit_length(), _SMALLEST_VIEW)
        if not self._rows_are_alike or size >= len(self._rows):
            return self._whole, np.arange(len(self._rows))
        if size not in self._smaller:
            self._smaller[size] = self._seat(self.view.slots[:1], size)
        return self._smaller[size], np.resize(wanted, size)

    def _follow(self) -> None:
        """Take in the step since the last tick. A row of the real group that has not acted yet starts an episode."""
        view, length = self.view, self._group.assembler.length[self._rows]
        view.assembler.length[:], view.rows.due[:] = length, self._group.rows.due[self._rows]
        if view.stack:
            view.stack.fresh[:] = length == 0
            view.stack.step()


def _parts_by_path(group: Group) -> dict[Any, np.ndarray]:
    """Views of each part of a group's latest observations."""
    stored = group.states.stored_parts(group.single_rows.state)
    return {bare_path(part.path): stored[part.key] for part in group.states.parts}


def read_opponent(name: str, trust: bool = False) -> dict[str, Any] | None:
    """The policy of the run that an opponent's name means. It is None for Random, and for a function."""
    if name == "Random" or (":" in name and not Path(name).exists()):
        return None
    run = SavedRun(name, trust)
    return {"agents": learners_of(run, run.best_session(), None)}


def learners_of(run: SavedRun, entry: dict[str, Any], checkpoint: str | None) -> list[dict[str, Any]]:
    """A saved policy's agents, without those that the others have only trained against."""
    agents, blocks = run.policy(entry, checkpoint)["agents"], run.spec_blocks(run.spec_file(entry["trial"]), False)[1]
    written = blocks["agent"] if isinstance(blocks["agent"], list) else [blocks["agent"]]
    return [
        saved
        for saved, block in zip(agents, written, strict=True)
        if ALGORITHMS.find(saved["settings"]["algorithm"]["name"]).learns() and not block.get("frozen")
    ] or agents


def make_opponent(name: str, policy: dict[str, Any] | None, samples: bool) -> Opponent:
    """From what `read_opponent` has given."""
    if policy:
        return SavedOpponent(Path(name).name, policy["agents"], samples)
    return RandomOpponent() if name == "Random" else Script(plain_name(name), import_object(name))


class Substitution:
    """For a loop: opponents in some seats of one game, in all its copies."""

    def __init__(self, groups: Sequence[Group], players: Mapping[str, Opponent], rng: np.random.Generator) -> None:
        self._rng, self._turns = rng, []
        for group in groups:
            for opponent in dict.fromkeys(players[seat] for seat in group.seats if seat in players):
                taken = np.repeat([players.get(seat) is opponent for seat in group.seats], group.copies)
                self._turns.append((opponent, group, taken))

    def after_act(self) -> None:
        for opponent, group, taken in self._turns:
            opponent.play(group, np.flatnonzero(taken & group.rows.due), self._rng)

    def after_step(self) -> None:
        pass


def lineups_against(
    opponents: Sequence[Opponent], sides: Sequence[Sequence[str]], scored: Sequence[str]
) -> list[dict[str, Opponent]]:
    """For each opponent, and each side that has a `scored` seat: that opponent in the seats of all other sides."""
    return [
        {seat: opponent for other in sides if other is not side for seat in other}
        for opponent in opponents
        for side in sides
        if set(side) & set(scored)
    ]
