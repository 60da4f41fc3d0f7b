"""Episodes of a spec's own agents, as the lab's loop plays them. In a game or a scene, each seat has its own."""

import os
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from slm_lab.dataset.episode import Episode, episode_seed
from slm_lab.env.base import Env
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.space.decoding import observations_of
from slm_lab.space.group import Group
from slm_lab.space.observations import MASK
from slm_lab.space.rows import Columns, join
from slm_lab.space.seat_ids import bare_space
from slm_lab.storage.files import file_stem


class SeatKind(NamedTuple):
    """Seats of one agent that have the same spaces, and so can share a dataset."""

    name: str  # of a folder. It is empty in an environment without seats.
    a: int
    observation_space: spaces.Space
    action_space: spaces.Space


class SeatRecorder:
    """Collects the transitions of an evaluator that has one copy of its environment.

    A round is a whole game, or in a scene that never ends, one episode of each body.
    """

    def __init__(self, evaluator: Evaluator, seed: int) -> None:
        self._evaluator, self._seed = evaluator, seed
        self._kinds: dict[Hashable, SeatKind] = {}
        self._open: dict[tuple[Group, int], list[Columns]] = {}  # by group and row
        self._finished: list[tuple[Group, int, list[Columns]]] = []
        self._resting: set[tuple[Group, int]] = set()  # the rows that have played their part of the round

    def episodes(self, rounds: int | None) -> Iterator[tuple[SeatKind, Episode]]:
        """Round by round, in the order in which they end."""
        for number in count() if rounds is None else range(rounds):
            seed = episode_seed(self._seed, number)
            self._open, self._finished, self._resting = {}, [], set()
            self._evaluator.run_lineup({}, seed, 1, self._take)
            assert self._evaluator.loop
            self._take(self._evaluator.loop.envs[0])
            cut_short = [(*place, steps) for place, steps in self._open.items()]
            for group, row, steps in self._finished + cut_short:
                yield self._kind_of(group), _episode(group, row, join(steps), seed)

    def _take(self, env: Env) -> None:
        """The transitions that the latest tick has completed."""
        for group in env.groups:
            transitions, group.transitions = group.transitions, None
            if transitions is None:
                continue
            for index, row in enumerate((transitions["row"] - group.first_row).tolist()):
                if (group, row) in self._resting:
                    continue
                step = {name: column[index : index + 1].copy() for name, column in transitions.items()}
                self._open.setdefault((group, row), []).append(step)
                if step["terminated"][0] or step["truncated"][0]:
                    self._finished.append((group, row, self._open.pop((group, row))))
                    if not env.whole_games:
                        self._resting.add((group, row))

    def _kind_of(self, group: Group) -> SeatKind:
        """Groups join a scene as it grows, and those of one behaviour have the same name."""
        name, seen = _name_of(group), bare_space(group.states.space)
        key = group.a, name, repr(seen), repr(group.actions.space)
        if key not in self._kinds:
            taken = {kind.name.casefold() for kind in self._kinds.values()}
            names = (f"{name}_{number}" if number > 1 else name for number in count(1))
            free = next(name for name in names if name.casefold() not in taken)
            self._kinds[key] = SeatKind(free, group.a, seen, group.actions.space)
        return self._kinds[key]


def _name_of(group: Group) -> str:
    """The name of its only seat, or what its seats' names begin with, as `player` for `player_0` and `player_1`."""
    if not group.env.has_seats:
        return f"agent_{group.a}" if len(group.env.seating.counts) > 1 else ""
    shared = os.path.commonprefix(list(group.seats))  # noqa: RUF071
    return file_stem(shared if shared in group.seats else shared.rstrip("0123456789_- ")) or f"agent_{group.a}"


def _episode(group: Group, row: int, steps: Columns, seed: int) -> Episode:
    def with_last(name: str) -> np.ndarray:
        return np.concatenate([steps[name], steps[f"next_{name}"][-1:]])

    states, masks = with_last("state"), with_last("mask") if "mask" in steps else None
    infos: list[dict[str, Any]] = [{} for _ in states] if masks is None else [{MASK: mask} for mask in masks]
    is_last = np.arange(len(steps["reward"])) == len(steps["reward"]) - 1
    return Episode(
        seed,
        observations_of(group.states, states[:, -1] if group.stack else states, masks),
        group.actions.decode_batch(steps["action"]),
        steps["reward"],
        steps["terminated"],
        steps["truncated"] | (is_last & ~steps["terminated"]),
        infos,
        group.seats[row // group.copies] if group.seats else None,
    )
