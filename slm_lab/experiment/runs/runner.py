"""A session as a task for an executor."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slm_lab.compute.hardware import take_gpu_in_turn
from slm_lab.env.registrations import WorkerRegistrations
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.session.parts import Starts, session_seed
from slm_lab.experiment.session.progress import SessionProgress, progress_of
from slm_lab.experiment.session.resuming import saved_starts
from slm_lab.experiment.session.session import BaseSession
from slm_lab.experiment.session.training import Training
from slm_lab.rollout.baseline import BaselineRow
from slm_lab.rollout.video import has_display
from slm_lab.storage.mirror import Changes, Mirror, apply_changes
from slm_lab.workers.process import sendable

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One session to train. If its folder has a checkpoint, it goes on from there."""

    spec: Spec
    trial: int
    index: int
    folder: Path
    starts: Starts | None = None
    fall_back: bool = False  # to the previous checkpoint, if the latest is damaged
    processes: int = 1  # that may step its environments
    session: BaseSession | None = None  # if it is built already, in this process
    files: Changes | None = None  # those of its folder, for a worker on another disk
    registrations: WorkerRegistrations | None = None
    in_search: bool = False
    gpu_turn: int | None = None  # by which workers spread over the GPUs

    @property
    def seed(self) -> int:
        return session_seed(self.spec, self.index)

    @property
    def title(self) -> str:
        trial = f", trial {self.trial}" if self.in_search else ""
        return (
            self.spec.name + trial + (f", session {self.index}" if self.index or self.spec.meta.max_session > 1 else "")
        )


@dataclass
class Update:
    """What a job has to tell at a pause. Most of it only when there is news."""

    status: str = "running"
    progress: SessionProgress | None = None
    entry: dict[str, Any] | None = None  # for the summary
    checkpointed: bool = False
    spec: dict[str, Any] | None = None  # resolved
    score: float | None = None  # the objective, after an evaluation
    score_frame: int = 0  # the frame that the evaluation is recorded at, which is the same in every trial
    baseline: list[BaselineRow] | None = None
    dead_end: str | None = None  # why the session can have no score
    error: BaseException | None = None
    files: Changes = field(default_factory=dict)
    notices: list[tuple[int, str]] = field(default_factory=list)


class Runner:
    """Runs one job after another: `start`, then `advance` until the status is no longer "running"."""

    def __init__(self) -> None:
        self._updates: Generator[Update, bool, None] | None = None

    def start(self, job: Job) -> Update:
        self._updates = self._run(job)
        return next(self._updates)

    def advance(self, stop: bool) -> Update:
        assert self._updates
        return self._updates.send(stop)

    def close(self) -> None:
        if self._updates:
            self._updates.close()

    def _run(self, job: Job) -> Generator[Update, bool, None]:
        training, mirror, last = None, None, Update("finished")
        with ExitStack() as scratch:
            try:
                with ExitStack() as stack:
                    folder = job.folder
                    if job.files is not None:
                        folder = Path(tempfile.mkdtemp(prefix="slm_lab_"))
                        scratch.callback(shutil.rmtree, folder, ignore_errors=True)
                        apply_changes(folder, job.files)
                        (mirror := Mirror(folder)).look()
                    if job.registrations:
                        job.registrations.install()
                    if job.gpu_turn is not None:
                        take_gpu_in_turn(job.gpu_turn)
                    starts = saved_starts(folder) or job.starts
                    session = job.session or BaseSession(
                        job.spec, index=job.index, processes=job.processes, starts=starts, in_search=job.in_search
                    )
                    stack.callback(session.close)
                    training = Training(session, folder, job.fall_back)
                    steps, seen = stack.enter_context(closing(training.steps())), (-1, 0)
                    for _ in steps:
                        update = Update(progress=progress_of(session))
                        news = training.checkpoints.written, training.evaluating.count
                        if news != seen:
                            update.entry, update.checkpointed = session.summarize(), news[0] != seen[0]
                            update.spec = session.spec.to_json() if seen[0] < 0 else None
                            update.score = session.driver.objective() if news[1] != seen[1] else None
                            update.score_frame = training.evaluating.latest_frame
                        if mirror and news[0] != seen[0]:
                            training.checkpoints.wait()
                            update.files = mirror.changes()
                        seen = news
                        if (yield update):
                            training.request_stop()
                    last.score, last.spec = session.driver.objective(), session.spec.to_json()
                    for text in () if job.in_search else session.driver.diagnoses.texts.values():
                        log.warning("%s", text)
                    last.baseline = None if job.index else session.driver.baseline()
                    if session.dev and not has_display():
                        session.driver.record_gif(folder, folder.parents[1] / "dev.gif")
            except KeyboardInterrupt:
                last = Update("interrupted")
            except Exception as error:
                last = Update("failed", error=error)
            if training:
                last.progress, last.entry = progress_of(training.session), training.session.summarize()
                last.dead_end = training.session.driver.dead_end()
            last.files = mirror.changes() if mirror else {}
        yield last


class RemoteRunner(Runner):
    """In another process. Its notices and errors go back with its updates."""

    def __init__(self) -> None:
        super().__init__()
        self._notices: list[tuple[int, str]] = []
        handler = logging.Handler()
        handler.emit = lambda record: self._notices.append((record.levelno, handler.format(record)))  # type: ignore[method-assign]
        logger = logging.getLogger("slm_lab")
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)

    def start(self, job: Job) -> Update:
        return self._packed(super().start(job))

    def advance(self, stop: bool) -> Update:
        return self._packed(super().advance(stop))

    def _packed(self, update: Update) -> Update:
        update.notices, self._notices = self._notices, []
        update.error = update.error and sendable(update.error)
        sys.stdout.flush()
        return update
