"""Reading a run folder."""

import contextlib
import csv
import json
import logging
import os
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydash

from slm_lab.spec.credentials import named_strings
from slm_lab.spec.errors import SpecError, from_source, show, suggest
from slm_lab.spec.files import pick_spec, read_spec_file
from slm_lab.storage.archive import DamagedError, check_format, read_archive
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.trust import is_signed, require_harmless

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

TABLES = ("train", "eval", "episodes")
DATA = Path("data")
STARTS = "start.safetensors"  # in a session's checkpoint folder: the policies of other runs that it needs
NEWS = ".summary_news"  # sessions' entries that are newer than those in summary.json, a line each


def session_path(run: Path, trial: int, session: int) -> Path:
    return run / f"t{int(trial)}" / f"s{int(session)}"


class SavedRun:
    """A run on disk, by its folder, by its spec.json, or as "latest".

    Unless the user has made it or gives `trust`, a spec or a policy of it that names code of its own is refused.
    """

    def __init__(self, run: str | Path, trust: bool = False) -> None:
        self.trust = trust
        self.path = _latest() if run == "latest" else Path(run).expanduser()
        if self.path.name in ("spec.json", "summary.json", "report.html") and self.path.is_file():
            self.path = self.path.parent
        if not (self.path / "spec.json").is_file():
            raise SpecError(f"{self.path} is not a run folder: it has no spec.json")
        self.summary = read_summary(self.path)

    @property
    def is_search(self) -> bool:
        return self.summary.get("mode") == "search"

    @cached_property
    def best_trial(self) -> int:
        """The winner of a search. Until there is one it is the leader, by the search's own objective."""
        if (winner := self.summary.get("search", {}).get("best_trial")) is not None:
            return int(winner)
        started, ranked = {entry["trial"] for entry in self.summary["sessions"]}, []
        with contextlib.suppress(FileNotFoundError), (self.path / "trials.csv").open(encoding="utf-8") as file:
            ranked = [int(row["trial"]) for row in csv.DictReader(file)]
        return next((trial for trial in ranked if trial in started), min(started, default=0))

    @property
    def best_trials(self) -> list[int]:
        """Where a search spans environments, the best settings have a trial in each."""
        count = len(self.summary.get("search", {}).get("environments", ())) or 1
        first, started = self.best_trial // count * count, {entry["trial"] for entry in self.summary["sessions"]}
        return [trial for trial in range(first, first + count) if trial in started or count == 1]

    def spec_file(self, trial: int = 0) -> Path:
        """The file with the spec that a trial ran."""
        return (self.path / f"t{int(trial)}" if self.is_search else self.path) / "spec.json"

    def sessions(self, trial: int | None = None, session: int | None = None) -> list[dict[str, Any]]:
        """The summary's entries for a trial, by default the best, or for one session of it."""
        entries = self.summary["sessions"]
        if not entries:
            raise SpecError(f"{self.path} has no session yet")
        if trial is None and len(self.best_trials) > 1:
            names = self.summary["search"]["environments"]
            choices = ", ".join(f"{number} for {names[number % len(names)]}" for number in self.best_trials)
            raise SpecError(f"{self.path} spans environments, so pick a trial. The winner's trials are {choices}.")
        trial = self.best_trial if trial is None else trial
        if session is None and any(entry["trial"] == trial and not has_failed(entry) for entry in entries):
            entries = [entry for entry in entries if not has_failed(entry)]
        for kind, wanted in (("trial", trial), ("session", session)):
            numbers = sorted({entry[kind] for entry in entries})
            entries = [entry for entry in entries if wanted in (None, entry[kind])]
            if not entries:
                raise SpecError(f"{self.path} has no {kind} {wanted}. It has {show(numbers)}.")
        return entries

    def headline(self, trial: int | None = None) -> list[dict[str, Any]]:
        """The sessions that score a trial: those on fresh seeds if any, as a search's winner was partly lucky."""
        entries = self.sessions(trial)
        return [entry for entry in entries if entry.get("confirmation")] or entries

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
        policy = read_archive(path)
        self._require_trusted_policy(policy, self.spec_file(entry["trial"]))
        return policy | {"checkpoint": chosen}

    def last_state(self, entry: dict[str, Any]) -> dict[str, Any]:
        """All that a session's last checkpoint holds."""
        folder = session_path(self.path, entry["trial"], entry["session"])
        with closing(Checkpoints(folder / "checkpoint")) as checkpoints:
            if (state := checkpoints.load()) is None:
                raise SpecError(f"{folder} has no checkpoint")
            return state

    def spec_blocks(self, file: Path, trains: bool = True) -> tuple[str, dict[str, Any]]:
        """The name and the blocks of one of its recorded specs. Only what `trains` has callbacks."""
        with from_source(str(file)):
            specs = read_spec_file(file, recorded=True)
            name = next(iter(specs), "")
            blocks = pick_spec(specs, name)
        if not trains:
            pydash.unset(blocks, "meta.callbacks")
        if not (self.trust or is_signed(file)):
            require_harmless(blocks, self.path)
            for kept in (
                self.path.glob(f"t*/s*/checkpoint/{STARTS}") if "eval_against" in str(blocks.get("meta")) else ()
            ):
                agents = [agent for start in read_archive(kept).values() for agent in start.get("agents", ())]
                require_harmless({"agent": [agent["settings"] for agent in agents]}, self.path)
        return name, blocks

    def _require_trusted_policy(self, policy: dict[str, Any], spec_file: Path) -> None:
        """A policy file is not signed, so it is trusted as far as it names what a signed spec names."""
        named = {"agent": [agent["settings"] for agent in policy["agents"]]}
        if not self.trust:
            signed_names = (
                {text for _, text in named_strings(self.spec_blocks(spec_file)[1])} if is_signed(spec_file) else set()
            )
            require_harmless(named, self.path, signed_names)


