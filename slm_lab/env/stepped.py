"""The base of environments whose copies are Python objects, stepped here or in workers."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from slm_lab.env.base import Env, Resumption
from slm_lab.env.pool import Plan, Pool, worth_workers
from slm_lab.env.settings import SteppedSettings
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import MachineError, RunError, SpecError
from slm_lab.workers.watchdog import Call, Watchdog

log = logging.getLogger(__name__)

MAX_COPIES, MAX_ISOLATED_COPIES = 100_000, 256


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

    def get_state(self) -> dict[str, Any]:
        return {"seed": self._seed, "tracks": self._stepper.tracks()}

    def set_state(self, state: dict[str, Any]) -> Resumption:
        self._seed = state["seed"]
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

    def _count_processes(self, copies: int, suits_workers: Callable[[], bool]) -> int:
        """How many processes share the copies, where these need none of their own."""
        stepping = self.settings.stepping
        in_place = self.settings.is_isolated or self.purpose.render_mode or stepping == "process"
        if in_place or not self.can_leave_process:
            return 1
        if stepping == "workers":
            return min(copies, max(self.purpose.processes, 2))
        processes = min(copies, self.purpose.processes)
        return processes if processes > 1 and self.settings.findings.portable and suits_workers() else 1

    def _make_stepper(self, plan: Plan, processes: int, given: Any) -> Any:
        """What steps all copies. Its `rows` are theirs."""
        if self.settings.isolation == "process":
            self.stepping = f"in a process each, as they are not independent{self._because()}"
            return Pool(plan, plan.count, self._render_mode, here=False)
        self.stepping = ("in this process" if processes == 1 else f"in {processes} processes") + self._about_turns()
        if processes > 1:
            return Pool(plan, processes)
        return plan.stepper(self._allocate(plan), 0, plan.count, self._render_mode, given)

    def _allocate(self, plan: Plan) -> Any:
        return plan.allocate()

    def _choose_render_mode(self, metadata: dict[str, Any]) -> None:
        wanted, self.fps = self.purpose.render_mode, metadata["render_fps"] or self.fps
        self._render_mode = wanted if wanted in metadata["render_modes"] else None
        if wanted and not self._render_mode:
            log.warning("%s has no render mode %r, so there is nothing to show.", self.settings.name, wanted)
        if self._borrowed() is not None:  # training's copy was built to draw nothing
            self._render_mode = None

    def _worth_workers(self, reset: Callable[[], object], step: Callable[[], bool], copies: int) -> bool:
        settings = self.settings
        frames = copies * (settings.step_limit() or 1000) * 10 if self.purpose.evaluation else self.clock.max_frame
        with Watchdog(lambda: Call(0, settings.timeout or np.inf, f"{self.locate()}, in a trial step")):
            return worth_workers(reset, step, copies, frames)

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
