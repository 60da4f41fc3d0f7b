"""An evaluation in which each learner also takes the sides that it has never trained on."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from slm_lab.env.base import Env
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.rollout.opponents import Opponent, SavedOpponent, lineups_against
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError


class _Guest(NamedTuple):
    """A learner on another side."""

    player: SavedOpponent
    a: int
    slots: dict[str, int]  # the `b` under which its episodes in each seat count


class RotatingEvaluator(Evaluator):
    """In a seat that was not its own, a learner's episodes count for a further body of that agent."""

    def rotate(self, learners: Mapping[int, dict[str, Any]]) -> dict[tuple[int, int], str]:
        """Add the sides whose spaces these saved agents fit. Returns the seat of each further body, by `a` and `b`."""
        groups, sides = self._open().envs[0].groups, self.settings.survey.sides
        self._homes = {seat: (group, index) for group in groups for index, seat in enumerate(group.seats)}
        self._guests: dict[int, _Guest] = {}  # by the id of a lineup
        lineups, added = list(self.rules.lineups), dict[tuple[int, int], str]()
        opponents = list(dict.fromkeys(opponent for lineup in lineups for opponent in lineup.values()))
        for a, saved in learners.items():
            own = {seat for seat, (group, _) in self._homes.items() if group.a == a}
            player, numbers = SavedOpponent(saved["settings"]["name"], [saved], self.rules.samples), count(len(own))
            for side in sides if own else ():
                if own.isdisjoint(side) and self._fits(player, side):
                    guest = _Guest(player, a, {seat: next(numbers) for seat in side})
                    added |= {(a, b): seat for seat, b in guest.slots.items()}
                    for lineup in lineups_against(opponents, sides, side):
                        self._guests[id(lineup)] = guest
                        lineups.append(lineup)
        self.rules = self.rules._replace(lineups=lineups)
        return added

    def run_lineup(
        self, lineup: Mapping[str, Opponent], seed: int, count: int, on_tick: Callable[[Env], None] | None = None
    ) -> Columns:
        if not (guest := self._guests.get(id(lineup))):
            return super().run_lineup(lineup, seed, count, on_tick)
        played = super().run_lineup({**lineup, **dict.fromkeys(guest.slots, guest.player)}, seed, count, on_tick)
        bodies = np.stack([played["a"], played["b"]], 1)
        for seat, b in guest.slots.items():
            group, index = self._homes[seat]
            sat = (bodies == (group.a, group.slots[index])).all(1)
            played["a"][sat], played["b"][sat], played["is_opponent"][sat] = guest.a, b, False
        return played

    def _fits(self, player: SavedOpponent, side: Sequence[str]) -> bool:
        try:
            for seat in side:
                player.require_fit(self._homes[seat][0])
        except SpecError:
            return False
        return True
