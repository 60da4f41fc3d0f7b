"""A trial: `max_session` seeds of one spec."""

import logging
import traceback
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from slm_lab.experiment.assembly.changes import check_changes, inherit, with_critics
from slm_lab.experiment.assembly.spec import Spec, load_run_spec
from slm_lab.experiment.runs.dispatch import Dispatcher, Watcher, make_executor
from slm_lab.experiment.runs.footprint import Footprint
from slm_lab.experiment.runs.record import Record, cause_of, is_complete
from slm_lab.experiment.runs.runner import Job, Runner
from slm_lab.experiment.session.parts import Starts
from slm_lab.experiment.session.resuming import check_checkpoint, saved_starts
from slm_lab.experiment.session.session import BaseSession
from slm_lab.space.layout import AEB
from slm_lab.spec.errors import MachineError, RunError, SpecError, show
from slm_lab.storage.run_folder import RunFolder
from slm_lab.storage.saved_run import SavedRun, session_path
from slm_lab.workers.executor import InProcess
from slm_lab.workers.process import WorkerError

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_MOST_NAMED = 10  # failed sessions


class Session(BaseSession):
    """One seed of one spec. Its environments and agents are built at once, so that a mistake shows before it runs."""

    def __init__(
        self,
        spec: Spec,
        out: str | Path | None = None,
        *,
        index: int = 0,
        dev: bool = False,
        processes: int | None = None,
        starts: Starts | None = None,
    ) -> None:
        super().__init__(spec, index=index, dev=dev, processes=processes, starts=starts)
        self.out, self.ran_elsewhere = out, False

    def run(self) -> dict[str, Any]:
        """Train, and return the run's summary. It runs as a trial of one."""
        if self.has_run:
            raise RunError("this session has already run. Make a new one.")
        self.spec = self.spec.replace(meta=self.meta.replace(max_session=1, executor="local"))
        trial = Trial(self, self.out)
        try:
            return trial.run()
        finally:
            self.out = trial.out


def get_session_data(session: Session, table: str = "eval") -> "dict[AEB, pd.DataFrame]":
    """Each body's `train` or `eval` DataFrame, by its (a, e, b)."""
    if table not in ("train", "eval"):
        raise SpecError(f'the table is "train" or "eval", not {show(table)}')
    if session.ran_elsewhere:
        raise RunError("this session trained in a worker, so its tables are on disk. Use load_run(trial.out).")
    return {body.aeb: getattr(body, f"{table}_df") for body in session.aeb_space.bodies}


