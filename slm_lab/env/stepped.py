"""The base of environments whose copies are Python objects, stepped here or in workers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from slm_lab.env.base import Env, Resumption
from slm_lab.env.changes import read_attribute, set_attribute
from slm_lab.env.cluster_pool import ClusterPool
from slm_lab.env.pool import Pace, Plan, Pool, measure_pace
from slm_lab.env.settings import SteppedSettings
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import MachineError, RunError, SpecError
from slm_lab.workers.watchdog import Call, Watchdog

log = logging.getLogger(__name__)

MAX_COPIES, MAX_ISOLATED_COPIES = 100_000, 256
_WORKER_TICK_SECONDS, _CLUSTER_TICK_SECONDS, _WORKER_RUN_SECONDS = 250e-6, 2e-3, 3.0
_SLOW_TICK_SECONDS = 2e-3
_WAITING_CPUS = 0.125  # that Ray sets aside for a worker whose copies mostly wait


def display_metadata(env: Any) -> dict[str, Any]:
    metadata = getattr(env, "metadata", None) or {}
    return {"render_modes": list(metadata.get("render_modes") or ()), "render_fps": metadata.get("render_fps")}


class SteppedEnv(Env):
    """`_stepper` has the methods of a Pool. An exception from it may have a `copy_index` that tells where it was."""

    Settings = SteppedSettings
    sample: Any  # what one copy showed of its spaces, from which another instance is planned without a spare copy
    _stepper: Any
    _render_mode: str | None = None
    _seed = 0
    _as_built: dict[str, str] = {}  # of its only copy: the values that callbacks have since replaced

    @property
    def can_leave_process(self) -> bool:
        """Whether its copies can be stepped in other processes."""
        raise NotImplementedError

    def space_reset(self, seed: int) -> DataSpace:
        self._seed = seed
        if self.purpose.trainer and self.settings.exclusive:
            self.purpose.trainer.disturbed = True
        try:
            self._stepper.reset(seed)
        except Exception as error:
            self._fail(error)
        return self.step_e.state

    def begin_step(self) -> None:
        if isinstance(self._stepper, Pool):
            try:
                self._stepper.begin_step()
            except Exception as error:
                self._fail(error)

    def space_step(self, action_e: DataSpace) -> StepSpace:
        try:
            self.clock.frame += self._stepper.step()
        except Exception as error:
            self._fail(error)
        return self.step_e

    def render(self) -> np.ndarray | None:
        return self._stepper.render() if self._render_mode else None

    def close(self) -> None:
        self._stepper.close()

    def first_copy(self) -> Any:
        """The user's own object, where it is in this process."""
        return self._stepper.first_env()

    def lend(self) -> Any:
        return self.first_copy() if self.settings.exclusive else None

    def carried(self) -> list[Any]:
        return self._stepper.carried()

    def take_carried(self, carried: list[Any]) -> None:
        self._stepper.take_carried(carried)

    def set_attr(self, name: str, encoded: str) -> None:
        if (only := self.lend()) is not None and name not in self._as_built:
            self._as_built = self._as_built | {name: read_attribute(only, name)}
        self._stepper.set_attr(name, encoded)

    @contextmanager
    def lending(self) -> Iterator[None]:
        only = self.lend()
        in_training = {name: read_attribute(only, name) for name in self._as_built}
        try:
            for name, encoded in self._as_built.items():
                set_attribute(only, name, encoded)
            yield
        finally:
            for name, encoded in in_training.items():
                set_attribute(only, name, encoded)

    def get_state(self) -> dict[str, Any]:
        return {"seed": self._seed, "tracks": self._stepper.tracks(), "as_built": self._as_built}

    def set_state(self, state: dict[str, Any]) -> Resumption:
        self._seed, self._as_built = state["seed"], state["as_built"]
        outcomes = self._stepper.replay(self._seed, state["tracks"], self.settings.findings)
        return min(outcomes, key=lambda outcome: (outcome.episodes_go_on, not outcome.cause))

    def _borrowed(self) -> Any:
        """Training's copy, where there can be no other."""
        return self.purpose.trainer and self.purpose.trainer.lend()

    def _check_count(self, copies: int) -> None:
        if copies > MAX_COPIES:
            raise SpecError(f"gives {copies:,} copies in all, over the limit of {MAX_COPIES:,}", "num_envs")
        if copies > MAX_ISOLATED_COPIES and self.settings.isolation == "process":
            problem = f"each copy needs a process of its own{self._because()}"
            raise SpecError(f"{problem}, and {copies:,} is over the limit of {MAX_ISOLATED_COPIES}", "num_envs")

    def _check_only_copy(self, copies: int) -> None:
        if copies > 1 and self.settings.exclusive:
            raise SpecError(
                f"only one copy of {self.settings.name} can exist{self._because()}, but the spec asks for {copies}. "
                "Give it one body, with one copy.",
                "num_envs",
            )

    def _because(self) -> str:
        return f" ({dependence})" if (dependence := self.settings.findings.dependence) else ""

    def _about_turns(self) -> str:
        taking_turns = f". Only one can exist{self._because()}, so evaluation and the baseline take turns on it"
        return taking_turns if self.settings.exclusive else ""

    def _make_stepper(self, plan: Plan, measure: Callable[[], Pace | None], given: Any) -> Any:
        """What steps all copies. Its `rows` are theirs. `measure` times a spare copy."""
        if self.settings.isolation == "process":
            self.stepping = f"in a process each, as they are not independent{self._because()}"
            return Pool(plan, plan.count, self._render_mode, here=False)
        purpose, stepping = self.purpose, self.settings.stepping
        in_place = self.settings.is_isolated or purpose.render_mode or stepping == "process"
        may_move = not in_place and self.can_leave_process and plan.count > 1
        has_room = max(purpose.processes, purpose.waiting_processes) > 1 or purpose.hire
        pace = measure() if may_move and has_room and self.settings.findings.portable else None
        asked = may_move and stepping == "workers"
        if purpose.hire and (asked or self._outweighs(pace, plan.count, _CLUSTER_TICK_SECONDS)):
            self.stepping, self.on_cluster = "on the Ray cluster", True
            return ClusterPool(plan, purpose.hire, _WAITING_CPUS if pace and pace.mostly_waits else 1)
        processes = 1
        if asked or self._outweighs(pace, plan.count, _WORKER_TICK_SECONDS):
            most = purpose.waiting_processes if pace and pace.mostly_waits else purpose.processes
            processes = min(plan.count, max(most, 1 + asked))
        if processes > 1 and purpose.overlapped:
            # Training keeps this process's core busy for much of a quick tick, and for little of a slow one.
            workers = processes - (not self._outweighs(pace, plan.count, _SLOW_TICK_SECONDS))
            self.stepping = f"in {workers} other process{'es' * (workers > 1)}, while this one trains"
            return Pool(plan, workers, here=False)
        self.stepping = ("in this process" if processes == 1 else f"in {processes} processes") + self._about_turns()
        if processes > 1:
            return Pool(plan, processes)
        return plan.stepper(self._allocate(plan), 0, plan.count, self._render_mode, given)

    def _outweighs(self, pace: Pace | None, copies: int, round_trip: float) -> bool:
        """Whether a tick outweighs a round trip to workers, and the run their start."""
        frames = copies * (self.settings.step_limit() or 1000) * 10 if self.purpose.evaluation else self.clock.max_frame
        return pace is not None and pace.seconds * copies > round_trip and pace.seconds * frames > _WORKER_RUN_SECONDS

    def _allocate(self, plan: Plan) -> Any:
        return plan.allocate()

    def _choose_render_mode(self, metadata: dict[str, Any]) -> None:
        wanted, self.fps = self.purpose.render_mode, metadata["render_fps"] or self.fps
        self._render_mode = wanted if wanted in metadata["render_modes"] else None
        if wanted and not self._render_mode:
            log.warning("%s has no render mode %r, so there is nothing to show.", self.settings.name, wanted)
        if self._borrowed() is not None:  # training's copy was built to draw nothing
            self._render_mode = None

    def _measure_pace(self, reset: Callable[[], object], step: Callable[[], bool]) -> Pace | None:
        with Watchdog(lambda: Call(0, self.settings.timeout or np.inf, f"{self.locate()}, in a trial step")):
            return measure_pace(reset, step)

    def _locate(self, copy: int) -> str:
        """Where and when something happened to one copy."""
        raise NotImplementedError

    def _fail(self, error: Exception) -> NoReturn:
        """Say where it happened. An error in the environment's own code keeps its traceback."""
        place = self._locate(error.copy_index) if hasattr(error, "copy_index") else self.locate()
        if isinstance(error, SpecError) and self.purpose.probing:
            raise error
        if isinstance(error, MachineError):
            raise type(error)(f"{place}: {error}") from None
        if isinstance(error, RunError | SpecError):
            raise RunError(f"{place}: {error}") from None
        error.add_note(f"This happened in {place}.")
        raise error
