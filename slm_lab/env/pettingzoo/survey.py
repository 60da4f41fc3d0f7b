"""Finding out from random play whether a game's seats compete, and whether they can tell who they are."""

import logging
from contextlib import closing
from itertools import combinations
from typing import Any

import numpy as np

from slm_lab.env.findings import Survey
from slm_lab.env.info import as_reward
from slm_lab.env.pettingzoo.game import Game, News, new_game
from slm_lab.env.pettingzoo.seats import Kinds
from slm_lab.env.pettingzoo.settings import Factory, PettingZooSettings
from slm_lab.env.pettingzoo.teams import Team
from slm_lab.space.actions import draw_into
from slm_lab.space.observations import MASK
from slm_lab.space.seeds import seeded_globals, stream
from slm_lab.workers.process import Worker
from slm_lab.workers.watchdog import Call, Watchdog

log = logging.getLogger(__name__)

_ENOUGH_GAMES, _MOST_GAMES = 8, 200  # of those in which some seat has a return, and of all
_FEWEST_STEPS, _MOST_STEPS, _LONGEST_GAME = 200, 3000, 500
_MOST_SEATS = 100
_CANCELLING = 0.25  # in a competitive game, the sum of the returns varies by less than this share of its terms


def survey(settings: PettingZooSettings, factory: Factory) -> Survey:
    """A user's game is played in a child process, where that can build it. A fault is left for training to explain."""
    steps = int(np.clip(settings.frame_budget // 10, _FEWEST_STEPS, _MOST_STEPS))
    surveyor = _Surveyor(settings, factory, steps)
    try:
        if settings.is_stock or settings.isolation == "none" or not settings.findings.portable:
            with Watchdog(
                lambda: Call(surveyor.played, settings.timeout or np.inf, f"{settings.name}, in a trial step")
            ):
                return surveyor.play()
        with closing(Worker("its process", lambda: surveyor, quiet=True)) as worker:
            worker.send("play")
            return worker.receive() if worker.connection.poll(settings.timeout and 5 * settings.timeout) else Survey()
    except Exception:
        log.debug("The game could not be surveyed", exc_info=True)
        return Survey()


class _Surveyor:
    def __init__(self, settings: PettingZooSettings, factory: Factory, steps: int) -> None:
        self._settings, self._factory, self._steps = settings, factory, steps
        self._kinds, self._rng = Kinds(settings, True, None, frozenset(), {}), stream(0, "survey")
        self._seen: dict[str, set[int]] = {}  # a hash of each state that each seat has had
        self.played = 0

    def close(self) -> None:
        pass

    def play(self) -> Survey:
        self._factory.registrations.install()
        with seeded_globals(0), closing(self._factory()) as env:
            game = new_game(env, self._settings.max_t, "method" in self._settings.mask_sources)
            seats = list(map(str, getattr(env, "possible_agents", ())))
            if not 1 < len(seats) <= _MOST_SEATS:
                return Survey()
            games: list[list[float]] = []
            is_team = isinstance(env.unwrapped, Team)  # whose members may well share out a fixed reward
            while self.played < self._steps and len(games) < _MOST_GAMES and not _are_enough(seats, games):
                earned = self._play_one(game, len(games))
                games.append([earned.get(seat, 0.0) for seat in seats])
        alike = [
            pair for pair in combinations(seats, 2) if self._seen.get(pair[0], set()) & self._seen.get(pair[1], set())
        ]
        return Survey(seats, [] if is_team else _rival_sides(seats, np.array(games)), alike)

    def _play_one(self, game: Game, seed: int) -> dict[str, float]:
        earned: dict[str, float] = {}
        game.begin(seed)
        for _ in range(_LONGEST_GAME):
            ended = game.step([self._choose(game, news) for news in game.due])
            self.played += 1
            for news in (*ended, *game.due):
                earned[str(news.seat)] = earned.get(str(news.seat), 0.0) + as_reward(news.reward)
            if not game.due or self.played >= self._steps:
                break
        return earned

    def _choose(self, game: Game, news: News) -> Any:
        kind = self._kinds.find(0, game.env.observation_space(news.seat), game.env.action_space(news.seat))
        rows = kind.allocate(1)
        kind.write(rows.state, 0, news.seat, news.observation)
        self._seen.setdefault(str(news.seat), set()).add(hash((id(kind), rows.state.tobytes())))
        masks = [news.observation[MASK] if kind.states.has_mask else None, news.mask, news.info.get(MASK)]
        draw_into(rows.action, kind.actions, kind.join_masks(masks)[None] if kind.actions.branches else None, self._rng)
        return kind.actions.decode_rows(rows.action)[0]


def _are_enough(seats: list[str], games: list[list[float]]) -> bool:
    """Seats that have not won yet look like a team, so it takes many more games to believe in one."""
    if sum(map(any, games)) < _ENOUGH_GAMES:
        return False
    return all(len(side) == 1 for side in _rival_sides(seats, np.array(games)))


def _rival_sides(seats: list[str], returns: np.ndarray) -> list[list[str]]:
    """From returns shaped [games, seats]. There are none unless what one side gains, the others lose.

    A side is the seats whose returns are always the same.
    """
    sides: dict[bytes, list[int]] = {}
    for index in range(len(seats)):
        sides.setdefault((returns[:, index] + 0.0).tobytes(), []).append(index)
    of_sides = returns[:, [members[0] for members in sides.values()]]
    cancel = any(
        terms.sum(1).var() < _CANCELLING * terms.var(0).sum() or (terms.any() and not terms.sum(1).any())
        for terms in (returns, of_sides)
    )
    return [[seats[index] for index in members] for members in sides.values()] if cancel and len(sides) > 1 else []