class Trial:
    """Runs its sessions in parallel, into one run folder. The number of workers never changes the results.

    `session` is the first, which is built here so that a mistake shows at once. It trains here too, unless there are
    workers: read their results with `load_run`.
    """

    def __init__(self, spec: Spec | Session, out: str | Path | None = None, *, dev: bool = False) -> None:
        self.out = out
        self.session = spec if isinstance(spec, Session) else Session(spec, dev=dev)
        self.spec = self.session.spec
        self.record: Record | None = None
        self._resumed: SavedRun | None = None
        self._fall_back = self._changed = False

    @classmethod
    def resume(
        cls,
        run: str | Path,
        overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        *,
        spec: Spec | None = None,
        out: str | Path | None = None,
        fall_back: bool = False,
        trust: bool = False,
    ) -> Self:
        """A trial that goes on with a run: with its own spec and any `overrides`, or with another `spec`.

        With `out` it forks. With `fall_back`, a damaged checkpoint gives way to the one before it. With `trust`, a run
        from elsewhere may name code of its own.
        """
        saved = SavedRun(run, trust)
        if saved.is_search:
            raise SpecError(f"{saved.path} is a search. Use search@{saved.path}, or train its best_spec.json.")
        earlier = load_run_spec(saved)
        wanted = inherit(spec or load_run_spec(saved, None, with_critics(dict(overrides), earlier)), earlier)
        check_changes(earlier, wanted, resolved=False)
        session = Session(wanted, starts=saved_starts(session_path(saved.path, 0, 0)))
        with ExitStack() as on_failure:
            on_failure.callback(session.close)
            changed = check_changes(earlier, session.spec, resolved=True)
            on_failure.pop_all()
        trial = cls(session, out)
        trial._resumed, trial._fall_back, trial._changed = saved, fall_back, changed
        return trial

    def run(self, watcher: Watcher | None = None) -> dict[str, Any]:
        """Train, and return the summary. `watcher` is told of each session's progress."""
        if self.record:
            raise RunError("this trial has already run. Make a new one.")
        spec = self.spec
        with closing(self.session), ExitStack() as stack:
            with spec.explaining():
                footprint = Footprint.of(self.session)
                stays = any(env.on_cluster for env in self.session.envs)  # the cluster is busy with its copies
                executor = InProcess(Runner) if stays else make_executor(spec, spec.meta.max_session, footprint)
                stack.callback(executor.close)
            folder, earlier = RunFolder.claim(self._resumed, self.out, spec.name, self._check_checkpoints)
            if self._has_nothing_to_do(folder, earlier):
                folder.release()
                self.out, budget = folder.path, "max_generation" if spec.env[0].max_generation else "max_frame"
                log.info("The run is finished. To train on, give it a larger env.%s.", budget)
                return earlier | {"run": str(folder.path)}
            self.record = record = Record(folder, spec.name, "dev" if self.session.dev else "train", earlier)
            self.out = record.path
            with record.finishing():
                jobs = self._jobs(record)
                if not isinstance(executor, InProcess):
                    self.session.close()
                    self.session.ran_elsewhere = True
                dispatcher, failures = Dispatcher(executor, record, watcher), []
                for job, update in dispatcher.run(lambda: jobs.pop(0) if jobs else None):
                    if update.error:
                        failures.append((job, update.error))
                    if MachineError.behind(update.error):  # the other seeds would meet it too
                        jobs.clear()
                        dispatcher.halt()
                if failures:
                    raise _failure_of(failures, spec.meta.max_session)
        return record.summary

    def _has_nothing_to_do(self, folder: RunFolder, earlier: dict[str, Any]) -> bool:
        """Then nothing in the run is touched."""
        in_place = self._resumed is not None and folder.path.samefile(self._resumed.path)
        return in_place and not self._changed and is_complete(folder.path, earlier)

    def _check_checkpoints(self) -> None:
        assert self._resumed
        for index in range(self.spec.meta.max_session):
            check_checkpoint(session_path(self._resumed.path, 0, index), self.session, self._fall_back)

    def _jobs(self, record: Record) -> list[Job]:
        """Record the spec, and list the sessions that have something left to do."""
        for entry in record.summary["sessions"] if self._changed else ():
            entry["status"] = "interrupted"
        if self._changed or not self._resumed:
            if self._resumed:  # if it stopped in between, the new spec must not find sessions that seem finished
                record.write()
            record.folder.write_spec(self.spec.name, self.spec.to_json())
        record.write()
        jobs = [
            Job(self.spec, 0, index, session_path(record.path, 0, index), self.session.starts, self._fall_back)
            for index in range(self.spec.meta.max_session)
            if record.entry(0, index).get("status") != "finished"
        ]
        if jobs and not jobs[0].index:
            jobs[0].session = self.session
        return jobs


def _failure_of(failures: list[tuple[Job, BaseException]], sessions: int) -> BaseException:
    """A lone session's error is its own. Among several, each that has failed is named."""
    first = failures[0][1]
    if fault := next(filter(None, (MachineError.behind(error) for _, error in failures)), None):
        return fault
    if sessions == 1 or (isinstance(first, SpecError) and len(failures) == sessions):
        return first
    if not isinstance(first, RunError | SpecError):
        log.error("%s", first if isinstance(first, WorkerError) else "".join(traceback.format_exception(first)))
    named = [f"session {job.index} (seed {job.seed}): {cause_of(error)}" for job, error in failures[:_MOST_NAMED]]
    return RunError("\n  ".join([f"{len(failures)} of {sessions} sessions failed.", *named]))
