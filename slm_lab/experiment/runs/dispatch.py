"""Running a run's sessions on an executor, and recording what they tell."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from slm_lab.compute.hardware import cuda_devices
from slm_lab.env.registrations import WorkerRegistrations
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.runs.footprint import Footprint, sessions_at_once
from slm_lab.experiment.runs.record import Record
from slm_lab.experiment.runs.runner import Job, RemoteRunner, Runner, Update
from slm_lab.experiment.session.session import driver_for
from slm_lab.experiment.session.signals import deferred_interrupts
from slm_lab.storage.mirror import Mirror, apply_changes
from slm_lab.workers.executor import Executor, InProcess, Processes
from slm_lab.workers.process import WorkerLostError, usable_cores
from slm_lab.workers.ray_extra import ray_cluster

log = logging.getLogger(__name__)

Watcher = Callable[[Job, Update], None]
_ATTEMPTS = 3  # at a session whose worker is lost before it reaches another checkpoint


def make_executor(spec: Spec, sessions: int, footprint: Footprint, isolated: bool = False) -> Executor:
    """For a resolved spec. `isolated` keeps even one session at a time out of this process, which it might crash."""
    meta, size = spec.meta, sessions_at_once(spec, sessions, footprint)
    # A lone session that plays on workers of its own stays here, and has the cluster for those.
    if meta.executor == "ray" and (sessions > 1 or isolated or not driver_for(spec).plays_elsewhere):
        gpus = len(cuda_devices()) if spec.asks_for_gpu else None
        return ray_cluster(RemoteRunner, size, meta.threads or 1, meta.ray_address, gpus)
    return Processes(RemoteRunner, size) if size > 1 or isolated else InProcess(Runner)


class Dispatcher:
    """Keeps an executor busy. On Ctrl-C or SIGTERM all sessions save and stop, and `run` raises KeyboardInterrupt."""

    def __init__(self, executor: Executor, record: Record, watcher: Watcher | None) -> None:
        self._executor, self._record, self._watcher = executor, record, watcher
        self._active: dict[int, Job] = {}  # by slot
        self._waiting: deque[Job] = deque()  # for a slot, ahead of any new job
        self._halted: set[Job] = set()
        self._losses = Counter[Job]()
        self._told: set[str] = set()
        self.interrupted = False

    def halt(self, trial: int | None = None) -> None:
        """Have a trial's sessions, or all, save and stop."""
        self._halted |= {job for job in (*self._active.values(), *self._waiting) if trial in (None, job.trial)}

    def run(self, next_job: Callable[[], Job | None]) -> Iterator[tuple[Job, Update]]:
        """Ask for a job whenever a slot is free, and yield each update. It ends when none runs and none is given."""
        executor = self._executor
        with deferred_interrupts(self._interrupt), closing(executor):
            while True:
                for slot in sorted(executor.ready() - self._active.keys()):
                    if not self._has_job(next_job):
                        break
                    self._start(slot, self._waiting.popleft())
                if not (self._active or self._has_job(next_job)):
                    break
                for slot, answer in executor.answers(timeout=0.5):
                    job = self._active[slot]
                    if update := self._take(slot, job, answer):
                        yield job, update
                        if update.status == "running":
                            executor.submit(slot, "advance", self.interrupted or job in self._halted)
        if self.interrupted:
            raise KeyboardInterrupt

    def _has_job(self, next_job: Callable[[], Job | None]) -> bool:
        if not (self.interrupted or self._waiting) and (job := next_job()):
            self._waiting.append(job)
        return bool(self._waiting) and not self.interrupted

    def _interrupt(self) -> bool:
        self.interrupted = True
        return False

    def _start(self, slot: int, job: Job) -> None:
        executor, self._active[slot] = self._executor, job
        cores = job.spec.meta.workers or usable_cores()
        sent = replace(job, processes=max(cores // executor.size, 1) if executor.shares_disk else 1)
        if not isinstance(executor, InProcess):
            sent.gpu_turn = slot if job.spec.asks_for_gpu else None
            files = None if executor.shares_disk else Mirror(job.folder).changes()
            sent = replace(sent, session=None, files=files, registrations=WorkerRegistrations(job.spec.model_dump()))
        executor.submit(slot, "start", sent)

    def _take(self, slot: int, job: Job, answer: Update | Exception) -> Update | None:
        if isinstance(answer, WorkerLostError) and self._executor.loses_workers:
            self._losses[job] += 1
            if self._losses[job] < _ATTEMPTS or self.interrupted:
                log.warning("%s lost its worker, and will go on from its last checkpoint.", job.title)
                self._waiting.append(self._active.pop(slot))
                return None
        update = Update("failed", error=answer) if isinstance(answer, Exception) else answer
        for level, text in update.notices:
            if text not in self._told:
                self._told.add(text)
                log.log(level, "%s", text)
        apply_changes(job.folder, update.files)
        if any(name.endswith(".json") for name in update.files):
            self._losses.pop(job, None)
        if update.status != "running":
            del self._active[slot]
            self.interrupted |= update.status == "interrupted" and job not in self._halted
            self._halted.discard(job)
        self._record.take(job, update)
        if self._watcher:
            self._watcher(job, update)
        return update
