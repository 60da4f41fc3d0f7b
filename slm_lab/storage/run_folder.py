"""A run's folder: claiming it, so that one process alone writes there."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any, Self

import filelock

from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import as_json, file_stem, write_atomically, writing
from slm_lab.storage.saved_run import DATA, SavedRun
from slm_lab.storage.trust import write_signed

_WRITTEN = (
    "spec.json",
    "summary.json",
    "curves.csv",
    "metrics.csv",
    "comparison.csv",
    "comparison.tex",
    "aggregate.csv",
    "report.html",
    "graph",
    "t0",
    "dev.gif",
    "study.db",
    "trials.csv",
    "best_spec.json",
)
_LOCK = ".lock"


class RunFolder:
    """Holds a lock on the folder until `release`. The system drops the lock if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / _LOCK, thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0.5)
        except filelock.Timeout:
            raise SpecError(f"another process is writing to {path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise SpecError(f"cannot write to {path}: {error.strerror}. Choose another --out.") from None

    @classmethod
    def new(cls, out: str | Path | None, name: str) -> Self:
        path = _fresh_default(name) if out is None else Path(out).expanduser()
        check_free(path)
        folder = cls(path)
        try:
            check_free(path)  # another run may have come and gone in between
        except SpecError:
            folder.release()
            raise
        return folder

    @classmethod
    def claim(
        cls, resumed: SavedRun | None, out: str | Path | None, name: str, check: Callable[[], None] = lambda: None
    ) -> "tuple[RunFolder, dict[str, Any]]":
        """The folder to write, and the summary so far: a new folder, the run that is `resumed`, or with `out` a fork.

        `check` may refuse that run, once no other process can change it.
        """
        if resumed is None:
            return cls.new(out, name), {}
        forking = out is not None and Path(out).expanduser().resolve() != resumed.path.resolve()
        with ExitStack() as stack:
            if not forking or os.access(resumed.path, os.W_OK):  # nothing can be writing to a read-only run
                folder = cls(resumed.path)
                stack.callback(folder.release)
            check()
            summary = SavedRun(resumed.path).summary
            if out is not None and forking:
                return cls._fork(resumed.path, out), summary
            stack.pop_all()
        return folder, summary

    @classmethod
    def _fork(cls, source: Path, out: str | Path) -> Self:
        """A copy, without what was made from the source's policies. The spec goes last: a copy cut short is no run."""
        if Path(out).expanduser().resolve().is_relative_to(source.resolve()):
            raise SpecError(f"--out {out} is inside the run itself. Leave it out to resume in place.")
        copy, left_out = cls.new(out, ""), (_LOCK, "spec.json", "export", "enjoy*.gif")
        with writing(copy.path):
            for path in source.rglob("*"):
                name = path.relative_to(source)
                if path.is_file() and not any(fnmatch(name.parts[0], pattern) for pattern in left_out):
                    (copy.path / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy.path / name)
        write_atomically(copy.path / "spec.json", (source / "spec.json").read_bytes())
        return copy

    def write_spec(self, name: str, spec: Mapping[str, Any]) -> None:
        """A spec that this one replaces is kept, as history/spec_1.json and so on."""
        path, data = self.path / "spec.json", as_json({name: spec})
        if path.exists() and path.read_bytes() != data:
            names = (self.path / "history" / f"spec_{number}.json" for number in count(1))
            write_atomically(next(name for name in names if not name.exists()), path.read_bytes())
        write_signed(path, data)

    def release(self) -> None:
        self._lock.release()


def check_free(path: Path) -> None:
    """Refuse a folder in which a run would overwrite something."""
    if taken := [name for name in _WRITTEN if (path / name).exists()]:
        raise SpecError(f"{path} already has a {taken[0]}, and a run is never overwritten. Choose another --out.")


def _fresh_default(name: str) -> Path:
    stem = file_stem(name) + time.strftime("_%Y_%m_%d_%H%M%S")
    for attempt in count(1):
        path = DATA / (stem if attempt == 1 else f"{stem}_{attempt}")
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not path.exists():
                raise SpecError(f"cannot write to {path}: {error.strerror}. Choose a folder with --out.") from None
        else:
            break
    return path
