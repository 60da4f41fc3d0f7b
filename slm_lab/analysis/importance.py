"""The searched parameters, and how much each matters."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from slm_lab.analysis.run import finite

MIN_TRIALS = 4
MAX_LEVELS = 6  # a number with no more values than this was chosen from a list
TOP_SHARE = 0.25


@dataclass(frozen=True)
class Parameter:
    name: str
    values: pd.Series  # by row of the trials table: numbers, or places in `levels`; NaN where it was not set
    levels: list[str] | None
    log: bool


def read_parameter(cells: pd.Series, log: bool) -> Parameter:
    """From a column of text in the trials table."""
    name, numbers, levels = str(cells.name), finite(cells), sorted(set(cells) - {""})
    if numbers[cells != ""].notna().all():
        if numbers.nunique() > MAX_LEVELS:
            return Parameter(name, numbers, None, log and numbers.min() > 0)
        levels.sort(key=float)
    return Parameter(name, cells.map({level: place for place, level in enumerate(levels)}).astype(float), levels, False)


def variance_shares(trials: pd.DataFrame, parameters: list[Parameter]) -> dict[str, float]:
    """For a complete grid, the exact share of the values' variance that each parameter explains alone, largest first.

    Empty for any other search. On a grid PED-ANOVA misleads: it sees only ranks, so rates a slight effect as a large.
    """
    cells, values = pd.DataFrame({parameter.name: parameter.values for parameter in parameters}), trials["value"]
    whole = len(parameters) > 1 and math.prod(cells.nunique().tolist()) == len(cells) and not cells.duplicated().any()
    if not whole or (trials["state"] != "complete").any() or values.nunique() < 2:
        return {}
    shares = {
        parameter.name: float(values.groupby(parameter.values).transform("mean").var() / values.var())
        for parameter in parameters
    }
    return dict(sorted(shares.items(), key=lambda share: -share[1]))


def importances(trials: pd.DataFrame, parameters: list[Parameter], direction: str) -> dict[str, float]:
    """PED-ANOVA's shares, largest first: how far the best quarter of the trials differs from all in each parameter.

    Pruned and failed trials rank last, since leaving them out would hide the values that made them so.
    Empty where the trials are too few, or cannot be told apart.
    """
    ended = trials[trials["state"] != "running"]
    scores = ended["value"].where(ended["state"] == "complete")
    ranks = scores.rank(method="min", ascending=direction == "minimize", na_option="bottom")
    varied = [parameter for parameter in parameters if parameter.values[ended.index].nunique() > 1]
    if len(ended) < MIN_TRIALS or ranks.nunique() < 2 or len(varied) < 2:
        return {}

    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    spaces: dict[str, BaseDistribution] = {
        parameter.name: CategoricalDistribution(range(len(parameter.levels)))
        if parameter.levels
        else FloatDistribution(parameter.values.min(), parameter.values.max(), log=parameter.log)
        for parameter in varied
    }
    top = min(max(np.ceil(TOP_SHARE * len(ended)), 2), (ranks < ranks.max()).sum())
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="minimize", sampler=optuna.samplers.RandomSampler())
    finally:
        optuna.logging.set_verbosity(verbosity)
    for row, rank in zip(ended.index, ranks, strict=True):
        chosen = {
            parameter.name: float(parameter.values[row]) for parameter in varied if not np.isnan(parameter.values[row])
        }
        own_spaces = {name: spaces[name] for name in chosen}
        study.add_trial(optuna.trial.create_trial(value=rank, params=chosen, distributions=own_spaces))
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=(top - 0.5) / len(ended))
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
