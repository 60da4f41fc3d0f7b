"""An experiment: a search over trials."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from optuna.trial import TrialState

from slm_lab.experiment.assembly.changes import check_search_changes
from slm_lab.experiment.assembly.spec import Spec, load_run_spec, make_spec
from slm_lab.experiment.runs.dispatch import Dispatcher, Watcher, make_executor
from slm_lab.experiment.runs.record import Record, cause_of, is_complete
from slm_lab.experiment.runs.runner import Job, Update
from slm_lab.experiment.runs.search.plan import Plan
from slm_lab.experiment.runs.search.study import Study
from slm_lab.experiment.runs.search.table import Standings
from slm_lab.spec.errors import DiskError, MachineError, RunError, SpecError
from slm_lab.spec.values import encode
from slm_lab.storage.files import as_json, write_atomically
from slm_lab.storage.run_folder import RunFolder
from slm_lab.storage.saved_run import SavedRun, session_path
from slm_lab.storage.trust import write_signed
from slm_lab.workers.process import WorkerError

log = logging.getLogger(__name__)

_MOST_FAULTS = 3  # times that one trial may run out of memory or lose its worker


class Experiment:
    """Runs trials in parallel, all on the same seeds. Its leaders then run on fresh ones, and the best wins.

    The study numbers settings. A setting is one trial, or where the search spans environments one trial in each.
    """

    def __init__(self, spec: Spec, out: str | Path | None = None) -> None:
        self.spec, self.out, self.plan = spec, out, Plan(spec)
        self.record: Record | None = None
        self._resumed: SavedRun | None = None
        self._queue: deque[Job] = deque()
        self._left: dict[int, int] = {}  # how many sessions each open setting still waits for
        self._endings: dict[int, tuple[TrialState, str | None]] = {}  # of open settings that will not complete
        self._ended_early: set[int] = set()  # trials
        self._confirming = self._changed = False
        self._fault: MachineError | None = None

    @classmethod
    def resume(
        cls,
        run: str | Path,
        overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        *,
        spec: Spec | None = None,
        out: str | Path | None = None,
        trust: bool = False,
    ) -> Self:
        """One that goes on with a search. Its trials must stay comparable, so little but `max_trial` may change."""
        saved = SavedRun(run, trust)
        if saved.summary.get("mode", "search") != "search":
            raise SpecError(f"{saved.path} is no search. Use train@{saved.path}.")
        earlier = load_run_spec(saved)
        spec = spec or load_run_spec(saved, None, overrides)
        given, settled = spec.written.get("meta", {}), earlier.written["meta"]
        inherited = [
            (f"meta.{key}", settled[key])
            for key in ("seed", "threads", "compile", "format")
            if key in settled and given.get(key) in (None, "auto")
        ]
        spec = make_spec(spec.written, earlier.name, spec.source, inherited)
        check_search_changes(earlier, spec)
        experiment = cls(spec, out)
        experiment.plan.blocks, experiment._resumed = spec.written, saved
        experiment._changed = encode(spec.written) != encode(earlier.written)
        return experiment

    def run(self, watcher: Watcher | None = None) -> dict[str, Any]:
        """Search, and return the summary. `watcher` is told of each session's progress."""
        if self.record:
            raise RunError("this experiment has already run. Make a new one.")
        plan = self.plan
        with ExitStack() as stack:
            with plan.example.explaining():
                executor = make_executor(plan.example, plan.sessions, plan.footprint, isolated=True)
            stack.callback(executor.close)
            folder, earlier = RunFolder.claim(self._resumed, self.out, plan.name)
            in_place = self._resumed is not None and folder.path.samefile(self._resumed.path)
            if in_place and not self._changed and is_complete(folder.path, earlier):
                folder.release()
                self.out = folder.path
                log.info("The search is finished. To search on, give it a larger meta.max_trial.")
                return earlier | {"run": str(folder.path)}
            self.record = record = Record(folder, plan.name, "search", earlier)
            self.out = record.path
            stack.enter_context(record.finishing())
            folder.write_spec(plan.name, plan.recorded())
            record.write()
            envs, by_generation = plan.example.env, plan.example.meta.eval_generations
            budget = max((env.max_generation if by_generation else env.max_frame) or 0 for env in envs)
            direction = "maximize" if plan.env_parameters else plan.meta.objective.direction
            self._study = Study(record.path / "study.db", plan.name, plan.choices, plan.meta, budget, direction)
            self._standings = Standings(stack.enter_context(closing(self._study)), plan, record)
            stack.callback(self._standings.write)
            self._dispatcher = Dispatcher(executor, record, watcher)
            self._left = dict.fromkeys(self._study.unfinished(), 0)
            for number in list(self._left):
                self._open(number)
            for job, update in self._dispatcher.run(self._next_job):
                self._take(job, update)
            if self._fault:
                raise self._fault
            self._standings.name_winner()
        return record.summary

    def _next_job(self) -> Job | None:
        if self._fault:
            return None
        while not self._queue and len(self._study.trials) < self.plan.settings:
            self._open(self._study.ask(self._standings.changing_values()))
        if not (self._queue or self._left or self._confirming):
            self._confirming = True
            self._standings.write()
            if leaders := self._standings.leaders():
                log.info("The leaders run again on fresh seeds: trial %s", ", ".join(map(self._trials, leaders)))
            for number in leaders:
                for trial in self.plan.trials_of(number):
                    self._queue += self._jobs(trial, self.plan.fresh_sessions)
        return self._queue.popleft() if self._queue else None

    def _jobs(self, number: int, indices: Iterable[int]) -> list[Job]:
        """For those of a trial's sessions that have not ended yet."""
        assert self.record
        values = self._study.values(self._setting_of(number)) | self.plan.environment_of(number)
        record, spec = self.record, self.plan.spec(values)
        starts, ended = self.plan.starts(spec), ("finished", "failed") if self._confirming else ("finished",)
        return [
            Job(spec, number, index, session_path(record.path, number, index), starts, fall_back=True, in_search=True)
            for index in indices
            if record.entry(number, index).get("status") not in ended
        ]

    def _open(self, number: int) -> None:
        jobs = []
        for trial in self.plan.trials_of(number):
            try:
                jobs += self._jobs(trial, range(self.plan.meta.max_session))
            except SpecError as error:
                self._endings.setdefault(number, (TrialState.FAIL, cause_of(error)))
        self._queue += jobs
        self._left[number] = len(jobs)
        self._close_if_done(number)

    def _take(self, job: Job, update: Update) -> None:
        number = self._setting_of(job.trial)
        if update.spec and not (spec_file := job.folder.parent / "spec.json").exists():
            write_signed(spec_file, as_json({self.plan.name: update.spec}))
        if (fault := MachineError.behind(update.error)) and self._stops_for(number, fault):
            return
        if self._confirming:
            if update.error:
                log.warning("Trial %d failed on a fresh seed: %s", job.trial, cause_of(update.error))
            return
        if update.error:
            if isinstance(update.error, WorkerError):  # the table has no room for a traceback
                write_atomically(job.folder / "error.txt", str(update.error).encode(errors="replace"))
            self._end_early(job.trial, TrialState.FAIL, cause_of(update.error))
        elif update.dead_end:
            self._end_early(job.trial, TrialState.FAIL, update.dead_end)
        score = update.score if update.status == "running" and not job.index else None
        if (
            score is not None
            and not self.plan.env_parameters
            and self._study.should_stop(number, update.score_frame, score)
        ):
            self._end_early(job.trial, TrialState.PRUNED)
        if update.status in ("finished", "failed") or (
            update.status == "interrupted" and job.trial in self._ended_early
        ):
            self._left[number] -= 1
            self._close_if_done(number)

    def _stops_for(self, number: int, fault: MachineError) -> bool:
        """A fault of the machine is no result. But a trial that exhausts it time after time has failed."""
        if not (isinstance(fault, DiskError) or self._confirming or self._study.count_fault(number) < _MOST_FAULTS):
            return False
        advice = f"That is no result of trial {self._trials(number)}, which search@{self.out} tries again"
        self._fault = self._fault or type(fault)(f"{str(fault).rstrip('.')}. {advice}.")
        self._dispatcher.halt()
        return True

    def _setting_of(self, trial: int) -> int:
        return trial // len(self.plan.environments)

    def _trials(self, number: int) -> str:
        """For messages: a setting's trial, or its first and last."""
        trials = self.plan.trials_of(number)
        return f"{trials[0]} to {trials[-1]}" if len(trials) > 1 else str(number)

    def _end_early(self, trial: int, state: TrialState, error: str | None = None) -> None:
        """Its setting goes on in any other environments."""
        number = self._setting_of(trial)
        self._endings.setdefault(number, (state, error))
        self._ended_early.add(trial)
        self._dispatcher.halt(trial)
        others = [job for job in self._queue if job.trial != trial]
        self._left[number] -= len(self._queue) - len(others)
        self._queue = deque(others)

    def _close_if_done(self, number: int) -> None:
        if self._left[number]:
            return
        del self._left[number]
        state, error = self._endings.pop(number, (TrialState.COMPLETE, None))
        value = self._standings.score(number) if state == TrialState.COMPLETE else None
        if state == TrialState.COMPLETE and value is None:
            state, error = TrialState.FAIL, f"it gave no value for the objective, {self.plan.meta.objective.key}"
        self._study.finish(number, state, value, error)
        outcome = f"scored {value:.6g}" if value is not None else f"failed: {error}" if error else "was pruned"
        if self.plan.env_parameters and value is not None:
            outcome = "finished"  # its score is relative to those of the others
        ended = len(self._study.trials) - len(self._left)
        log.info(
            "Trial%s %s %s (%d of %d done)",
            "s" * bool(self.plan.env_parameters),
            self._trials(number),
            outcome,
            ended,
            self.plan.settings,
        )
        self._standings.refresh()