def is_return(objective: str) -> bool:
    return objective in ("total_reward", "eval_return")


def has_failed(entry: dict[str, Any]) -> bool:
    return entry.get("status") == "failed"


def _score(entry: dict[str, Any]) -> float:
    return float("-inf") if entry["score"] is None or has_failed(entry) else entry["score"]


def read_summary(run: Path) -> dict[str, Any]:
    path = run / "summary.json"
    if not path.exists():  # it was killed as it started
        return {"sessions": []}
    try:
        summary = json.loads(path.read_bytes())
    except ValueError:
        raise DamagedError(f"{path} is damaged: it is not JSON.") from None
    check_format(summary, path)
    return _with_news(summary, run)


def _with_news(summary: dict[str, Any], run: Path) -> dict[str, Any]:
    """A summary with the entries that its run has written since."""
    with contextlib.suppress(FileNotFoundError):
        news = [json.loads(line) for line in (run / NEWS).read_bytes().split(b"\n")[:-1]]  # the last may be cut short
        entries = {(entry["trial"], entry["session"]): entry for entry in (*summary["sessions"], *news)}
        return summary | {"sessions": [entry for _, entry in sorted(entries.items())]}
    return summary


def _latest() -> Path:
    """The run that trained last. A copied folder has the same time as its original, and the original is chosen."""
    ranks = {}
    for folder, inner, files in os.walk(DATA):
        if "spec.json" in files and "summary.json" in files:
            inner.clear()
            path = Path(folder)
            with contextlib.suppress(DamagedError):
                summary = read_summary(path)
                named = Path(summary.get("run", path))
                is_copy = (named / "summary.json").exists() and not named.samefile(path)
                modified = (path / "summary.json").stat().st_mtime_ns
                if summary.get("mode") in ("train", "search"):
                    ranks[path] = summary.get("written_at", ""), not is_copy, modified  # format 1 has no such time
    if not ranks:
        raise SpecError(f"there is no run in {DATA.resolve()}, other than dev runs. Name a folder in place of latest.")
    log.info("The latest run is %s", latest := max(ranks, key=ranks.__getitem__))
    return latest


def load_run(
    run: str | Path, table: str = "eval", trial: int = 0, session: int = 0
) -> "dict[tuple[int, ...], pd.DataFrame]":
    """Read one session's `train`, `eval` or `episodes` table from a run folder.

    Returns a DataFrame for each body, by its `(a, e, b)`. With one agent in one environment, that is `(0, 0, 0)`.
    """
    import pandas as pd

    if table not in TABLES:
        raise SpecError(f"no table named {show(table)}. {suggest(table, TABLES)}")
    path = session_path(SavedRun(run).path, trial, session) / f"{table}.csv"
    if not path.is_file():
        raise SpecError(f"{run} is not a run with trial {trial} and session {session}: there is no {path}")
    bodies: Any = pd.read_csv(path).groupby(["a", "e", "b"])
    return {tuple(map(int, aeb)): frame.reset_index(drop=True) for aeb, frame in bodies}
