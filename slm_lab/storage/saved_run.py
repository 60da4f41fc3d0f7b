"""Reading a run folder."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.storage.archive import DamagedError, check_format, read_archive

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

TABLES = ("train", "eval", "episodes")
DATA = Path("data")


def session_path(run: Path, trial: int, session: int) -> Path:
    return run / f"t{trial}" / f"s{session}"


class SavedRun:
    """A run on disk, by its folder, by its spec.json, or as "latest"."""

    def __init__(self, run: str | Path) -> None:
        self.path = _latest() if run == "latest" else Path(run).expanduser()
        if self.path.name in ("spec.json", "summary.json", "report.html") and self.path.is_file():
            self.path = self.path.parent
        if not (self.path / "spec.json").is_file():
            raise SpecError(f"{self.path} is not a run folder: it has no spec.json")
        self.summary = _read_summary(self.path)

    @property
    def is_search(self) -> bool:
        return self.summary.get("mode") == "search"

    def spec_file(self, trial: int = 0) -> Path:
        """The file with the spec that a trial ran."""
        return (self.path / f"t{trial}" if self.is_search else self.path) / "spec.json"

    def sessions(self, trial: int | None = None, session: int | None = None) -> list[dict[str, Any]]:
        """The summary's entries for a trial, by default the best, or for one session of it."""
        entries = self.summary["sessions"]
        if not entries:
            raise SpecError(f"{self.path} has no session yet")
        if trial is None:
            trial = self.summary.get("search", {}).get("best_trial")
            trial = max(entries, key=_score)["trial"] if trial is None else trial
        for kind, wanted in (("trial", trial), ("session", session)):
            numbers = sorted({entry[kind] for entry in entries})
            entries = [entry for entry in entries if wanted in (None, entry[kind])]
            if not entries:
                raise SpecError(f"{self.path} has no {kind} {wanted}. It has {show(numbers)}.")
        return entries

    def best_session(self, trial: int | None = None, session: int | None = None) -> dict[str, Any]:
        return max(self.sessions(trial, session), key=_score)

    def policy(self, entry: dict[str, Any], checkpoint: str | None = None) -> dict[str, Any]:
        """A session's saved policy. By default the best, or the last where there are several agents or no best."""
        if checkpoint not in (None, "best", "last"):
            raise SpecError(f'the checkpoint is "best" or "last", not {show(checkpoint)}')
        folder = session_path(self.path, entry["trial"], entry["session"]) / "checkpoint"
        several = len({body["aeb"][0] for body in entry["bodies"]}) > 1
        chosen = checkpoint or ("last" if several or not (folder / "best.safetensors").exists() else "best")
        path = folder / f"{chosen}.safetensors"
        if not path.exists():
            cause = "it was never evaluated. Use the last" if chosen == "best" else "it stopped before any checkpoint"
            raise SpecError(f"{folder.parent} has no {chosen} policy: {cause}.")
        return read_archive(path) | {"checkpoint": chosen}


def _score(entry: dict[str, Any]) -> float:
    return float("-inf") if entry["score"] is None else entry["score"]


def _read_summary(run: Path) -> dict[str, Any]:
    path = run / "summary.json"
    if not path.exists():  # it was killed as it started
        return {"sessions": []}
    try:
        summary = json.loads(path.read_bytes())
    except ValueError:
        raise DamagedError(f"{path} is damaged: it is not JSON.") from None
    check_format(summary, path)
    return summary


def _latest() -> Path:
    for path in sorted(DATA.glob("*/summary.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        if _read_summary(path.parent).get("mode") in ("train", "search"):
            log.info("The latest run is %s", path.parent)
            return path.parent
    raise SpecError(f"there is no run in {DATA.resolve()}, other than dev runs. Name a folder in place of latest.")


def load_run(
    run: str | Path, table: str = "eval", trial: int = 0, session: int = 0
) -> "dict[tuple[int, ...], pd.DataFrame]":
    """One session's `train`, `eval` or `episodes` table from disk, as a DataFrame for each body's (a, e, b)."""
    import pandas as pd

    if table not in TABLES:
        raise SpecError(f"no table named {show(table)}. {suggest(table, TABLES)}")
    path = session_path(SavedRun(run).path, trial, session) / f"{table}.csv"
    if not path.is_file():
        raise SpecError(f"{run} is not a run with trial {trial} and session {session}: there is no {path}")
    bodies: Any = pd.read_csv(path).groupby(["a", "e", "b"])
    return {tuple(map(int, aeb)): frame.reset_index(drop=True) for aeb, frame in bodies}
