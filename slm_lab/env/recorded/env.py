"""Environments in which nothing is played, so that an agent learns from recordings alone."""

from typing import Any

from slm_lab.env.base import Env, Purpose, Resumption
from slm_lab.env.info import shows_mask
from slm_lab.env.recorded.finding import find_recordings
from slm_lab.env.settings import ReadingSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Extras, Rows
from slm_lab.space.seating import Seating
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError, under


class IdleEnv(Env):
    """No row is ever due. A tick is a frame, in which an offline agent updates once. Evolution never steps it."""

    has_episodes, stepping = False, "only in evaluations"
    _only_copy: Any = None

    @classmethod
    def of(cls, live: Env) -> "IdleEnv":
        """It takes over the bodies of a live environment, and closes that unless evaluations must borrow its copy."""
        env = cls(live.settings, live.e, live.seating, live.purpose)
        env.groups, env.clock, env.open_seats = live.groups, live.clock, live.open_seats
        env.clock.copies, env.clock.per_frame = 1, 0
        env.at_once = live.at_once
        env._only_copy = live.lend()
        if env._only_copy is None:
            live.close()
        return env

    def lend(self) -> Any:
        return self._only_copy

    def space_reset(self, seed: int) -> DataSpace:
        for group in self.groups:
            group.rows.flags[...] = group.active = False
        return self.step_e.state

    def space_step(self, action_e: DataSpace) -> StepSpace:
        self.clock.frame += 1
        return self.step_e

    def set_state(self, state: dict[str, Any]) -> Resumption:
        self.space_reset(0)
        return Resumption(True)


class DatasetEnv(IdleEnv):
    """The spaces of a dataset that has no live environment. Its evaluations have no episodes."""

    Settings = ReadingSettings
    whole_games, stepping = True, "never"

    def __init__(self, settings: ReadingSettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        for key in ("kwargs", "info_keys", "max_t"):
            if getattr(settings, key):
                raise SpecError("a dataset is never stepped, so this has no effect", key)
        with under("name"):
            recordings = find_recordings([settings.name])
            observations, actions = recordings[0].observation_space, ActionCodec(recordings[0].action_space)
            has_mask = shows_mask(observations, actions.space, settings.mask_sources)
            states = StateCodec(observations, has_mask, settings.byte_scaling)
        informed = "info" in settings.mask_sources and any(recording.masked for recording in recordings)
        masked = actions.branches and (has_mask or informed)
        extras: Extras = {"mask": ((sum(actions.branches),), bool)} if masked else {}
        self.clock.copies, self.clock.per_frame = 1, 0
        for a, bodies in seating.bodies().items():
            rows = Rows.allocate(bodies * purpose.copies, states, actions, extras)
            self.add_group(
                Group(a, e, range(bodies), rows, states, actions, settings.name, self.clock, frames=settings.frames)
            )
