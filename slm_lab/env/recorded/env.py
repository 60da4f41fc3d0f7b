"""Environments in which nothing is played, so that an agent learns from recordings alone."""

from typing import Any

from slm_lab.env.base import Env, EnvSettings, Purpose
from slm_lab.env.recorded.finding import find_recordings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Extras, Rows
from slm_lab.space.seating import Seating
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError, under


class Standstill(Env):
    """No row is ever due. A tick is a frame, in which an offline agent updates once. Evolution never steps it."""

    stepping = "only in evaluations"

    @classmethod
    def of(cls, live: Env) -> "Standstill":
        """It takes over the bodies of a live environment, which evaluation builds for itself."""
        env = cls(live.settings, live.e, live.seating, live.purpose)
        env.groups, env.clock, env.open_seats = live.groups, live.clock, live.open_seats
        env.clock.copies, env.clock.per_frame = 1, 0
        env.at_once = live.at_once
        live.close()
        return env

    def space_reset(self, seed: int) -> DataSpace:
        for group in self.groups:
            group.rows.flags[...] = group.active = False
        return self.step_e.state

    def space_step(self, action_e: DataSpace) -> StepSpace:
        self.clock.frame += 1
        return self.step_e

    def set_state(self, state: dict[str, Any]) -> bool:
        self.space_reset(0)
        return True


class DatasetEnv(Standstill):
    """The spaces of a dataset that has no live environment. Its evaluations have no episodes."""

    whole_games, stepping = True, "never"

    def __init__(self, settings: EnvSettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        for key in ("kwargs", "info_keys", "max_t"):
            if getattr(settings, key):
                raise SpecError("a dataset is never stepped, so this has no effect", key)
        with under("name"):
            recordings = find_recordings([settings.name])
            states, actions = StateCodec(recordings[0].observation_space), ActionCodec(recordings[0].action_space)
        masked = actions.branches and any(recording.masked for recording in recordings)
        extras: Extras = {"mask": ((sum(actions.branches),), bool)} if masked else {}
        self.clock.copies, self.clock.per_frame = 1, 0
        for a, bodies in seating.bodies().items():
            rows = Rows.allocate(bodies * purpose.copies, states, actions, extras)
            self.add_group(
                Group(a, e, range(bodies), rows, states, actions, settings.name, self.clock, frames=settings.frames)
            )
