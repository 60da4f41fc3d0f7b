"""A run folder, read for analysis. Any of its tables may be missing, empty or cut short.

What looks like a credential is masked as it is read, since a report is made to be shared.
"""

import io
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slm_lab.env.held_out import DIFFERING_KEYS, held_out_block
from slm_lab.space.logs import EVAL_COLUMNS
from slm_lab.spec.credentials import find_credentials, masked
from slm_lab.spec.errors import SpecError
from slm_lab.spec.given import plain_name
from slm_lab.storage.saved_run import SavedRun, has_failed, session_path

BODY = ["a", "e", "b"]
LIFE_COLUMNS = ["life", "age", "policy_score"]  # that an ecology's evaluations have
_OWNERS = ("trial", "session", "seed", "confirmation")
Entry = dict[str, Any]  # a session, as the summary has it


class Run:
    """The `headline` tables hold the sessions that speak for the run: for a search, those of its best trial."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._credentials = find_credentials(self._read_json(path / "spec.json"))
        self.name, self.spec = self._read_spec(path / "spec.json")
        self.saved, self._specs = SavedRun(path), dict[int, dict[str, Any]]()
        self.summary, self.trial = masked(self.saved.summary, self._credentials), self.saved.best_trial
        self.search: dict[str, Any] | None = self.summary.get("search")
        self.sessions: list[Entry] = self.summary.get("sessions", [])

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A search's `trials.csv`. Parameters stay text, so that `null` or `NA` is a value like any other."""
        path, numeric = self.path / "trials.csv", ["trial", "value", "confirmed_value", "sessions", "frames"]
        if not path.is_file():
            return pd.DataFrame(columns=[*numeric, "state", "error"])
        rows = pd.read_csv(path, dtype=str, keep_default_na=False).map(masked, credentials=self._credentials)
        return rows.assign(**{name: finite(rows[name]) for name in (*numeric, "normalized_score") if name in rows})

    @cached_property
    def trial_spec(self) -> dict[str, Any]:
        return self.spec_of(self.trial)

    @property
    def spans_environments(self) -> bool:
        return bool(self.search and self.search.get("environments"))

    def spec_of(self, trial: int) -> dict[str, Any]:
        if trial not in self._specs:
            path = self.path / f"t{trial}" / "spec.json"
            self._specs[trial] = self._read_spec(path)[1] if path.is_file() else self.spec
        return self._specs[trial]

    @cached_property
    def headline(self) -> list[Entry]:
        """The sessions that the report's scores come from: the `trial_sessions` that have not failed, if any."""
        return [entry for entry in self.trial_sessions if not has_failed(entry)] or self.trial_sessions

    @cached_property
    def trial_sessions(self) -> list[Entry]:
        """The trial's sessions on fresh seeds, if any. Its scores on the seeds that won it the search are too high."""
        of_trial = [entry for entry in self.sessions if entry["trial"] == self.trial]
        return [entry for entry in of_trial if entry.get("confirmation")] or of_trial

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """The evaluation rows of every trial and session."""
        columns = ["episodes", "total_reward", "opt_step"]
        rows = self._read_sessions("eval", self.sessions, columns)
        columns += [name for name in LIFE_COLUMNS if name in rows and "policy_score" in rows]
        columns += [
            name
            for name in rows.columns
            if name not in (*EVAL_COLUMNS, *columns, *_OWNERS) and "policy_score" not in rows
        ]
        return rows[[*_OWNERS, *BODY, "frame", *columns]]

    @cached_property
    def headline_evaluations(self) -> pd.DataFrame:
        return self.in_headline(self.evaluations)

    @cached_property
    def headline_training(self) -> pd.DataFrame:
        return self._read_sessions("train", self.headline, ["total_reward_ma"])

    @cached_property
    def headline_scores(self) -> pd.DataFrame:
        """A row per session and body, with its `seat` and its latest evaluation's `eval_return`."""
        cells = [
            (entry["session"], *body["aeb"], body.get("seat") or "", body.get("eval_return"))
            for entry in self.headline
            for body in entry.get("bodies", [])
        ]
        rows = pd.DataFrame(cells, columns=["session", *BODY, "seat", "eval_return"])
        return rows.assign(eval_return=finite(rows["eval_return"]))

    @cached_property
    def baselines(self) -> pd.DataFrame:
        """A row per trial and body, with the return of random play as `random_return`."""
        trials = sorted({entry["trial"] for entry in self.sessions})
        parts = {trial: _read_csv(self.path / f"t{trial}" / "baseline.csv") for trial in trials}
        rows = _joined([part.assign(trial=n) for n, part in parts.items()], ["trial", *BODY], ["total_reward"])
        return rows[["trial", *BODY]].assign(random_return=rows["total_reward"])

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """Each (a, e) that has bodies."""
        tables = (self.headline_scores, self.headline_evaluations, self.headline_training)
        return sorted({(a, e) for rows in tables for a, e in rows[["a", "e"]].drop_duplicates().to_numpy().tolist()})

    def in_headline(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[(rows["trial"] == self.trial) & rows["session"].isin([entry["session"] for entry in self.headline])]

    def scores(self, *aeb: int) -> np.ndarray:
        """A score per seed, for one body or as the mean of an (a, e). Bodies learn together, so are no extra seeds."""
        return select(self.headline_scores, *aeb).groupby("session")["eval_return"].mean().dropna().to_numpy()

    def random_return(self, *aeb: int) -> float:
        """The return of random play, or NaN if it was not measured."""
        rows = select(self.baselines, *aeb)
        return float(rows["random_return"][rows["trial"] == self.trial].mean())

    def seats(self, *aeb: int) -> list[str]:
        return sorted(set(select(self.headline_scores, *aeb)["seat"]) - {""})

    def block(self, kind: str, index: int, trial: int | None = None) -> dict[str, Any]:
        """The spec of one `agent` or `env`, by default in the headline's trial."""
        blocks = self.spec_of(self.trial if trial is None else trial)[kind]
        return blocks[index] if isinstance(blocks, list) else blocks

    def evaluated_env(self, e: int, trial: int | None = None) -> dict[str, Any]:
        """The block of the environment in which the scores were made."""
        block = self.block("env", e, trial)
        block = held_out_block(block, DIFFERING_KEYS) if block.get("eval") else block
        mark = self._fingerprints.get(self.trial if trial is None else trial, {}).get(e)
        return block | {"kwargs": {**block.get("kwargs", {}), "fingerprint": mark}} if mark else block

    @cached_property
    def _fingerprints(self) -> dict[int, dict[int, str]]:
        """Checksums, by trial and `e`, that tell apart environments passed from Python under the same name."""
        return {
            entry["trial"]: dict(enumerate(entry["fingerprints"])) for entry in self.sessions if "fingerprints" in entry
        }

    def agent_name(self, a: int, trial: int | None = None) -> str:
        agent = self.block("agent", a, trial)
        return plain_name(agent.get("name") or agent["algorithm"]["name"])

    def label(self, a: int, e: int) -> str:
        label = f"{self.agent_name(a)} in {plain_name(self.block('env', e)['name'])}"
        return label if len(self.pairs) == 1 else f"({a}, {e}) {label}"

    def session_table(self, entry: Entry, table: str) -> pd.DataFrame:
        return _read_csv(session_path(self.path, entry["trial"], entry["session"]) / f"{table}.csv")

    def _read_sessions(self, table: str, entries: Sequence[Entry], columns: Sequence[str]) -> pd.DataFrame:
        parts = [self.session_table(entry, table) for entry in entries]
        owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        rows = _joined(parts, [*BODY, "frame"], columns)
        for key in ("trial", "session", "seed"):
            rows[key] = pd.Series([entry[key] for entry in entries] or [0]).to_numpy()[owners]
        return rows.assign(confirmation=np.array([bool(entry.get("confirmation")) for entry in entries], bool)[owners])

    def _read_spec(self, path: Path) -> tuple[str, dict[str, Any]]:
        return next(iter(masked(self._read_json(path), self._credentials).items()))

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise SpecError(f"{self.path} is not a run folder: cannot read {path}: {error.strerror}.") from None
        except ValueError as error:
            raise SpecError(f"{path} is damaged: {error}.") from None
        if not content or not isinstance(content, dict):
            raise SpecError(f"{path} is damaged: it should hold a JSON object with keys.")
        return content


def select(rows: pd.DataFrame, *aeb: int) -> pd.DataFrame:
    """The rows of an (a, e), or of an (a, e, b)."""
    return rows[np.logical_and.reduce([rows[key].to_numpy() == index for key, index in zip(BODY, aeb, strict=False)])]


def finite(cells: pd.Series) -> pd.Series:
    """Numbers, with NaN for all else."""
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


def _read_csv(path: Path) -> pd.DataFrame:
    """Whole lines only: a session that is running, or was killed, may have written part of the last."""
    data = path.read_bytes() if path.is_file() else b""
    data = data[: data.rfind(b"\n") + 1]
    if not data.strip():
        return pd.DataFrame()
    return pd.read_csv(io.BytesIO(data), low_memory=False)


def _joined(parts: Iterable[pd.DataFrame], keys: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """One table with the integer `keys` and at least the `columns`."""
    rows = pd.concat([part for part in parts if len(part)] or [pd.DataFrame()], ignore_index=True)
    rows = rows.reindex(columns=list(dict.fromkeys([*keys, *columns, *rows.columns])))
    return pd.DataFrame({name: rows[name].astype(int) if name in keys else finite(rows[name]) for name in rows.columns})
