"""The world in the AEB space: each slot is a body, and each block of slots a group."""

import logging
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.env.base import Purpose, Resumption
from slm_lab.env.ecology import pictures
from slm_lab.env.ecology.founders import read_founders
from slm_lab.env.ecology.records import Records
from slm_lab.env.ecology.rules import ACTIONS
from slm_lab.env.ecology.settings import EcologySettings
from slm_lab.env.ecology.world import NEVER, World
from slm_lab.env.habitat import SCORE, Habitat
from slm_lab.space.actions import ActionCodec
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns, Rows
from slm_lab.space.seating import Seating
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError, under

log = logging.getLogger(__name__)


class EcologyEnv(Habitat):
    """All groups have one size, so those that births add run the code that was compiled for the first."""

    Settings = EcologySettings
    fps = pictures.FPS
    stepping = "in this process"

    def __init__(self, settings: EcologySettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        if purpose.evaluation:
            raise SpecError("an ecology has no episodes for a policy to play: each creature learns for its own life")
        self.clock.per_frame = settings.cells
        self._codecs = (
            StateCodec(spaces.Box(0, 1, settings.window, np.uint8)),
            ActionCodec(spaces.Discrete(len(ACTIONS))),
        )
        self._window: pictures.Window | None = None
        self._begin(purpose.seed)

    @property
    def extinct(self) -> bool:
        return not len(self.world.living)

    def space_reset(self, seed: int) -> DataSpace:
        with under("founders"):
            founders = read_founders(self.settings.founders, self.settings) if self.settings.founders else None
        self._begin(seed, founders)
        self._records.note_step(self.world)
        return self.step_e.state

    def space_step(self, action_e: DataSpace) -> StepSpace:
        world, groups = self.world, self.groups
        shown = [group.rows.log_policy for group in groups if group.rows.log_policy is not None]
        log_policy = np.concatenate(shown) if world.scoring else None
        world.step(np.concatenate([group.rows.action[:, 0] for group in groups]), log_policy)
        self.clock.frame += 1
        self._publish()
        self._records.note_step(world)
        if self._has_census():
            self._records.note_census(world, self._losses())
            if self.purpose.dev and log.isEnabledFor(logging.DEBUG):
                log.debug("%s", self.as_text())
        if self.purpose.render_mode == "human":
            self.show()
        return self.step_e

    def take_rows(self, closing: bool = False) -> dict[str, Columns]:
        if closing:
            self._records.note_survivors(self.world)
            if not self._has_census():
                self._records.note_census(self.world, self._losses())
        return self._records.take()

    def figures(self) -> dict[str, Any]:
        world, living = self.world, self.world.creatures[self.world.living]
        return {
            SCORE: None if math.isnan(score := world.policy_score) else score,
            "extinct": self.extinct,
            "population": len(living),
            "generation": float(living["generation"].mean()) if len(living) else None,
            "lives": world.lives,
        }

    def occupants(self) -> Columns:
        slots = self.world.creatures
        return {name: np.where(slots["death"] == NEVER, slots[name], np.nan) for name in ("life", "age", SCORE)}

    def render(self) -> np.ndarray:
        return pictures.as_picture(self.world)

    def as_text(self) -> str:
        return pictures.as_text(self.world)

    def show(self) -> None:
        self._window = self._window or pictures.Window()
        self._window.show(self.render())

    def close(self) -> None:
        if self._window:
            self._window.close()
        self._window = None

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"world": self.world}

    def set_state(self, state: dict[str, Any]) -> Resumption:
        self.world.set_state(state["world"])
        self._publish()
        return Resumption(True)

    def _begin(self, seed: int, founders: np.ndarray | None = None) -> None:
        self.world = World(self.settings, seed, self.settings.block, founders)
        self._records = Records(self.world, self.settings.trace)
        self.tables = self._records.columns
        self._publish()

    def _publish(self) -> None:
        """Write the world into the rows. A child that died at birth never has a body."""
        world, block = self.world, self.world.block
        while (first := len(self.groups) * block) < len(world.creatures):
            self._add_bodies(range(first, first + block))
        for index, group in enumerate(self.groups):
            slots = slice(index * block, (index + 1) * block)
            rows, creatures = group.single_rows, world.creatures[slots]
            alive = creatures["death"] == NEVER
            np.multiply(creatures["reward"], rows.due, out=rows.reward)
            np.greater(rows.due, alive, out=rows.terminated)
            np.copyto(rows.life, creatures["life"], where=alive)
            rows.due[:], rows.state[:], group.active = alive, world.windows[slots], bool(np.count_nonzero(alive))
            if len(world.died):
                rows.final["state"][:] = rows.state

    def _add_bodies(self, slots: range) -> None:
        settings, [a] = self.settings, self.seating.counts
        rows = Rows.allocate(len(slots), *self._codecs)
        group = Group(a, self.e, slots, rows, *self._codecs, settings.name, self.clock, frames=settings.frames)
        group.has_lives = group.mortal = True
        group.rows.log_policy = np.full((len(slots), len(ACTIONS)), -math.log(len(ACTIONS)), np.float32)
        self.add_group(group)

    def _has_census(self) -> bool:
        return self.world.frame == 1 or self.world.frame % self.settings.census_frequency == 0

    def _losses(self) -> np.ndarray:
        """Of the living, with NaN for one that has not trained. A newborn's body still has its last occupant's."""
        world = self.world
        loss = np.concatenate([group.loss for group in self.groups])[world.living]
        return np.where((loss != 0) & (world.creatures["birth"][world.living] < world.frame), loss, np.nan)
