"""Training a session in its folder, from the start or from where it stopped."""

import logging
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.compute.threads import sharing_cores
from slm_lab.experiment.assembly.formats import upgrade_checkpoint
from slm_lab.experiment.session.calling import Calling
from slm_lab.experiment.session.hooks import Checkpointing, Evaluating, Hook, Logging, Stopping
from slm_lab.experiment.session.journal import Journal
from slm_lab.experiment.session.session import BaseSession
from slm_lab.experiment.session.signals import deferred_interrupts
from slm_lab.rollout.saved_agent import pack_agent
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import GlobalGenerators, derive_seed, seeded_globals
from slm_lab.spec.errors import RunError
from slm_lab.storage.archive import archive_bytes, write_archive
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.saved_run import STARTS
from slm_lab.storage.state import capture, restore
from slm_lab.workers.watchdog import Call, Watchdog

log = logging.getLogger(__name__)


class Training:
    """Iterate over `steps()`. The driver advances the session from pause to pause, and at each the hooks run."""

    def __init__(self, session: BaseSession, folder: Path, fall_back: bool = False) -> None:
        """With `fall_back`, a damaged checkpoint gives way to the one before it."""
        self.session, self.folder, self._fall_back = session, folder, fall_back
        self.checkpoints, driver = Checkpoints(folder / "checkpoint"), session.driver
        self.journal = Journal(folder, session, driver.tables, driver.take_rows, session.recorded)
        self._scoring = driver.scoring(self.journal, folder, self._policy)
        self._checkpointing = Checkpointing(session, self._save, lambda: self._is_interrupted)
        self._logging, self.evaluating = Logging(session, self.journal), Evaluating(session, self._scoring)
        session.folder, self._calling = folder, Calling(session, self.journal)
        self.hooks: list[Hook] = [
            self._checkpointing,
            self._logging,
            self.evaluating,
            self._calling,
            Stopping(self._scoring),
        ]
        self._not_finite_at_start = [_not_finite(algorithm.weights()) for algorithm in session.algorithms]
        self._saved_tick, self._is_interrupted = -1, False

    def request_stop(self) -> bool:
        """Stop at the end of the tick. Returns whether not to wait: evaluating and compiling change nothing."""
        self._is_interrupted = self.session.driver.is_paused = True
        return self._scoring.can_be_cut_short or self.session.compiler.building

    def steps(self) -> Generator[None, None, None]:
        """A stop raises KeyboardInterrupt, after saving."""
        session = self.session
        session.has_run = True
        with ExitStack() as stack:
            for context in (closing(self.checkpoints), closing(self.journal), session.computing()):
                stack.enter_context(context)
            stack.enter_context(sharing_cores(session.meta.threads))
            stack.enter_context(seeded_globals(derive_seed(session.seed, "run")))
            stack.enter_context(deferred_interrupts(self.request_stop))
            stack.callback(session.watch.stop)
            session.watch.start()
            try:
                with Watchdog(self._look):
                    with session.watch.aside():
                        self._begin()
                    yield from self._train()
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and self._scoring.can_be_cut_short:
                    self._save()
                if isinstance(error, KeyboardInterrupt) and self._saved_tick == session.loop.ticks:
                    self.checkpoints.wait()
                elif isinstance(error, KeyboardInterrupt):
                    log.warning("It stopped at once, so a resumed run goes on from the checkpoint before.")
                if self._saved_tick >= 0:
                    with suppress(RunError):  # what went wrong first is what matters
                        self.journal.write_train(range(len(session.envs)))
                        self.journal.write_more_tables(closing=True)
                if isinstance(error, SystemExit):
                    place = (session.loop.busy or session.envs[0]).locate()
                    raise RunError(f"{place}: something called exit({error.code!r})") from None
                raise
            self.checkpoints.wait()
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _begin(self) -> None:
        session, state = self.session, self.checkpoints.load(self._fall_back)
        if session.starts:
            write_archive(self.folder / "checkpoint" / STARTS, session.starts)
        if state is None:
            self.journal.start()
            for env in session.envs:
                session.caveats.note_unrepeatable(env)
            session.caveats.note_device(session.device)
            self._calling.begin()
            session.begin()
            self._save()
            return
        outcomes = session.go_back_to(upgrade_checkpoint(state))
        restore(self, state["training"])
        self._saved_tick = session.loop.ticks
        write_archive(self.folder / "checkpoint" / "last.safetensors", self._policy())  # it may not have been written
        log.info("Session %d resumes at frame %s.", session.index, f"{session.frame:,}")
        session.caveats.note_device(session.device)
        for settings, agent in zip(session.spec.agent, state["session"]["agents"], strict=True):
            session.caveats.note_unsaved(settings.algorithm.name.rpartition(":")[2], agent)
        for env, outcome in zip(session.envs, outcomes, strict=True):
            session.caveats.note_resumption(env, outcome)
            if not outcome.episodes_go_on:
                session.restart(env)
        # A stop stands, unless the run has since been given another budget.
        session.is_stopped = state["training"]["stopped_with"] == self._budgets()
        self._calling.resume(state["training"]["callbacks"])

    def _budgets(self) -> list[int | None]:
        return [env.max_generation or env.max_frame for env in self.session.spec.env]

    def _train(self) -> Iterator[None]:
        session, hooks = self.session, self.hooks
        for hook in hooks:
            hook.on_start(session)
        while (running := session.running_envs()) and not session.is_stopped:
            yield
            session.driver.is_paused = self._is_interrupted
            session.driver.advance(
                {e: min(session.clocks[e].max_frame, *(hook.next_frame(e) for hook in hooks)) for e in running}
            )
            self.checkpoints.wait(block=False)
            for hook in hooks:
                hook.on_pause(session)
        for hook in hooks:
            hook.on_end(session)

    def _parts(self) -> dict[str, Any]:
        timers = {
            "log": self._logging.timer,
            "flush": self._logging.flush_timer,
            "eval": self.evaluating.timer,
            "save": self._checkpointing.timer,
        }
        return {
            "handled": {duty: timer.handled for duty, timer in timers.items()},
            "evaluated_at": self.evaluating.evaluated_at,
            "scores": self._scoring.scores,
            "scored_at": self._scoring.scored_at,
            "journal": self.journal,
            "globals": GlobalGenerators(),
            "caveats": self.session.caveats,
            "evaluators": self.session.evaluators,
        }

    def get_state(self) -> dict[str, Any]:
        stopped_with = self._budgets() if self.session.is_stopped and not self.session.has_met_goal else None
        return self._parts() | {"callbacks": self._calling, "stopped_with": stopped_with}

    def set_state(self, state: dict[str, Any]) -> None:
        restore(self._parts(), state)

    def _policy(self) -> dict[str, Any]:
        """Weights that are not finite are refused, so that the last good ones stay saved."""
        session = self.session
        agents = [pack_agent(algorithm) for algorithm in session.algorithms]
        for agent, allowed in zip(agents, self._not_finite_at_start, strict=True):
            if broken := sorted(_not_finite(agent["weights"]) - allowed):
                raise RunError(
                    f"at frame {session.frame:,}, the weights {broken[0]} of {agent['settings']['name']} are not "
                    "finite. Try a lower learning rate, or clip_grad_val."
                )
        return capture({"frame": session.frame, "agents": agents})

    def _save(self) -> None:
        session = self.session
        if session.loop.ticks != self._saved_tick:
            self.journal.write_more_tables()
            state = capture({"envs": session.envs, "session": session, "training": self})
            last = {"last.safetensors": archive_bytes(self._policy())}
            self.checkpoints.save(state, session.frame, self.journal.paths, last)
            self._saved_tick = session.loop.ticks

    def _look(self) -> Call | None:
        """From the watchdog's thread: ask for a pause, and say which call to an environment is under way."""
        self.session.driver.is_paused = True
        return self.session.loop.call()


def _not_finite(weights: Columns) -> set[str]:
    return {name for name, array in weights.items() if array.dtype.kind == "f" and not np.isfinite(array).all()}
