"""Training a session in its folder, from the start or from where it stopped: logs, evaluations and checkpoints."""

import logging
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.compute.threads import sharing_cores
from slm_lab.experiment.formats import upgrade_checkpoint
from slm_lab.experiment.journal import Journal
from slm_lab.experiment.session import Session
from slm_lab.experiment.signals import deferred_interrupts
from slm_lab.rollout.evaluation import score_bodies
from slm_lab.rollout.policy_check import require_faithful_policy
from slm_lab.rollout.saved_agent import pack_agent
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import GlobalGenerators, derive_seed, seeded_globals
from slm_lab.spec.errors import RunError
from slm_lab.storage.archive import DamagedError, archive_bytes, read_archive, write_archive
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.state import capture, restore
from slm_lab.workers.watchdog import Call, Watchdog

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 90.0
# Finished episodes go to disk at least this often, so that memory stays flat however rarely the run logs.
_EPISODE_FLUSH_FRAMES, _HABITAT_FLUSH_FRAMES = 100_000, 500  # a habitat's frame is a step of all its bodies


class Training:
    """Iterate over `steps()`. It pauses a few times a second, and after each evaluation.

    A checkpoint holds the state after a tick, and before the log point or evaluation that the tick makes due. So a run
    that goes on from it writes those itself, just as one with a larger budget would have.
    """

    saved = ("handled", "evaluated_at", "scores", "scored_at", "journal", "globals", "caveats", "evaluators")

    def __init__(self, session: Session, folder: Path, fall_back: bool = False) -> None:
        """With `fall_back`, a damaged checkpoint gives way to the one before it."""
        self.session, self.folder, self._fall_back = session, folder, fall_back
        self.checkpoints = Checkpoints(folder / "checkpoint")
        self.journal = Journal(
            folder, session.aeb_space, session.algorithms, session.watch, session.meta.tensorboard, session.habitat
        )
        self.globals, self.caveats, self.evaluators = GlobalGenerators(), session.caveats, session.evaluators
        meta, envs = session.meta, len(session.envs)
        periods = (
            meta.log_frequency,
            meta.eval_generations or meta.eval_frequency,
            _HABITAT_FLUSH_FRAMES if session.habitat else _EPISODE_FLUSH_FRAMES,
            meta.checkpoint_frequency,
        )
        self._periods = dict(
            zip(("log", "eval", "flush", "save"), (own or sys.maxsize for own in periods), strict=True)
        )
        self.handled = {duty: [0] * envs for duty in self._periods}  # the time at which each was last done
        self.evaluated_at = [-1] * envs  # the tick
        self.scores: list[list[float]] = [[] for _ in range(envs)]  # the latest, of each body that counts
        self.scored_at = [-1] * envs  # the updates of its agents
        self._best = -np.inf
        self._best_cut_at: list[int | None] = [None] * envs  # the steps at which its evaluations cut episodes short
        self._not_finite_at_start = [_not_finite(algorithm.weights()) for algorithm in session.algorithms]
        self.evaluations = self.evaluated_frame = 0  # since it started or resumed; the latest one's frame or generation
        self._saved_at, self._saved_tick = time.monotonic(), -1
        self._pausing = self._stopping = self._evaluating = False

    def request_stop(self) -> bool:
        """Stop at the end of the tick. Returns whether not to wait: evaluating and compiling change nothing."""
        self._stopping = self._pausing = True
        return self._evaluating or self.session.compiler.building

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
                if isinstance(error, KeyboardInterrupt) and self._evaluating:  # which changes nothing in training
                    self._save()
                    self.checkpoints.wait()
                elif isinstance(error, KeyboardInterrupt) and self._saved_tick != session.loop.ticks:
                    log.warning("It stopped at once, so a resumed run goes on from the checkpoint before.")
                if self._saved_tick >= 0:
                    with suppress(RunError):  # what went wrong first is what matters
                        self.journal.write_train(range(len(session.envs)))
                        self.journal.write_habitat(closing=True)
                if isinstance(error, SystemExit):
                    place = (session.loop.busy or session.envs[0]).locate()
                    raise RunError(f"{place}: something called exit({error.code!r})") from None
                raise
            self.checkpoints.wait()
        if self._stopping:
            raise KeyboardInterrupt

    def _begin(self) -> None:
        session, state = self.session, self.checkpoints.load(self._fall_back)
        with suppress(DamagedError):  # the file is the record, as it may be newer than the checkpoint
            best = read_archive(self.folder / "checkpoint" / "best.safetensors")
            self._best, self._best_cut_at = best["score"], best.get("cut_at", self._best_cut_at)
        if state is None:
            self.journal.start()
            if session.starts:
                write_archive(self.folder / "checkpoint" / "start.safetensors", session.starts)
            for env in session.envs:
                self.caveats.note_unrepeatable(env)
            self.caveats.note_device(session.device)
            session.begin()
            self._save()
            return
        outcomes = session.go_back_to(upgrade_checkpoint(state))
        restore(self, state["training"])
        self._saved_tick = session.loop.ticks
        write_archive(self.folder / "checkpoint" / "last.safetensors", self._policy())  # it may not have been written
        log.info("Session %d resumes at frame %s.", session.index, f"{session.frame:,}")
        self.caveats.note_device(session.device)
        for settings, agent in zip(session.spec.agent, state["session"]["agents"], strict=True):
            self.caveats.note_unsaved(settings.algorithm.name.rpartition(":")[2], agent)
        for env, outcome in zip(session.envs, outcomes, strict=True):
            self.caveats.note_resumption(env, outcome)
            if not outcome.episodes_go_on:
                self._restart(env)

    def _train(self) -> Iterator[None]:
        session = self.session
        clocks, tick, habitat = session.clocks, session.loop.tick, session.habitat
        while True:
            self._catch_up()
            running = self._running()
            if not running or self._reached_goal():
                break
            yield
            stops = [
                (clocks[e], min(clocks[e].max_frame, *(self._next(duty, e) for duty in self._periods))) for e in running
            ]
            if session.evolving:  # a tick is long, and may end a generation
                stops = [(clocks[0], 0)]
            arrived, self._pausing = False, self._stopping
            while not (arrived or self._pausing or (habitat and habitat.extinct)):
                tick()
                for clock, stop in stops:
                    arrived |= clock.frame >= stop
            self.checkpoints.wait(block=False)
            self.journal.write_habitat()
            timed = not session.meta.checkpoint_frequency and time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
            if self._take_due("save") or timed or self._stopping or not self._running():
                self._save()
            if self._stopping:
                self.checkpoints.wait()
                raise KeyboardInterrupt
        self._save()
        self.journal.write_train(range(len(clocks)))
        unscored = [e for e, tick in enumerate(self.evaluated_at) if tick != session.loop.ticks]
        self._evaluate({e: min(clocks[e].frame, clocks[e].max_frame) for e in unscored}, last=True)
        with session.watch.aside():
            for env, evaluator in zip(session.envs, session.evaluators, strict=True):
                evaluator.close()
                self.caveats.note_levels(env, evaluator)
            session.compiler.audit()
            for algorithm, copy in zip(session.algorithms, session.device_copies, strict=True):
                require_faithful_policy(algorithm, on_gpu=copy is not None)
        self.journal.write_habitat(closing=True)
        self.journal.warn_of_unseen_keys()
        if habitat and habitat.extinct:
            log.warning("The population of session %d died out at frame %s.", session.index, f"{session.frame:,}")
        for settings, algorithm in zip(session.spec.agent, session.algorithms, strict=True):
            if settings.net and not (algorithm.updates or settings.frozen):
                log.warning("%s never trained: the run ended before it had a first batch.", settings.name)

    def _next(self, duty: str, e: int) -> int:
        return (self.handled[duty][e] // self._periods[duty] + 1) * self._periods[duty]

    def _running(self) -> list[int]:
        return [env.e for env in self.session.envs if not self.session.loop.spent(env.e)]

    def _now(self, duty: str, e: int) -> int:
        """A frame, or for evaluations that go by generations, one of those."""
        session = self.session
        return session.loop.ticks if duty == "eval" and session.meta.eval_generations else session.clocks[e].frame

    def _due(self, duty: str) -> list[int]:
        return [env.e for env in self.session.envs if self._now(duty, env.e) >= self._next(duty, env.e)]

    def _take_due(self, duty: str) -> list[int]:
        due = self._due(duty)
        for e in due:
            self.handled[duty][e] = self._now(duty, e)
        return due

    def _catch_up(self) -> None:
        """Write the log points and run the evaluations that are due. Pauses and checkpoints leave no mark on them."""
        clocks, running = self.session.clocks, self._running()
        if self._take_due("flush"):
            self.journal.write_episodes()
        self.journal.write_train(self._take_due("log") + [e for e in range(len(clocks)) if e not in running])
        # The multiple itself is recorded, and not the tick's overshoot, so that seeds line up.
        period = self.session.meta.eval_frequency or 1
        self._evaluate({e: clocks[e].frame // period * period for e in self._due("eval") if e in running})

    def _evaluate(self, frames: dict[int, int], last: bool = False) -> None:
        """Evaluate these environments, and keep the policy if it is the best so far.

        To judge that, any other whose agents have learned since its last score is played too, but not recorded.
        """
        if not frames:
            return
        session = self.session
        if session.habitat:  # which is the only environment, and has no best moment to keep
            self.journal.write_scores(frames[0], session.habitat.occupants())
            self._note_evaluation(frames)
            return
        updates = [sum(session.algorithms[a].updates for a in env.seating.counts) for env in session.envs]
        stale = {e: session.clocks[e].frame for e, count in enumerate(updates) if count != self.scored_at[e]}
        with session.watch.aside():
            # One that takes a turn on training's own copy changes that, so a stop has to wait for it.
            self._evaluating = all(env.lend() is None for env in session.envs)
            results = {e: self._play(e, frame, last) for e, frame in sorted((stale | frames).items())}
            self._evaluating = False
            for e, played in results.items():
                session.evaluators[e].note_carried()
                if shortfall := session.evaluators[e].shortfall:
                    self.caveats.add("evaluation_cut_short", shortfall)
                bodies = [body for body in score_bodies(e, played) if body["aeb"][0] in session.contestants]
                self.scores[e], self.scored_at[e] = [body["eval_return"] for body in bodies], updates[e]
                if not session.evaluators[e].lasting:
                    session.evaluators[e].close()
                if session.envs[e].disturbed:
                    self._restart(session.envs[e])
            for e, frame in frames.items():
                self.journal.write_eval(e, frame, results[e])
            self._note_evaluation(frames)
            self._keep_if_best()
            session.diagnoses.update(last)

    def _play(self, e: int, frame: int, last: bool) -> Columns:
        session, evaluator = self.session, self.session.evaluators[e]
        evaluator.allowance = session.allowance(e, last)
        return evaluator.run(
            derive_seed(session.seed, "eval", e, frame), session.meta.final_eval_episodes if last else None
        )

    def _note_evaluation(self, frames: dict[int, int]) -> None:
        ticks = self.session.loop.ticks
        for e in frames:
            self.evaluated_at[e], self.handled["eval"][e] = ticks, self._now("eval", e)
        self.evaluations += 1
        self.evaluated_frame = ticks if self.session.meta.eval_generations else max(frames.values())

    def _keep_if_best(self) -> None:
        """A score from episodes that were cut short cannot be compared with one from longer episodes, and gives way."""
        limits = [evaluator.allowance.max_t for evaluator in self.evaluators]
        outgrown = any(cut_at and cut_at < limit for cut_at, limit in zip(self._best_cut_at, limits, strict=True))
        if (scores := list(chain(*self.scores))) and (outgrown or np.mean(scores) >= self._best):
            self._best = float(np.mean(scores))
            self._best_cut_at = [own.allowance.max_t if own.has_cut else None for own in self.evaluators]
            figures = {"score": self._best, "cut_at": self._best_cut_at}
            write_archive(self.folder / "checkpoint" / "best.safetensors", self._policy() | figures)

    def _reached_goal(self) -> bool:
        goal = self.session.meta.stop_return
        return goal is not None and min(chain(*self.scores), default=-np.inf) >= goal

    def _restart(self, env: Any) -> None:
        self.session.loop.restart(env, derive_seed(self.session.seed, "restart", env.e, env.clock.frame))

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
            self.journal.write_habitat()
            state = capture({"envs": session.envs, "session": session, "training": self})
            last = {"last.safetensors": archive_bytes(self._policy())}
            self.checkpoints.save(state, session.frame, self.journal.paths, last)
            self._saved_at, self._saved_tick = time.monotonic(), session.loop.ticks

    def _look(self) -> Call | None:
        """From the watchdog's thread: ask for a pause, and say which call to an environment is under way."""
        self._pausing = True
        return self.session.loop.call()


def _not_finite(weights: Columns) -> set[str]:
    return {name for name, array in weights.items() if array.dtype.kind == "f" and not np.isfinite(array).all()}
