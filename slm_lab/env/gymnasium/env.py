"""A Gymnasium environment in the AEB space: each body has its own copies."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector.utils import iterate

from slm_lab.env.base import Env, Purpose
from slm_lab.env.gymnasium.copies import Blueprint, Copies
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.gymnasium.info import InfoReader
from slm_lab.env.gymnasium.pool import Pool
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.gymnasium.vector import Vector, row_info
from slm_lab.space.actions import ActionCodec
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.group import Group
from slm_lab.space.layout import AEB
from slm_lab.space.observations import StateCodec
from slm_lab.space.seeds import GlobalGenerators
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError, under

log = logging.getLogger(__name__)

MAX_COPIES = 100_000
# Vector entry points whose whole state is known, with the number of copies from which they are the faster way.
_TRUSTED_VECTORS = {"gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv": 8}
# Workers pay when a tick outweighs a round trip to them, and the run outweighs their start.
_WORKER_TICK_SECONDS, _WORKER_RUN_SECONDS = 250e-6, 3.0


class GymnasiumEnv(Env):
    Settings = GymnasiumSettings

    def __init__(self, settings: GymnasiumSettings, e: int, bodies: Sequence[AEB], purpose: Purpose) -> None:
        super().__init__(settings, e, bodies, purpose)
        count = len(bodies) * purpose.copies
        if count > MAX_COPIES:
            raise SpecError(f"gives {count:,} copies in all, over the limit of {MAX_COPIES:,}", "num_envs")
        factory = Factory(settings)
        self._render_mode: str | None = None
        self._stepper: Copies | Pool | Vector
        self._stepper = (self._as_vector if self._suits_vector(factory, count) else self._as_copies)(factory, count)
        self.groups, start = [], 0
        for a, own in groupby(bodies, key=lambda aeb: aeb[0]):
            slots = [b for _, _, b in own]
            rows = self._stepper.rows[start : start + len(slots) * purpose.copies]
            spaces = self._plan.states, self._plan.actions
            self.groups.append(
                Group(a, e, slots, rows, *spaces, settings.name, self.clock, settings.info_keys, settings.frames)
            )
            start += len(rows)

    def space_reset(self, seed: int) -> DataSpace:
        try:
            self._stepper.reset(seed)
        except Exception as error:
            self._fail(error)
        return self.step_e.state

    def space_step(self, action_e: DataSpace) -> StepSpace:
        try:
            self.clock.frame += self._stepper.step()
        except Exception as error:
            self._fail(error)
        return self.step_e

    def render(self) -> np.ndarray | None:
        return self._stepper.render() if self._render_mode and isinstance(self._stepper, Copies) else None

    def close(self) -> None:
        self._stepper.close()

    def _fail(self, error: Exception) -> NoReturn:
        """Say where it happened. An error in the environment's own code keeps its traceback."""
        place, row = f"environment {self.e} ({self.settings.name}), frame {self.clock.frame}", getattr(error, "row", -1)
        for group in self.groups:
            if 0 <= row < len(group.rows):
                place = group.locate(row)
            row -= len(group.rows)
        if isinstance(error, RunError):
            raise RunError(f"{place}: {error}") from None
        error.add_note(f"This happened in {place}.")
        raise error

    def _suits_vector(self, factory: Factory, count: int) -> bool:
        stepping = self.settings.stepping
        if factory.only_vector and stepping in ("process", "workers"):
            raise SpecError(f"{factory.name} has only a vector entry point", "stepping")
        if stepping == "vector" and factory.vector_entry is None:
            raise SpecError(f"{factory.name} has no vector entry point", "stepping")
        if factory.only_vector or stepping == "vector":
            if factory.wrappers:
                raise SpecError("wrappers go around single copies, and a vector entry point has none", "wrappers")
            return factory.only_vector or not self.purpose.render_mode
        if stepping != "auto" or factory.wrappers or self.purpose.render_mode:
            return False
        return bool(factory.atari) or (
            not factory.kwargs and count >= _TRUSTED_VECTORS.get(str(factory.vector_entry), np.inf)
        )

    def _as_vector(self, factory: Factory, count: int) -> Vector:
        env = factory.vector(count, self.purpose.processes)
        observations, info = env.reset(seed=0)
        first = next(iterate(env.observation_space, observations)), row_info(info, 0)
        self._draw_up(factory, count, env.single_observation_space, env.single_action_space, first)
        self.stepping = "through its vector entry point"
        return Vector(self._plan, self._plan.allocate(), env)

    def _as_copies(self, factory: Factory, count: int) -> Copies | Pool:
        stepping, wanted = self.settings.stepping, self.purpose.render_mode
        processes = min(count, max(self.purpose.processes, 2 if stepping == "workers" else 1))
        if wanted or stepping == "process" or os.name != "posix":
            processes = 1
        with closing(factory()) as probe:
            self._draw_up(factory, count, probe.observation_space, probe.action_space, probe.reset(seed=0))
            self._render_mode = wanted if wanted in probe.metadata.get("render_modes", ()) else None
            if stepping == "auto" and processes > 1 and not self._suits_workers(probe, count):
                processes = 1
        if wanted and not self._render_mode:
            log.warning("%s has no render mode %r, so there is nothing to show.", factory.name, wanted)
        self.stepping = "in this process" if processes == 1 else f"in {processes} processes"
        if processes > 1:
            return Pool(self._plan, processes)
        return Copies(self._plan, self._plan.allocate(), 0, count, self._render_mode)

    def _draw_up(self, factory: Factory, count: int, observations: Any, actions: Any, first: Any) -> None:
        """Plan the rows, from the spaces and from what one copy's first `reset` returned."""
        with under("name"):
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
                raise SpecError(f"its reset should return (observation, info), but returned a {type(first).__name__}")
            states, codec = StateCodec(observations), ActionCodec(actions)
            masked = "action_mask" in first[1] and bool(codec.branches)
            lives = bool(factory.atari) and self.settings.life_loss_info and not self.purpose.evaluation
            reader = InfoReader(self.settings.info_keys, codec, masked, lives)
            self._plan = Blueprint(factory, states, codec, reader, count, self.purpose.evaluation, self.purpose.seed)
            try:
                states.check(first[0])
                reader.read(first[1], replace(self._plan, count=1).allocate(), 0)
            except RunError as error:
                raise SpecError(f"after a reset, {error}") from None

    def _suits_workers(self, probe: gymnasium.Env, count: int) -> bool:
        """Time a spare copy. The answer changes only the speed: workers give the same results."""
        if self._plan.info.masked:
            return False  # only legal actions may be tried, and such games are quick
        generators = GlobalGenerators()
        before = generators.get_state()
        probe.reset(seed=0)
        probe.action_space.seed(0)
        times: list[float] = []
        while len(times) < 20 and sum(times) < 0.1:
            action, started = probe.action_space.sample(), time.perf_counter()
            ended = any(probe.step(action)[2:-1])
            times.append(time.perf_counter() - started)
            if ended:
                break
        if not generators.is_at(before):
            generators.set_state(before)
            return False  # its results would depend on which process steps which copy
        step = float(np.median(times))
        frames = count * (self.settings.step_limit() or 1000) * 10 if self.purpose.evaluation else self.clock.max_frame
        return step * count > _WORKER_TICK_SECONDS and step * frames > _WORKER_RUN_SECONDS
