"""The base of environments whose copies are Python objects, stepped here or in workers."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from slm_lab.env.base import Env
from slm_lab.env.pool import worth_workers
from slm_lab.space.aeb_space import StepSpace
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError
from slm_lab.workers.watchdog import Call, Watchdog

log = logging.getLogger(__name__)

MAX_COPIES = 100_000


class SteppedEnv(Env):
    """`_stepper` has the methods of a Pool. An exception from it may have a `copy_index` that tells where it was."""

    _stepper: Any
    _render_mode: str | None = None
    _seed = 0

    def space_reset(self, seed: int) -> DataSpace:
        self._seed = seed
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

    def get_state(self) -> dict[str, Any]:
        return {"seed": self._seed, "tracks": self._stepper.tracks()}

    def set_state(self, state: dict[str, Any]) -> bool:
        self._seed = state["seed"]
        try:
            differing = self._stepper.replay(self._seed, state["tracks"])
        except Exception:  # the same actions may be illegal in an episode that went another way
            log.debug("Replaying %s failed", self.settings.name, exc_info=True)
            return False
        if differing:
            log.warning(
                "%s is back where it was, but for its attributes %s, which outlive an episode. If they affect play, "
                "this run will differ from one that was never stopped.",
                self.settings.name,
                ", ".join(sorted(set(differing))),
            )
        return differing is not None

    def _check_count(self, copies: int) -> None:
        if copies > MAX_COPIES:
            raise SpecError(f"gives {copies:,} copies in all, over the limit of {MAX_COPIES:,}", "num_envs")

    def _choose_render_mode(self, metadata: dict[str, Any]) -> None:
        wanted, self.fps = self.purpose.render_mode, metadata.get("render_fps") or self.fps
        self._render_mode = wanted if wanted in metadata.get("render_modes", ()) else None
        if wanted and not self._render_mode:
            log.warning("%s has no render mode %r, so there is nothing to show.", self.settings.name, wanted)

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
        if isinstance(error, RunError | SpecError):
            raise RunError(f"{place}: {error}") from None
        error.add_note(f"This happened in {place}.")
        raise error
