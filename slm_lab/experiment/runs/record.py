"""What a run leaves at the top of its folder: the spec, the summary and the report."""

import json
import logging
import os
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from slm_lab.experiment.runs.runner import Job, Update
from slm_lab.rollout import baseline
from slm_lab.spec.errors import MachineError, RunError, SpecError
from slm_lab.storage.archive import FORMAT
from slm_lab.storage.files import as_csv, as_json, write_atomically, writing
from slm_lab.storage.run_folder import RunFolder
from slm_lab.storage.saved_run import NEWS, SavedRun
from slm_lab.workers.process import WorkerError

log = logging.getLogger(__name__)

_SUMMARY_SECONDS = 1.0  # between rewrites that a mere evaluation causes
_MOST_INDENTED = 50  # sessions. Indenting is many times slower.
_NEWS_SHARE = 0.5  # with more sessions than that, the summary is rewritten once it has had this many updates for each


class Record:
    """Keeps the summary of a claimed folder current. `earlier` is that of the run that it resumes."""

    def __init__(self, folder: RunFolder, name: str, mode: str, earlier: dict[str, Any] | None = None) -> None:
        self.folder, self.path = folder, folder.path
        earlier = earlier or {}
        now: dict[str, Any] = {"versions": versions(), "git_commit": _git_commit()}
        self.summary: dict[str, Any] = {"format": FORMAT, "status": "running", "name": name, "mode": mode}
        self.summary |= {"run": str(self.path), "sessions": [], **now}
        self.summary |= {key: earlier[key] for key in ("sessions", "search", "resumed_with", *now) if key in earlier}
        latest = self.summary.get("resumed_with", [self.summary])[-1]
        if any(latest[key] != value for key, value in now.items()):
            self.summary["resumed_with"] = [*self.summary.get("resumed_with", ()), now]
        self._entries = {(entry["trial"], entry["session"]): entry for entry in self.summary["sessions"]}
        self._written_at, self._news = 0.0, 0
        if changed := [name for name, version in latest["versions"].items() if now["versions"].get(name) != version]:
            log.warning(
                "The run began with other versions of %s, which may change the last digits.", ", ".join(changed)
            )

    def entry(self, trial: int, session: int) -> dict[str, Any]:
        """A session's entry in the summary, or an empty one."""
        return self._entries.get((trial, session), {})

    def entries(self) -> list[dict[str, Any]]:
        return [entry for _, entry in sorted(self._entries.items())]

    def take(self, job: Job, update: Update) -> None:
        if update.baseline:
            write_atomically(job.folder.parent / "baseline.csv", as_csv([baseline.COLUMNS, *update.baseline]))
        key = job.trial, job.index
        if update.entry:
            self._entries[key] = self.entry(*key) | {"trial": job.trial} | update.entry
        elif update.error and key not in self._entries:  # it could not even be built
            nothing: dict[str, Any] = {"frames": 0, "score": None, "bodies": []}
            self._entries[key] = {"trial": job.trial, "session": job.index, "seed": job.seed} | nothing
        if key in self._entries:
            # A fault of the machine says nothing about the session, which a resumed run takes up again.
            self._entries[key]["status"] = "interrupted" if MachineError.behind(update.error) else update.status
            self._entries[key].pop("error", None)
            if self._entries[key]["status"] == "failed":
                self._entries[key]["error"] = cause_of(update.error)
            if job.in_search:
                self._entries[key] |= {"value": update.score, "confirmation": job.index >= job.spec.meta.max_session}
        urgent = update.status != "running" or update.checkpointed
        if urgent or (update.entry and time.monotonic() - self._written_at > _SUMMARY_SECONDS):
            if len(self._entries) > _MOST_INDENTED and key in self._entries:
                self._add_news(self._entries[key])
            if len(self._entries) <= _MOST_INDENTED or self._news > _NEWS_SHARE * len(self._entries):
                self.write()

    def _add_news(self, entry: dict[str, Any]) -> None:
        """Rewriting the whole summary for each session would take time that grows with their square."""
        with writing(self.path / NEWS), (self.path / NEWS).open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._written_at, self._news = time.monotonic(), self._news + 1

    def write(self) -> None:
        self.summary |= {"sessions": self.entries(), "written_at": datetime.now(UTC).isoformat(timespec="microseconds")}
        data = as_json(self.summary) if len(self._entries) <= _MOST_INDENTED else json.dumps(self.summary).encode()
        write_atomically(self.path / "summary.json", data)
        (self.path / NEWS).unlink(missing_ok=True)
        self._written_at, self._news = time.monotonic(), 0

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However the work inside ends, record how, and release the folder."""
        try:
            yield
            self.summary["status"] = "finished"
            self.write()
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt)
            self.summary |= {"status": "interrupted"} if stopped else {"status": "failed", "error": str(error)}
            for entry in self._entries.values():
                entry["status"] = "interrupted" if entry["status"] == "running" else entry["status"]
            with suppress(RunError):  # the disk may be what failed
                self.write()
            raise
        finally:
            try:
                self._write_report()
            finally:
                self.folder.release()

    def _write_report(self) -> None:
        try:
            from slm_lab.analysis.report import write_report

            write_report(self.path)
        except Exception as error:  # the results are safe, and a picture must not cast doubt on them
            log.warning("The report could not be written (%s). Try again with report@%s", error, self.path)
            log.debug("Writing the report failed", exc_info=True)


def summary_of_use(run: SavedRun, mode: str, sessions: list[dict[str, Any]]) -> dict[str, Any]:
    """For a mode that uses a run, and leaves it as it is."""
    about = {"format": FORMAT, "status": "finished", "name": run.summary.get("name"), "mode": mode}
    return about | {"run": str(run.path), "sessions": sessions, "versions": versions()}


def is_complete(run: Path, summary: dict[str, Any]) -> bool:
    return summary.get("status") == "finished" and (run / "report.html").exists()


def cause_of(error: BaseException | None) -> str:
    """A lab's own message without the spec's name, and of a traceback what follows its frames."""
    source = f"{error.source}:" if isinstance(error, SpecError) and error.source else ""
    is_explained = isinstance(error, RunError | SpecError | WorkerError)
    lines = (str(error) if is_explained else f"{type(error).__name__}: {error}").removeprefix(source).splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith("    ")]
    return " ".join(" ".join(lines[frames[-1] + 1 :] if frames else lines).split())


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("slm-lab", "torch", "numpy", "gymnasium", "mujoco", "Box2D", "ale-py", "pettingzoo", "optuna"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _git_commit() -> str | None:
    """That of the lab's checkout, or for an installed lab that of the current folder."""
    checkout = Path(__file__).parents[3]
    with suppress(OSError):
        folder = checkout if (checkout / ".git").exists() else Path.cwd()
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=False)
        return found.stdout.strip() if found.returncode == 0 else None
    return None
