"""Every private name of Optuna that the lab uses."""

import copy
from collections.abc import Callable, Container
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState


def with_changed_trials(study: optuna.Study, change: Callable[[FrozenTrial], FrozenTrial]) -> optuna.Study:
    """A view of a study, for a sampler."""

    def get_trials(deepcopy: bool, states: Container[TrialState], use_cache: bool) -> list[FrozenTrial]:
        trials = map(change, study._get_trials(deepcopy=deepcopy, use_cache=use_cache))
        return [trial for trial in trials if trial.state in states]

    view: Any = copy.copy(study)
    view._get_trials = get_trials
    return view


def suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> None:
    trial._suggest(name, distribution)


def id_of(trial: optuna.Trial | FrozenTrial) -> int:
    return trial._trial_id
