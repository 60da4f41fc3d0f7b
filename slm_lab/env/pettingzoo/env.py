"""A PettingZoo environment in the AEB space: each seat is a body, and all bodies share the copies."""

from collections.abc import Hashable
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from slm_lab.env.base import Purpose, Resumption
from slm_lab.env.pettingzoo.settings import Factory, PettingZooSettings
from slm_lab.env.pool import Pace, Plan
from slm_lab.env.stepped import SteppedEnv, display_metadata
from slm_lab.space.group import Group
from slm_lab.space.observations import MASK, StateCodec
from slm_lab.space.rows import Rows
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import RunError, SpecError, show, under
from slm_lab.storage.state import restore

# With more possible seats than this, most of them absent at the start, the list is a supply of names.
_MANY_SEATS = 1000


class Sample(NamedTuple):
    """What one copy shows after a reset."""

    seats: dict[Hashable, tuple[spaces.Space, spaces.Space]]  # the observation and action spaces of those at the start
    open_seats: bool
    masked: bool  # whether infos or a method give action masks
    metadata: dict[str, Any]
    state_space: spaces.Space | str  # of the global state, or what is wrong with that
    takes_turns: bool


class PettingZooEnv(SteppedEnv):
    """A frame is one step of a parallel environment, or one move of a turn-based one."""

    Settings = PettingZooSettings
    has_seats = whole_games = True
    sample: Sample

    def __init__(self, settings: PettingZooSettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        self._factory, copies = Factory(settings), purpose.copies
        # PettingZoo is an extra, which the factory has just asked for by name.
        from slm_lab.env.pettingzoo.games import Blueprint
        from slm_lab.env.pettingzoo.seats import Kinds, OpenSeats

        self._check_count(copies)
        self._check_only_copy(copies)
        given, self.sample = self._borrowed(), settings.findings.sample
        if self.sample is None:
            with ExitStack() as stack:
                spare = stack.enter_context(closing(self._factory()))
                self.sample = self._sample_of(spare)
                if purpose.probing:  # a second construction is what may fail, so it keeps its first copy
                    given = spare
                    stack.pop_all()
        self.open_seats, seats = self.sample.open_seats, self.sample.seats
        self.takes_turns = self.sample.takes_turns
        self._choose_render_mode(self.sample.metadata)
        names: dict[Any, list[Hashable]] = {}
        slot, numbering = {}, {a: count() for a in seating.counts}
        with under("name"):
            kinds = Kinds(settings, self.sample.masked, self._global_states(), purpose.centralized, seating.seat_ids)
            for seat, a in zip(seats, seating.assign([str(seat) for seat in seats]), strict=True):
                if (told := seating.seat_ids.get(a)) and (self.open_seats or str(seat) not in told):
                    problem = "its seats come and go" if self.open_seats else f"it has the seat {show(str(seat))} too"
                    raise SpecError(f"agent {a} tells apart the seats {show(told)}, but {problem}")
                slot[seat] = next(numbering[a])
                names.setdefault(kinds.find(a, *seats[seat]), []).append(seat)
        self.clock.per_frame = np.inf if self.open_seats else len(seats)
        asks, evaluation = "method" in settings.mask_sources, purpose.evaluation
        plan = Blueprint(
            self._factory, settings.max_t, asks, copies, evaluation, purpose.seed, [*names], [*names.values()]
        )
        if self.open_seats:
            self._open_seats = OpenSeats(kinds, seating, copies, self._add_bodies)
            for kind, of_kind in names.items():
                self._open_seats.add_block(kind, len(of_kind))
        # Only legal actions may be tried, and games with masks are quick.
        masked = any(kind.info.masked for kind in names)
        self._stepper = self._make_stepper(plan, lambda: None if masked else self._time_spare_copy(), given)
        for (kind, rows), of_kind in zip(
            self._stepper.rows.blocks, () if self.open_seats else names.values(), strict=False
        ):
            self._add_bodies(kind, rows, [slot[seat] for seat in of_kind], [str(seat) for seat in of_kind])

    @property
    def can_leave_process(self) -> bool:
        return not self.open_seats

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | ({"seats": self._open_seats} if self.open_seats else {})

    def set_state(self, state: dict[str, Any]) -> Resumption:
        if self.open_seats:
            restore(self._open_seats, state["seats"])
        return super().set_state(state)

    def _add_bodies(
        self, kind: Any, rows: Rows, slots: list[int] | None = None, seats: list[str] | None = None
    ) -> None:
        settings, taken = self.settings, sum(len(group.slots) for group in self.groups if group.a == kind.a)
        slots = slots or list(range(taken, taken + len(rows) // self.purpose.copies))
        codecs = kind.states, kind.actions
        group = Group(
            kind.a, self.e, slots, rows, *codecs, settings.name, self.clock, settings.info_columns, settings.frames
        )
        group.seats, group.has_lives, group.global_states = seats or [], self.open_seats, kind.global_states
        self.add_group(group)

    def _allocate(self, plan: Plan) -> Any:
        return self._open_seats if self.open_seats else plan.allocate()

    def _new_game(self, env: Any) -> Any:
        from slm_lab.env.pettingzoo.game import new_game

        return new_game(env, self.settings.max_t, "method" in self.settings.mask_sources)

    def _sample_of(self, env: Any) -> Sample:
        game, informed = self._new_game(env), "info" in self.settings.mask_sources
        try:
            with under("name"):
                game.begin(seed=0)
        except RunError as error:
            raise SpecError(str(error), "name") from None
        possible = list(getattr(env, "possible_agents", ()))
        open_seats = not possible or len(possible) > max(_MANY_SEATS, 2 * len(env.agents))
        names = env.agents if open_seats else possible
        seats = {seat: (env.observation_space(seat), env.action_space(seat)) for seat in names}
        masked = any(news.mask is not None or (informed and MASK in news.info) for news in game.due)
        wanted = self.purpose.centralized or self.purpose.probing
        state_space = self._state_space(env) if wanted else ""
        return Sample(seats, open_seats, masked, display_metadata(env), state_space, hasattr(env, "agent_iter"))

    def _state_space(self, env: Any) -> spaces.Space | str:
        try:
            example = env.state()
        except NotImplementedError:
            return f"a centralised critic needs state(), which {self.settings.name} lacks. Use PPO."
        except Exception as error:  # it matters only to a centralised critic
            return f"a centralised critic needs state(), which raised {error!r}"
        try:
            space = getattr(env, "state_space", None) or spaces.Box(-np.inf, np.inf, np.shape(example))
            StateCodec(space).check(example)
        except (RunError, ValueError) as error:
            return f"state() does not fit state_space: {error}"
        return space

    def _global_states(self) -> StateCodec | None:
        if not self.purpose.centralized:
            return None
        if isinstance(space := self.sample.state_space, str):
            raise SpecError(space)
        return StateCodec(space, scaling=self.settings.byte_scaling)

    def _time_spare_copy(self) -> Pace | None:
        def step() -> bool:
            game.step([game.env.action_space(news.seat).sample() for news in game.due])
            return not game.due

        with closing(self._factory()) as spare:
            game = self._new_game(spare)
            return self._measure_pace(lambda: game.begin(0), step)

    def _locate(self, copy: int) -> str:
        return f"environment {self.e} ({self.settings.name}), copy {copy}, frame {self.clock.frame}"
