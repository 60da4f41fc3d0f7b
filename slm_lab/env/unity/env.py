"""A Unity scene in the AEB space: each behaviour is a seat, each Unity agent a body, and each player a copy."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from slm_lab.env.base import Env, Purpose, Resumption
from slm_lab.env.unity import compat
from slm_lab.env.unity.settings import UnitySettings
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.group import Group
from slm_lab.space.rows import Rows
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import derive_seed
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError, show

if TYPE_CHECKING or compat.is_installed():  # without the extra, a spec can still be read
    from slm_lab.env.unity.behaviour import Behaviour, picture
    from slm_lab.env.unity.discovery import discover
    from slm_lab.env.unity.player import Player, Report
    from slm_lab.env.unity.slots import AgentSlots

log = logging.getLogger(__name__)

MAX_PLAYERS = 256


class UnityEnv(Env):
    """A frame is one exchange with one player, however many of its agents take part."""

    Settings = UnitySettings
    has_seats = open_seats = True
    watched = lasting = False
    most_evaluation_copies = 1

    def __init__(self, settings: UnitySettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        if not compat.is_installed():
            raise SpecError('Unity needs an extra: pip install ".[unity]"', "kind")
        if purpose.copies > MAX_PLAYERS:
            raise SpecError(f"gives {purpose.copies:,} players, over the limit of {MAX_PLAYERS}", "num_envs")
        self.stepping = "in the editor" if settings.exclusive else "in a player each"
        self._slots: dict[str, AgentSlots] = {}
        self._behaviours: dict[str, tuple[int, dict[str, Any]]] = {}  # each behaviour's agent, and its description
        self._blocks: list[list[Any]] = []  # each group's behaviour, and its number of bodies
        self._players: list[Player] = []
        self._owned = ExitStack()
        self._latest: Report = {}
        self._now = 0
        self._shown = purpose.dev or bool(purpose.render_mode)
        if isinstance(purpose.trainer, UnityEnv):
            self.set_state(purpose.trainer.get_state())  # so that each body is evaluated under its own coordinates
            self._players = purpose.trainer._players if settings.exclusive else []
        else:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._discover()
                if settings.exclusive:
                    on_failure.pop_all()
        self.clock.per_frame = np.inf

    def space_reset(self, seed: int) -> DataSpace:
        """A player takes a seed only as it starts, so training starts its players afresh.

        An evaluation does so for its first round only. The editor keeps the seed that it connected with.
        """
        if not self.settings.exclusive and not (self.purpose.evaluation and self._players):
            self.close()
            with self._locating():
                self._launch([derive_seed(seed, copy) for copy in range(self.purpose.copies)])
        elif self.settings.exclusive and self.purpose.trainer:
            self.purpose.trainer.disturbed = True
        for slots in self._slots.values():
            slots.forget()
        for copy, player in enumerate(self._players):
            with self._locating(copy):
                player.reset()
                self._receive(copy)
        return self.step_e.state

    def space_step(self, action_e: DataSpace) -> StepSpace:
        all_slots, max_t = self._slots.values(), self.settings.max_t
        for copy, player in enumerate(self._players):  # all players step at once
            chosen = ((slots.behaviour, slots.actions(copy, self._now)) for slots in all_slots)
            player.step({behaviour.name: behaviour.split(rows) for behaviour, rows in chosen if rows is not None})
        for slots in all_slots:
            slots.lower_flags()
        self._now += 1
        for copy, player in enumerate(self._players):
            with self._locating(copy):
                self._receive(copy)
                for slots in all_slots:
                    slots.drop_absent(copy, self._now)
                # The protocol can reset only a whole scene.
                if max_t and any(slots.longest_episode(copy, self._now) >= max_t for slots in all_slots):
                    for slots in all_slots:
                        slots.interrupt(copy, self._now)
                    player.reset()
                    self._receive(copy)
        self.clock.frame += len(self._players)
        return self.step_e

    def render(self) -> np.ndarray | None:
        """What an agent's camera saw on the latest step. The protocol has no other picture."""
        pictures = (picture(agents[0]) for agents in self._latest.values() if self.purpose.render_mode == "rgb_array")
        return next((found for found in pictures if found is not None), None)

    def close(self) -> None:
        self._players = []
        self._owned.close()

    def get_state(self) -> dict[str, Any]:
        return {"behaviours": list(self._behaviours.values()), "blocks": self._blocks}

    def set_state(self, state: dict[str, Any]) -> Resumption:
        if state["blocks"][: len(self._blocks)] != self._blocks:
            raise RunError(
                f"{self.locate()}: the scene starts with the agents {show(self._blocks)}, "
                f"but the saved run's started with {show(state['blocks'][: len(self._blocks)])}"
            )
        for a, description in state["behaviours"][len(self._slots) :]:
            self._add_behaviour(a, description)
        for name, bodies in state["blocks"][len(self._blocks) :]:
            self._add_bodies(name, bodies)
        return Resumption(False, "a Unity scene cannot be saved")

    def _launch(self, seeds: list[int]) -> None:
        for copy, seed in enumerate(seeds):
            self._players.append(Player(self.settings, seed, shown=self._shown and not copy))
            self._owned.callback(self._players[-1].close)

    def _discover(self) -> None:
        """Make the first bodies, from what one player shows."""
        try:
            self._launch([self.purpose.seed])
            findings = discover(self._players[0], self.seating)
        except RunError as error:
            raise RunError(f"environment {self.e} ({self.settings.name}): {error}") from None
        for a, description, bodies in findings:
            self._add_behaviour(a, description)
            self._add_bodies(description["name"], bodies)

    def _receive(self, copy: int) -> None:
        player = self._players[copy]
        report = player.receive()
        for name, agents in report.items():
            if name not in self._slots:
                if all(agent.done for agent in agents):
                    continue
                self._add_behaviour(self.seating.owner(name), player.describe(name, agents[0]))
            self._slots[name].take(copy, agents, self._now)
        if not copy:
            self._latest = report

    def _add_behaviour(self, a: int, description: dict[str, Any]) -> None:
        behaviour, settings = Behaviour(**description), self.settings
        self._behaviours[behaviour.name] = a, description
        self._slots[behaviour.name] = AgentSlots(
            behaviour, settings, self.purpose.copies, partial(self._grow, behaviour.name)
        )
        drawn = settings.graphics or settings.exclusive or self._shown
        if behaviour.has_images and not (drawn or self.purpose.trainer):
            log.warning(
                '%s sees images. If a camera makes them, they are blank without "graphics": true.', behaviour.name
            )

    def _grow(self, name: str, missing: int) -> None:
        """Each group costs a forward pass a tick, so a large behaviour grows by a quarter at least."""
        self._add_bodies(name, max(missing, len(self._slots[name].bodies) // 4))

    def _add_bodies(self, name: str, bodies: int) -> None:
        slots, (a, _) = self._slots[name], self._behaviours[name]
        codecs, first = (slots.behaviour.states, slots.behaviour.actions), self._bodies_of(a)
        rows = Rows.allocate(bodies * self.purpose.copies, *codecs, slots.behaviour.extras)
        for percept in (rows.percept, rows.final) if slots.behaviour.extras else ():
            percept["mask"][:] = True  # the nets also run on rows that have no agent yet
        numbers = range(first, first + bodies)
        group = Group(a, self.e, numbers, rows, *codecs, self.settings.name, self.clock, frames=self.settings.frames)
        group.seats = [name] * bodies
        slots.add(group, rows)
        self._blocks.append([name, bodies])
        self.add_group(group)

    def _bodies_of(self, a: int) -> int:
        return sum(len(group.slots) for group in self.groups if group.a == a)

    @contextmanager
    def _locating(self, copy: int | None = None) -> Iterator[None]:
        try:
            yield
        except (RunError, SpecError) as error:
            place = f", copy {copy}" if copy is not None and len(self._players) > 1 else ""
            raise RunError(f"{self.locate()}{place}: {error}") from None
