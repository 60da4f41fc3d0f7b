"""What happens between a session's ticks: checkpoints, logs, evaluations and stopping."""

import logging
import sys
import time
from collections.abc import Callable
from itertools import chain

from slm_lab.experiment.session.journal import Journal
from slm_lab.experiment.session.scoring import Scoring
from slm_lab.experiment.session.session import BaseSession

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 90.0


class Hook:
    """Every method is optional."""

    def on_start(self, session: BaseSession) -> None:
        """Once the session has begun or resumed."""

    def next_frame(self, e: int) -> int:
        """The frame of an environment at which the session must pause."""
        return sys.maxsize

    def on_pause(self, session: BaseSession) -> None:
        """At each `next_frame`, and a few times a second. How often must leave no mark on the results."""

    def on_end(self, session: BaseSession) -> None:
        """When the session has spent its budget, or has been stopped as finished."""


class Timer:
    """A duty that falls due in each environment at every multiple of `period`. `now` gives an environment's time."""

    def __init__(self, period: int | None, envs: int, now: Callable[[int], int]) -> None:
        self._period, self._now = period or sys.maxsize, now
        self.handled = [0] * envs  # the time at which it was last done

    def next(self, e: int) -> int:
        return (self.handled[e] // self._period + 1) * self._period

    def due(self) -> list[int]:
        return [e for e in range(len(self.handled)) if self._now(e) >= self.next(e)]

    def note_done(self, e: int) -> None:
        self.handled[e] = self._now(e)

    def take_due(self) -> list[int]:
        for e in (due := self.due()):
            self.note_done(e)
        return due


def _by_frames(session: BaseSession, period: int | None) -> Timer:
    return Timer(period, len(session.envs), lambda e: session.clocks[e].frame)


class Checkpointing(Hook):
    """It goes first, so a checkpoint holds the state after a tick, and before the logs that the tick makes due.

    A run that goes on from there writes those itself, just as one with a larger budget would have.
    """

    def __init__(self, session: BaseSession, save: Callable[[], None], is_interrupted: Callable[[], bool]) -> None:
        self.timer = _by_frames(session, session.meta.checkpoint_frequency)
        self._save, self._is_interrupted, self._saved_at = save, is_interrupted, time.monotonic()

    def next_frame(self, e: int) -> int:
        return self.timer.next(e)

    def on_pause(self, session: BaseSession) -> None:
        is_time = not session.meta.checkpoint_frequency and time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        is_interrupted = self._is_interrupted()
        if self.timer.take_due() or is_time or is_interrupted or not session.running_envs():
            self._save()
            self._saved_at = time.monotonic()
        if is_interrupted:
            raise KeyboardInterrupt

    def on_end(self, session: BaseSession) -> None:
        self._save()


class Logging(Hook):
    def __init__(self, session: BaseSession, journal: Journal) -> None:
        self._journal = journal
        self.timer = _by_frames(session, session.meta.log_frequency)
        self.flush_timer = _by_frames(session, session.driver.flush_frames)

    def on_start(self, session: BaseSession) -> None:
        self.on_pause(session)

    def next_frame(self, e: int) -> int:
        return min(self.timer.next(e), self.flush_timer.next(e))

    def on_pause(self, session: BaseSession) -> None:
        self._journal.write_more_tables()
        if self.flush_timer.take_due():
            self._journal.write_episodes()
        running = session.running_envs()
        self._journal.write_train(self.timer.take_due() + [env.e for env in session.envs if env.e not in running])

    def on_end(self, session: BaseSession) -> None:
        self._journal.write_train(range(len(session.envs)))
        self._journal.write_more_tables(closing=True)
        self._journal.warn_of_unseen_keys()


class Evaluating(Hook):
    def __init__(self, session: BaseSession, scoring: Scoring) -> None:
        self._scoring, self._generations = scoring, session.meta.eval_generations
        self.timer = _by_frames(session, session.meta.eval_frequency)
        if self._generations:
            self.timer = Timer(self._generations, len(session.envs), lambda _: session.loop.ticks)
        self.evaluated_at = [-1] * len(session.envs)  # the tick
        self.count = self.latest_frame = 0  # since the session started or resumed; the latest's frame or generation

    def on_start(self, session: BaseSession) -> None:
        self.on_pause(session)

    def next_frame(self, e: int) -> int:
        return self.timer.next(e)

    def on_pause(self, session: BaseSession) -> None:
        # The multiple itself is recorded, and not the tick's overshoot, so that seeds line up.
        period, running = session.meta.eval_frequency or 1, session.running_envs()
        self._score(session, {e: session.clocks[e].frame // period * period for e in self.timer.due() if e in running})

    def on_end(self, session: BaseSession) -> None:
        unscored = [e for e, tick in enumerate(self.evaluated_at) if tick != session.loop.ticks]
        frames = {e: min(session.clocks[e].frame, session.clocks[e].max_frame) for e in unscored}
        self._score(session, frames, last=True)
        with session.watch.aside():
            self._scoring.finish()

    def _score(self, session: BaseSession, frames: dict[int, int], last: bool = False) -> None:
        if not frames:
            return
        with session.watch.aside():
            self._scoring.score(frames, last)
        for e in frames:
            self.evaluated_at[e] = session.loop.ticks
            self.timer.note_done(e)
        self.count += 1
        self.latest_frame = session.loop.ticks if self._generations else max(frames.values())


class Stopping(Hook):
    """Stops at `meta.stop_return`. At the end, it says what casts doubt on the results."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring = scoring

    def on_start(self, session: BaseSession) -> None:
        self.on_pause(session)

    def on_pause(self, session: BaseSession) -> None:
        goal, scores = session.meta.stop_return, list(chain(*self._scoring.scores))
        if goal is not None and scores and min(scores) >= goal:
            session.is_stopped = session.has_met_goal = True

    def on_end(self, session: BaseSession) -> None:
        with session.watch.aside():
            session.compiler.audit()
        if dead_end := session.driver.dead_end():
            log.warning("In session %d, %s.", session.index, dead_end)
        for settings, algorithm in zip(session.spec.agent, session.algorithms, strict=True):
            if settings.net and not (algorithm.updates or settings.frozen):
                log.warning("%s never trained: the run ended before it had a first batch.", settings.name)
