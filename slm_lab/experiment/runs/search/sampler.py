"""Optuna's tree-structured Parzen estimator, made to learn from failures."""

import copy
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from slm_lab.experiment.runs.search.optuna_internals import with_changed_trials


class Sampler(optuna.samplers.TPESampler):
    """Optuna's own ignores failed trials. Values that always fail then look unexplored, and it soon draws no others."""

    def sample_relative(self, study: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        return super().sample_relative(_failures_last(study), *arguments, **options)

    def sample_independent(self, study: Any, *arguments: Any, **options: Any) -> Any:
        return super().sample_independent(_failures_last(study), *arguments, **options)


def _failures_last(study: optuna.Study) -> optuna.Study:
    """A view in which a failed trial was pruned before it had any value, which ranks it below all others."""
    return with_changed_trials(study, _as_pruned)


def _as_pruned(trial: FrozenTrial) -> FrozenTrial:
    if trial.state == TrialState.FAIL:
        trial = copy.copy(trial)
        trial.state, trial.intermediate_values = TrialState.PRUNED, {}
    return trial
