"""A PettingZoo environment in the AEB space: each seat is a body, and all bodies share the copies."""

from collections.abc import Hashable
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.env.base import Purpose
from slm_lab.env.pettingzoo.settings import Factory, PettingZooSettings
from slm_lab.env.pool import Pool, count_processes
from slm_lab.env.stepped import SteppedEnv
from slm_lab.space.group import Group
from slm_lab.space.observations import MASK, StateCodec
from slm_lab.space.rows import Rows
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.storage.state import restore

# With more possible seats than this, most of them absent at the start, the list is a supply of names.
_MANY_SEATS = 1000


class PettingZooEnv(SteppedEnv):
    """A frame is one step of a parallel environment, or one move of a turn-based one."""

    Settings = PettingZooSettings
    has_seats = whole_games = True

    def __init__(self, settings: PettingZooSettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        factory, copies = Factory(settings), purpose.copies
        # PettingZoo is an extra, which the factory has just asked for by name.
        from slm_lab.env.pettingzoo.game import new_game
        from slm_lab.env.pettingzoo.games import Blueprint
        from slm_lab.env.pettingzoo.seats import Kinds, OpenSeats

        self._check_count(copies)
        processes = count_processes(settings.stepping, purpose.processes, copies, bool(purpose.render_mode))
        with closing(factory()) as env, under("name"):
            game = new_game(env, settings.max_t)
            try:
                game.begin(seed=0)
            except RunError as error:
                raise SpecError(str(error)) from None
            self._choose_render_mode(getattr(env, "metadata", {}))
            possible = list(getattr(env, "possible_agents", ()))
            self.open_seats = not possible or len(possible) > max(_MANY_SEATS, 2 * len(env.agents))
            seats = list(env.agents) if self.open_seats else possible
            masked = any(MASK in news.info for news in game.due)
            kinds = Kinds(settings.info_keys, masked, self._global_states(env), purpose.centralized)
            names: dict[Any, list[Hashable]] = {}
            slot, numbering = {}, {a: count() for a in seating.counts}
            for seat, a in zip(seats, seating.assign([str(seat) for seat in seats]), strict=True):
                slot[seat] = next(numbering[a])
                names.setdefault(kinds.find(a, env.observation_space(seat), env.action_space(seat)), []).append(seat)
            if self.open_seats:
                processes = 1
            if processes > 1 and settings.stepping == "auto":
                # Only legal actions may be tried, and games with masks are quick.
                processes = 1 if any(kind.info.masked for kind in names) or not self._suits_workers(game) else processes
        self.clock.per_frame = np.inf if self.open_seats else len(seats)
        self.stepping = "in this process" if processes == 1 else f"in {processes} processes"
        plan = Blueprint(factory, settings.max_t, copies, purpose.evaluation, purpose.seed, [*names], [*names.values()])
        if self.open_seats:
            self._seats: Any = OpenSeats(kinds, seating, copies, self._add_bodies)
            for kind, own in names.items():
                self._seats.add_block(kind, len(own))
        else:
            pool = Pool(plan, processes) if processes > 1 else None
            self._seats = pool.rows if pool else plan.allocate()
            for (kind, rows), own in zip(self._seats.blocks, names.values(), strict=True):
                self._add_bodies(kind, rows, [slot[seat] for seat in own], [str(seat) for seat in own])
        self._stepper = pool if processes > 1 else plan.stepper(self._seats, 0, copies, self._render_mode)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | ({"seats": self._seats} if self.open_seats else {})

    def set_state(self, state: dict[str, Any]) -> bool:
        if self.open_seats:
            restore(self._seats, state["seats"])
        return super().set_state(state)

    def _add_bodies(
        self, kind: Any, rows: Rows, slots: list[int] | None = None, seats: list[str] | None = None
    ) -> None:
        settings, taken = self.settings, sum(len(group.slots) for group in self.groups if group.a == kind.a)
        slots = slots or list(range(taken, taken + len(rows) // self.purpose.copies))
        codecs = kind.states, kind.actions
        group = Group(
            kind.a, self.e, slots, rows, *codecs, settings.name, self.clock, settings.info_keys, settings.frames
        )
        group.seats, group.has_lives, group.global_states = seats or [], self.open_seats, kind.global_states
        self.add_group(group)

    def _global_states(self, env: Any) -> StateCodec | None:
        if not self.purpose.centralized:
            return None
        try:
            example = env.state()
        except NotImplementedError:
            raise SpecError(f"a centralised critic needs state(), which {self.settings.name} lacks. Use PPO.") from None
        codec = StateCodec(getattr(env, "state_space", None) or spaces.Box(-np.inf, np.inf, np.shape(example)))
        try:
            codec.check(example)
        except RunError as error:
            raise SpecError(f"state() does not fit state_space: {error}") from None
        return codec

    def _suits_workers(self, game: Any) -> bool:
        def step() -> bool:
            game.step([game.env.action_space(news.seat).sample() for news in game.due])
            return not game.due

        return self._worth_workers(lambda: game.begin(0), step, self.purpose.copies)

    def _locate(self, copy: int) -> str:
        return f"environment {self.e} ({self.settings.name}), copy {copy}, frame {self.clock.frame}"
