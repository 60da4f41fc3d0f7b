"""Optuna's tree-structured Parzen estimator, made to learn from failures."""

import copy
from collections.abc import Container
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState


class Sampler(optuna.samplers.TPESampler):
    """Optuna's own ignores failed trials. Values that always fail then look unexplored, and it soon draws no others."""

    def sample_relative(self, study: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        return super().sample_relative(_failures_last(study), *arguments, **options)

    def sample_independent(self, study: Any, *arguments: Any, **options: Any) -> Any:
        return super().sample_independent(_failures_last(study), *arguments, **options)


def _failures_last(study: optuna.Study) -> optuna.Study:
    """A view in which a failed trial was pruned before it had any value, which ranks it below all others."""

    def get_trials(deepcopy: bool, states: Container[TrialState], use_cache: bool) -> list[FrozenTrial]:
        trials = map(_as_pruned, study._get_trials(deepcopy=deepcopy, use_cache=use_cache))
        return [trial for trial in trials if trial.state in states]

    view: Any = copy.copy(study)
    view._get_trials = get_trials
    return view


def _as_pruned(trial: FrozenTrial) -> FrozenTrial:
    if trial.state == TrialState.FAIL:
        trial = copy.copy(trial)
        trial.state, trial.intermediate_values = TrialState.PRUNED, {}
    return trial
