"""Optuna's tree-structured Parzen estimator, made to learn from failures."""

import copy
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from slm_lab.experiment.runs.search.optuna_internals import with_changed_trials


class Sampler(optuna.samplers.TPESampler):
    """Optuna's own ignores failed trials. Values that always fail then look unexplored, and it soon draws no others."""

    def __init__(self, values: Mapping[int, float], **options: Any) -> None:
        """`values` take the place of those that trials had when they ended, by their numbers."""
        super().__init__(**options)
        self._values = values

    def sample_relative(self, study: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        return super().sample_relative(with_changed_trials(study, self._as_seen), *arguments, **options)

    def sample_independent(self, study: Any, *arguments: Any, **options: Any) -> Any:
        return super().sample_independent(with_changed_trials(study, self._as_seen), *arguments, **options)

    def _as_seen(self, trial: FrozenTrial) -> FrozenTrial:
        """A failed trial counts as pruned before it had any value, which ranks it below all others."""
        if trial.state == TrialState.FAIL:
            trial = copy.copy(trial)
            trial.state, trial.intermediate_values = TrialState.PRUNED, {}
        elif trial.state == TrialState.COMPLETE and trial.number in self._values:
            trial = copy.copy(trial)
            trial.value = self._values[trial.number]
        return trial
