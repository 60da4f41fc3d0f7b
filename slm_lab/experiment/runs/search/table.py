"""How a search's trials rank: `trials.csv`, the leaders and the winner."""

import logging
import math
import time
from collections import Counter
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from slm_lab.experiment.runs.record import Record
from slm_lab.experiment.runs.search.plan import Plan
from slm_lab.experiment.runs.search.space import Parameter
from slm_lab.experiment.runs.search.study import Study
from slm_lab.spec.credentials import find_credentials, masked
from slm_lab.spec.errors import RunError
from slm_lab.spec.values import encode
from slm_lab.storage.files import as_csv, write_atomically

log = logging.getLogger(__name__)

_STATES = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.RUNNING: "running",
    TrialState.FAIL: "failed",
}
_COLUMNS = ("trial", "state", "value", "confirmed_value", "sessions", "frames", "error")
_WRITING_SHARE = 0.01  # of a search's time, at most, goes into rewriting the table


class Standings:
    def __init__(self, study: Study, plan: Plan, record: Record) -> None:
        self._study, self._plan, self._record = study, plan, record
        objective, self._next_write = plan.meta.objective, 0.0
        self._sign = -1 if objective.direction == "maximize" else 1
        self._about = record.summary["search"] = {
            "objective": objective.key,
            "direction": objective.direction,
            "parameters": [_column(parameter) for parameter in plan.parameters],
            "log_scale": [_column(parameter) for parameter in plan.parameters if parameter.sampler == "loguniform"],
            "best_trial": None,
        }

    def leaders(self) -> list[int]:
        return [trial.number for trial in self._complete()[: self._plan.meta.leaders]]

    def name_winner(self) -> None:
        """The leader that did best on fresh seeds, or with no leaders the best trial."""
        if not self._complete():
            errors = [trial.user_attrs["error"] for trial in self._study.trials.values() if "error" in trial.user_attrs]
            cause = f" The first to fail: {errors[0]}" if errors else ""
            raise RunError(f"no trial of the search was completed.{cause}")
        best, leaders = self._ranked()[0], self.leaders()
        if leaders and self._confirmed(best.number) is None:
            log.warning("Every leader failed on a fresh seed, so the winner's score is not confirmed.")
        value = self._confirmed(best.number) if best.number in leaders else None
        self._about |= {"best_trial": best.number, "best_value": best.value if value is None else value}
        self._about["best_confirmed"] = value is not None
        self._about["best_parameters"] = {
            parameter.name: encode(value) for parameter, value in self._study.values(best.number).items()
        }
        path = self._record.path
        write_atomically(path / "best_spec.json", (path / f"t{best.number}" / "spec.json").read_bytes())

    def refresh(self) -> None:
        """Write the table, unless that was done only just now."""
        if (started := time.monotonic()) >= self._next_write:
            self.write()
            self._next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def write(self) -> None:
        frames, sessions = Counter[int](), Counter[int]()
        for entry in self._record.entries():
            if not entry["confirmation"]:
                frames[entry["trial"]] += entry["frames"]
                sessions[entry["trial"]] += 1
        rows = [
            [
                *(trial.number, _STATES[trial.state], trial.value, self._confirmed(trial.number)),
                *(sessions[trial.number], frames[trial.number], trial.user_attrs.get("error")),
                *(trial.params.get(parameter.name) for parameter in self._plan.parameters),
            ]
            for trial in self._ranked()
        ]
        header = [*_COLUMNS, *self._about["parameters"]]
        rows = masked(rows, find_credentials(self._plan.blocks))
        write_atomically(self._record.path / "trials.csv", as_csv([map(_as_text, row) for row in (header, *rows)]))

    def _complete(self) -> list[FrozenTrial]:
        complete = [trial for trial in self._study.trials.values() if trial.state == TrialState.COMPLETE]
        return sorted(complete, key=lambda trial: self._sign * (trial.value or 0))

    def _confirmed(self, number: int) -> float | None:
        entries = [self._record.entry(number, index) for index in self._plan.fresh_sessions]
        whole = all(entry.get("status") == "finished" and is_score(entry["value"]) for entry in entries)
        return float(np.mean([entry["value"] for entry in entries])) if whole else None

    def _ranked(self) -> list[FrozenTrial]:
        leaders = self.leaders()

        def rank(trial: FrozenTrial) -> tuple[Any, ...]:
            confirmed = self._confirmed(trial.number) if trial.number in leaders else None
            scores = [(value is None, self._sign * (value or 0)) for value in (confirmed, trial.value)]
            return list(_STATES).index(trial.state), *scores

        return sorted(self._study.trials.values(), key=rank)


def is_score(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _column(parameter: Parameter) -> str:
    """A variable may have the name of one of the table's own columns."""
    return f"${{{parameter.name}}}" if parameter.name in _COLUMNS else parameter.name


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe marks it as text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
