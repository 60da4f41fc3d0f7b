"""A Gymnasium environment in the AEB space: each body has its own copies."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

from slm_lab.env.base import Purpose
from slm_lab.env.gymnasium.atari import is_atari
from slm_lab.env.gymnasium.copies import Blueprint
from slm_lab.env.gymnasium.factory import Factory, Sample
from slm_lab.env.gymnasium.masks import MaskInInfo, VectorMaskInInfo
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.gymnasium.vector import CartPoleVector, DealtVector, ReplayedVector, Vector, row_info
from slm_lab.env.info import InfoReader, has_choices, naming_reset_arguments, shows_mask
from slm_lab.env.pool import Pace
from slm_lab.env.stepped import SteppedEnv, display_metadata
from slm_lab.space.actions import ActionCodec, draw_into
from slm_lab.space.goals import GoalFunction, GoalRules
from slm_lab.space.group import Group
from slm_lab.space.observations import MASK, StateCodec
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import seeded_globals, stream
from slm_lab.spec.errors import RunError, SpecError, under

# Its whole state is known, and from this many copies on it is the faster way.
_CARTPOLE_VECTOR, _CARTPOLE_COPIES = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv", 8
# Episodes in a chunk of a generation: enough to hide a tick's own cost, and few enough to share among workers.
_CARTPOLE_CHUNK, _CHUNK, _IMAGE_CHUNK, _IMAGE_BYTES = 512, 32, 4, 2**14


class GymnasiumEnv(SteppedEnv):
    Settings = GymnasiumSettings
    sample: Sample
    _spare: gymnasium.Env | None = None  # a copy that never steps

    def __init__(self, settings: GymnasiumSettings, e: int, seating: Seating, purpose: Purpose) -> None:
        super().__init__(settings, e, seating, purpose)
        if purpose.centralized:
            raise SpecError("a centralised critic needs the state() of a PettingZoo environment. Use PPO.", "kind")
        bodies = sum(seating.bodies().values())
        self._check_count(count := bodies * purpose.copies)
        self._factory = factory = Factory(settings, purpose.scoring)
        given = self._borrowed()
        if not settings.was_tried and factory.is_function:
            given = factory.call_function(count)
        if self._suits_vector(count):
            self._stepper = self._as_vector(
                factory.vector(count, purpose.processes) if given is None else given, bodies
            )
        else:
            self._stepper = self._as_copies(given, count)
        self.clock.copies, copies = self._plan.count, self.purpose.copies
        start, spaces = 0, (self._plan.states, self._plan.actions)
        for a, slots in seating.bodies().items():
            rows = self._stepper.rows[start : start + slots * copies]
            self.add_group(
                Group(
                    a, e, range(slots), rows, *spaces, settings.name, self.clock, settings.info_columns, settings.frames
                )
            )
            self.groups[-1].find_goal_rules = lambda: self._goal_rules
            start += len(rows)
        self.at_once = self._chunk()

    def deal(self, seeds: Sequence[int]) -> None:
        self._stepper.deal(list(seeds))

    @property
    def can_leave_process(self) -> bool:
        return not self._factory.only_vector

    @cached_property
    def _goal_rules(self) -> GoalRules | None:
        """Those of the first copy. Where all copies are in other processes, a spare one is built to ask."""
        env = self.first_copy()
        if env is None:
            with seeded_globals(0):
                env = self._spare = self._factory()
                env.reset(seed=0)
        if isinstance(env, VectorEnv):
            env = (
                env.unwrapped if hasattr(env.unwrapped, "compute_reward") else getattr(env.unwrapped, "envs", [env])[0]
            )

        def find(name: str) -> GoalFunction | None:
            try:
                method = env.get_wrapper_attr(name) if isinstance(env, gymnasium.Env) else getattr(env, name)
            except AttributeError:
                return None
            return GoalFunction(method, f"{name} of {self.settings.name}")

        reward = find("compute_reward")
        return GoalRules(reward, find("compute_terminated")) if reward else None

    def close(self) -> None:
        super().close()
        if self._spare:
            self._spare.close()

    def _chunk(self) -> int:
        if self.settings.is_isolated:
            return 1
        if is_atari(self._factory.source):
            return _IMAGE_CHUNK
        if self._suits_vector(_CARTPOLE_CHUNK):  # in any other vector, an episode may depend on its row
            return _CARTPOLE_CHUNK if self._factory.vector_entry == _CARTPOLE_VECTOR else 1
        return _IMAGE_CHUNK if self._stepper.rows.state[0].nbytes >= _IMAGE_BYTES else _CHUNK

    def _locate(self, copy: int) -> str:
        for group in self.groups:
            if copy < len(group.rows):
                break
            copy -= len(group.rows)
        return group.locate(copy)

    def _suits_vector(self, count: int) -> bool:
        factory, stepping = self._factory, self.settings.stepping
        if factory.only_vector and stepping in ("process", "workers"):
            raise SpecError(f"{factory.name} has only a vector entry point", "stepping")
        if stepping == "vector" and factory.vector_entry is None:
            raise SpecError(f"{factory.name} has no vector entry point", "stepping")
        if factory.only_vector or stepping == "vector":
            if factory.wrappers:
                raise SpecError("wrappers go around single copies, and a vector entry point has none", "wrappers")
            return factory.only_vector or not self.purpose.render_mode
        if stepping != "auto" or factory.wrappers or self.purpose.render_mode or self.settings.is_isolated:
            return False
        return bool(factory.atari) or (
            factory.vector_entry == _CARTPOLE_VECTOR and not factory.kwargs and count >= _CARTPOLE_COPIES
        )

    def _as_vector(self, env: VectorEnv, bodies: int) -> Vector:
        factory, borrowed = self._factory, self._borrowed() is not None
        self._take_size(env.num_envs, bodies)
        with under("name"), naming_reset_arguments():
            observations, info = env.reset(seed=None if factory.atari else 0)  # a seed loads each ROM anew
        first = next(iterate(env.observation_space, observations)), row_info(info, 0)
        self._draw_up(self._sample_of(env, first), env.num_envs, first)
        self.stepping = "through its vector entry point" + self._about_turns()
        cartpole = factory.vector_entry == _CARTPOLE_VECTOR
        if cartpole:  # it checks every action again, in a fifth of its step
            env.unwrapped.action_space.contains = lambda x: True  # type: ignore[method-assign]
        if self.purpose.scoring:
            return DealtVector(self._plan, self._plan.allocate(), env, borrowed, factory() if cartpole else None)
        return (CartPoleVector if cartpole else ReplayedVector)(self._plan, self._plan.allocate(), env, borrowed)

    def _take_size(self, size: int, bodies: int) -> None:
        """A function may decide for itself how many copies its vector environment has."""
        if size == bodies * self.purpose.copies:
            return
        if self.purpose.scoring or size % bodies or (self.purpose.copies > 1 and not self.purpose.evaluation):
            raise SpecError(
                f"{self.settings.name} makes {size} copies, and {bodies * self.purpose.copies} are needed. "
                "Give the function a num_envs parameter, and have it make that many.",
                "name",
            )
        self.purpose = replace(self.purpose, copies=size // bodies)

    def _as_copies(self, given: gymnasium.Env | None, count: int) -> Any:
        self._check_only_copy(count)
        sample, first = self.settings.findings.sample, None
        if sample is None:
            with ExitStack() as stack:
                spare = self._factory() if given is None else given
                stack.callback(spare.close)
                with under("name"), naming_reset_arguments():
                    first = spare.reset(seed=0)
                sample = self._sample_of(spare, first)
                self._draw_up(sample, count, first)
                # A second construction is what may fail, so an environment that is on trial keeps its first copy.
                given = spare if self.purpose.probing else None
                if self.purpose.probing:
                    stack.pop_all()
        else:
            self._draw_up(sample, count, None)
        self._choose_render_mode(sample.metadata)
        return self._make_stepper(self._plan, self._time_spare_copy, given)

    def _sample_of(self, env: Any, first: Any) -> Sample:
        """From the spaces, and from what the first `reset` returned."""
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
            problem = f"its reset should return (observation, info), but returned a {type(first).__name__}"
            raise SpecError(problem, "name")
        vector = isinstance(env, VectorEnv)
        observations, actions = (
            (env.single_observation_space, env.single_action_space)
            if vector
            else (env.observation_space, env.action_space)
        )
        informed = "info" in self.settings.mask_sources and MASK in first[1]
        with under("name"):
            masked = has_choices(actions) and (informed or isinstance(env, MaskInInfo | VectorMaskInInfo))
        return Sample(observations, actions, masked, display_metadata(env), vector)

    def _draw_up(self, sample: Sample, count: int, first: Any) -> None:
        """Plan the rows, and check that what a `first` reset returned fits them."""
        settings, purpose, self.sample = self.settings, self.purpose, sample
        with under("name"):
            has_mask = shows_mask(sample.observation_space, sample.action_space, settings.mask_sources)
            states = StateCodec(sample.observation_space, has_mask, settings.byte_scaling)
            actions = ActionCodec(sample.action_space)
            lives = bool(self._factory.atari) and settings.life_loss_info and not purpose.evaluation
            reader = InfoReader(settings.info_keys, actions, sample.masked, lives, "info" in settings.mask_sources)
            self._plan = Blueprint(self._factory, states, actions, reader, count, purpose.evaluation, purpose.seed)
            try:
                if first:
                    states.check(first[0])
                    reader.read(first[1], replace(self._plan, count=1).allocate(), 0)
            except RunError as error:
                raise SpecError(f"after a reset, {error}") from None

    def _time_spare_copy(self) -> Pace | None:
        plan, rng = replace(self._plan, count=1, one_episode=True), stream(0)
        rows = plan.allocate()

        def step() -> bool:
            if plan.info.masked:  # any other keeps its first action, as drawing one takes as long as a quick step
                draw_into(rows.action, plan.actions, rows.percept["mask"], rng)
            spare.step()
            return bool(rows.terminated[0] or rows.truncated[0])

        with seeded_globals(0), closing(plan.stepper(rows, 0, 1)) as spare, suppress(Exception):
            return self._measure_pace(lambda: spare.reset(0), step)
        return None  # training will meet the fault, and say where
