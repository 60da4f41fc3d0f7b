"""How a search's trials rank: `trials.csv`, the leaders and the winner."""

import csv
import logging
import math
import time
from statistics import fmean
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from slm_lab.analysis.metrics import interquartile_mean, normalized
from slm_lab.experiment.runs.record import Record
from slm_lab.experiment.runs.search.plan import Plan
from slm_lab.experiment.runs.search.space import Parameter, label
from slm_lab.experiment.runs.search.study import Study
from slm_lab.spec.credentials import find_credentials, masked
from slm_lab.spec.errors import RunError
from slm_lab.spec.given import plain_name
from slm_lab.spec.values import encode
from slm_lab.storage.files import as_csv, as_json, as_text_cell, write_atomically
from slm_lab.storage.saved_run import is_return

log = logging.getLogger(__name__)

_STATES = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.RUNNING: "running",
    TrialState.FAIL: "failed",
}
_COLUMNS = ("trial", "state", "value", "confirmed_value", "sessions", "frames", "error")
_NORMALIZED = "normalized_score"
_WRITING_SHARE = 0.01  # of a search's time, at most, goes into rewriting the table


class Standings:
    """It ranks settings. Where they span environments, it does so by their normalised interquartile mean."""

    def __init__(self, study: Study, plan: Plan, record: Record) -> None:
        self._study, self._plan, self._record = study, plan, record
        self._objective, self._next_write = plan.meta.objective, 0.0
        self._spans, self._sessions = bool(plan.env_parameters), range(plan.meta.max_session)
        self._sign = -1 if self._spans or self._objective.direction == "maximize" else 1
        self._random_returns: dict[int, float] = {}  # by trial
        self._about = record.summary["search"] = {
            "objective": self._objective.key,
            "direction": self._objective.direction,
            "parameters": [_column(parameter) for parameter in plan.parameters],
            "log_scale": [_column(parameter) for parameter in plan.parameters if parameter.sampler == "loguniform"],
            "best_trial": None,
        }
        if self._spans:
            self._about["env_parameters"] = [_column(parameter) for parameter in plan.env_parameters]
            self._about["environments"] = [_environment_name(values) for values in plan.environments]

    def score(self, setting: int) -> float | None:
        """It is None unless all of the setting's sessions have a value."""
        return self._score(setting, self._sessions, self._references())

    def changing_values(self) -> dict[int, float]:
        """A normalised score moves whenever another setting sets a record."""
        return self._values() if self._spans else {}

    def leaders(self) -> list[int]:
        values = self._values()
        return sorted(values, key=lambda setting: self._sign * values[setting])[: self._plan.meta.leaders]

    def name_winner(self) -> None:
        """The leader that did best on fresh seeds, or with no leaders the best setting."""
        values, confirmed, plan = self._values(), self._confirmed(), self._plan
        if not values:
            errors = [trial.user_attrs["error"] for trial in self._study.trials.values() if "error" in trial.user_attrs]
            cause = f" The first to fail: {errors[0]}" if errors else ""
            raise RunError(f"no trial of the search was completed{' in every environment' * self._spans}.{cause}")
        best, path = self._ranked(values, confirmed)[0].number, self._record.path
        if self.leaders() and best not in confirmed:
            log.warning("Every leader failed on a fresh seed, so the winner's score is not confirmed.")
        self._about |= {"best_trial": plan.trials_of(best)[0], "best_value": (values | confirmed)[best]}
        self._about["best_confirmed"], chosen = best in confirmed, self._study.values(best)
        self._about["best_parameters"] = {parameter.name: encode(value) for parameter, value in chosen.items()}
        if self._spans:
            write_atomically(path / "best_spec.json", as_json({plan.name: plan.with_environments_open(chosen)}))
        else:
            write_atomically(path / "best_spec.json", (path / f"t{best}" / "spec.json").read_bytes())

    def refresh(self) -> None:
        """Write the table, unless that was done only just now."""
        if (started := time.monotonic()) >= self._next_write:
            self.write()
            self._next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def write(self) -> None:
        values = self._values()
        rows = [
            self._row(setting, trial, values.get(setting.number))
            for setting in self._ranked(values, self._confirmed())
            for trial in self._plan.trials_of(setting.number)
        ]
        header = [*_COLUMNS, *self._about["parameters"], *[_NORMALIZED] * self._spans]
        rows = masked(rows, find_credentials(self._plan.blocks))
        write_atomically(self._record.path / "trials.csv", as_csv([map(as_text_cell, row) for row in (header, *rows)]))

    def _row(self, setting: FrozenTrial, trial: int, score: float | None) -> list[Any]:
        entries = list(filter(None, (self._record.entry(trial, index) for index in self._sessions)))
        state, value, error = _STATES[setting.state], setting.value, setting.user_attrs.get("error")
        if self._spans:
            value = _mean(self._values_in(trial, self._sessions))
            error = next((entry["error"] for entry in entries if "error" in entry), error) if value is None else None
            state = state if value is None else "complete"
        labels = setting.params | {axis.name: label(value) for axis, value in self._plan.environment_of(trial).items()}
        return [
            *(trial, state, value, _mean(self._values_in(trial, self._plan.fresh_sessions))),
            *(len(entries), sum(entry["frames"] for entry in entries), error),
            *(labels.get(parameter.name) for parameter in self._plan.parameters),
            *[score] * self._spans,
        ]

    def _values_in(self, trial: int, sessions: range) -> list[float]:
        """Those of all these sessions, or none if any lacks one."""
        entries = [self._record.entry(trial, index) for index in sessions]
        return [entry["value"] for entry in entries] if all(map(_has_value, entries)) else []

    def _score(self, setting: int, sessions: range, references: list[list[float]]) -> float | None:
        by_env = [self._values_in(trial, sessions) for trial in self._plan.trials_of(setting)]
        if not (self._spans and all(by_env)):
            return _mean(by_env[0]) if all(by_env) else None
        maximize = self._objective.direction == "maximize"
        scaled = [normalized(values, ends, maximize) for values, ends in zip(by_env, references, strict=True)]
        return interquartile_mean(np.concatenate(scaled))

    def _references(self) -> list[list[float]]:
        """For each environment, the values that set its scale: all that the search has seen, and random play's."""
        count = len(self._plan.environments) * self._spans
        values, randoms = [list[float]() for _ in range(count)], [dict[int, float]() for _ in range(count)]
        for entry in self._record.entries() if self._spans else ():
            if _has_value(entry) and not entry["confirmation"]:
                values[entry["trial"] % count].append(entry["value"])
                if is_return(self._objective.key) and (found := self._random_return(entry["trial"])) is not None:
                    randoms[entry["trial"] % count][entry["trial"]] = found
        for seen, by_trial in zip(values, randoms, strict=True):
            seen += [fmean(by_trial.values())] if by_trial else []
        return values

    def _random_return(self, trial: int) -> float | None:
        path = self._record.path / f"t{trial}" / "baseline.csv"
        if trial not in self._random_returns and path.exists():
            rows = csv.DictReader(path.read_text().splitlines())
            self._random_returns[trial] = fmean(float(row["total_reward"]) for row in rows)
        return self._random_returns.get(trial)

    def _values(self) -> dict[int, float]:
        """Of each setting that is complete."""
        references = self._references()
        complete = (setting for setting in self._study.trials.values() if setting.state == TrialState.COMPLETE)
        return {
            setting.number: (self._score(setting.number, self._sessions, references) if self._spans else setting.value)
            or 0.0
            for setting in complete
        }

    def _confirmed(self) -> dict[int, float]:
        """The score on fresh seeds of each leader that has one."""
        references = self._references()
        scores = {setting: self._score(setting, self._plan.fresh_sessions, references) for setting in self.leaders()}
        return {setting: score for setting, score in scores.items() if score is not None}

    def _ranked(self, values: dict[int, float], confirmed: dict[int, float]) -> list[FrozenTrial]:
        def rank(setting: FrozenTrial) -> tuple[Any, ...]:
            scores = confirmed.get(setting.number), values.get(setting.number, setting.value)
            return list(_STATES).index(setting.state), *((score is None, self._sign * (score or 0)) for score in scores)

        return sorted(self._study.trials.values(), key=rank)


def _has_value(entry: dict[str, Any]) -> bool:
    return entry.get("status") == "finished" and entry["value"] is not None and math.isfinite(entry["value"])


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None


def _column(parameter: Parameter) -> str:
    """A variable may have the name of one of the table's own columns."""
    return f"${{{parameter.name}}}" if parameter.name in (*_COLUMNS, _NORMALIZED) else parameter.name


def _environment_name(values: dict[Parameter, Any]) -> str:
    """An id speaks for itself, and a number needs its key."""
    return ", ".join(
        plain_name(value) if isinstance(value, str) else f"{parameter.name}={label(value)}"
        for parameter, value in values.items()
    )
