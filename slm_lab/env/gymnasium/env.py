"""A Gymnasium environment in the AEB space: each body has its own copies."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.vector.utils import iterate

from slm_lab.env.base import Purpose
from slm_lab.env.gymnasium.atari import is_atari
from slm_lab.env.gymnasium.copies import Blueprint, Copies
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.gymnasium.vector import CartPoleVector, DealtVector, ReplayedVector, Vector, row_info
from slm_lab.env.info import InfoReader
from slm_lab.env.pool import Pool, count_processes
from slm_lab.env.stepped import SteppedEnv
from slm_lab.space.actions import ActionCodec
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import RunError, SpecError, under

# Its whole state is known, and from this many copies on it is the faster way.
_CARTPOLE_VECTOR, _CARTPOLE_COPIES = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv", 8
# Episodes in a chunk of a generation: enough to hide a tick's own cost, and few enough to share among workers.
_CARTPOLE_CHUNK, _CHUNK, _IMAGE_CHUNK, _IMAGE_BYTES = 512, 32, 4, 2**14


class GymnasiumEnv(SteppedEnv):
    Settings = GymnasiumSettings

    def __init__(self, settings: GymnasiumSettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        if purpose.centralized:
            raise SpecError("a centralised critic needs the state() of a PettingZoo environment. Use PPO.", "kind")
        self.clock.copies = count = sum(seating.bodies().values()) * purpose.copies
        self._check_count(count)
        factory = Factory(settings, purpose.scoring)
        self._stepper = (self._as_vector if self._suits_vector(factory, count) else self._as_copies)(factory, count)
        start, spaces = 0, (self._plan.states, self._plan.actions)
        for a, bodies in seating.bodies().items():
            rows = self._stepper.rows[start : start + bodies * purpose.copies]
            self.add_group(
                Group(
                    a, e, range(bodies), rows, *spaces, settings.name, self.clock, settings.info_keys, settings.frames
                )
            )
            start += len(rows)
        self.at_once = self._chunk(factory)

    def deal(self, seeds: Sequence[int]) -> None:
        self._stepper.dealt = list(seeds)

    def _chunk(self, factory: Factory) -> int:
        if is_atari(factory.source):
            return _IMAGE_CHUNK
        if self._suits_vector(factory, _CARTPOLE_CHUNK):  # in any other vector, an episode may depend on its row
            return _CARTPOLE_CHUNK if factory.vector_entry == _CARTPOLE_VECTOR else 1
        return _IMAGE_CHUNK if self._stepper.rows.state[0].nbytes >= _IMAGE_BYTES else _CHUNK

    def _locate(self, copy: int) -> str:
        for group in self.groups:
            if copy < len(group.rows):
                break
            copy -= len(group.rows)
        return group.locate(copy)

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
            factory.vector_entry == _CARTPOLE_VECTOR and not factory.kwargs and count >= _CARTPOLE_COPIES
        )

    def _as_vector(self, factory: Factory, count: int) -> Vector:
        env = factory.vector(count, self.purpose.processes)
        observations, info = env.reset(seed=None if factory.atari else 0)  # a seed loads each ROM anew
        first = next(iterate(env.observation_space, observations)), row_info(info, 0)
        self._draw_up(factory, count, env.single_observation_space, env.single_action_space, first)
        self.stepping = "through its vector entry point"
        cartpole = factory.vector_entry == _CARTPOLE_VECTOR
        if cartpole:  # it checks every action again, in a fifth of its step
            env.unwrapped.action_space.contains = lambda x: True  # type: ignore[method-assign]
        if self.purpose.scoring:
            return DealtVector(self._plan, self._plan.allocate(), env, factory() if cartpole else None)
        return (CartPoleVector if cartpole else ReplayedVector)(self._plan, self._plan.allocate(), env)

    def _as_copies(self, factory: Factory, count: int) -> Copies | Pool:
        stepping = self.settings.stepping
        processes = count_processes(stepping, self.purpose.processes, count, bool(self.purpose.render_mode))
        with closing(factory()) as probe:
            self._draw_up(factory, count, probe.observation_space, probe.action_space, probe.reset(seed=0))
            self._choose_render_mode(probe.metadata)
            if stepping == "auto" and processes > 1 and not self._suits_workers(probe, count):
                processes = 1
        self.stepping = "in this process" if processes == 1 else f"in {processes} processes"
        if processes > 1:
            return Pool(self._plan, processes)
        return self._plan.stepper(self._plan.allocate(), 0, count, self._render_mode)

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
        if self._plan.info.masked:
            return False  # only legal actions may be tried, and such games are quick
        probe.action_space.seed(0)
        actions = iter([probe.action_space.sample() for _ in range(20)])
        return self._worth_workers(
            lambda: probe.reset(seed=0),
            lambda: any(probe.step(next(actions))[2:-1]),
            count,
        )
