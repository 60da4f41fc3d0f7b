"""The formulas. One that is undefined for its input gives NaN.

A strength is an evaluation's return minus that of random play. The unit of every interval is the seed.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS = 3  # for an interval
RESAMPLES = 2000


def efficiency(strengths: ArrayLike, times: ArrayLike) -> float:
    """Σ(s/t) / Σs, with t in frames or optimiser steps: higher where strength comes early. Terms at t = 0 drop out."""
    s, t = np.asarray(strengths, float), np.asarray(times, float)
    timed = t > 0
    return _share((s[timed] / t[timed]).sum(), s.sum()) if timed.any() else math.nan


def stability(strengths: ArrayLike) -> float:
    """1 minus the share of strength lost from one evaluation to the next."""
    s = np.asarray(strengths, float)
    return 1 - _share(-np.minimum(np.diff(s), 0).sum(), s[:-1].sum())


def consistency(strengths: ArrayLike) -> float:
    """1 − 2 Σsd / Σmean, of strengths shaped (seeds, evaluations), with the sample deviation across seeds."""
    s = np.asarray(strengths, float)
    return 1 - 2 * _share(s.std(axis=0, ddof=1).sum(), s.mean(axis=0).sum()) if len(s) > 1 else math.nan


def interquartile_mean(scores: ArrayLike) -> float:
    """The mean without the lowest and the highest quarter, each rounded down, as `rliable` has it."""
    values = np.asarray(scores, float)
    return float(_middle_half(values).mean()) if len(values) else math.nan


def interquartile_interval(scores: ArrayLike) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the interquartile mean, given a score for each seed."""
    ordered = np.sort(np.asarray(scores, float))
    if len(ordered) < MIN_SEEDS:
        return math.nan, math.nan
    return _central(np.clip(_resampled_weights(len(ordered)) @ ordered, ordered[0], ordered[-1]))


def normalized(scores: ArrayLike, references: ArrayLike, maximize: bool = True) -> np.ndarray:
    """Scores on a scale from 0 at the worst of the `references` to 1 at the best. If those are all alike, it is 0."""
    values, low, high = np.asarray(scores, float), np.nanmin(references), np.nanmax(references)
    return (values - low if maximize else high - values) / (high - low) if high > low else np.zeros_like(values)


def stratified_interval(by_env: Sequence[np.ndarray]) -> tuple[float, float]:
    """The 95% interval of the interquartile mean of all these scores, with each environment's seeds resampled apart.

    Agarwal et al. 2021, arXiv:2108.13264.
    """
    if min(map(len, by_env)) < 2 or sum(map(len, by_env)) < MIN_SEEDS:
        return math.nan, math.nan
    generator = np.random.default_rng(0)
    resamples = np.concatenate([generator.choice(scores, (RESAMPLES, len(scores))) for scores in by_env], axis=1)
    return _central(_middle_half(resamples).mean(axis=1))


def performance_profile(by_env: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """The share of seeds that score above each threshold, averaged over the environments."""
    return np.mean([(scores[:, None] > thresholds).mean(axis=0) for scores in by_env], axis=0)


def probability_of_improvement(scores: ArrayLike, others: ArrayLike) -> float:
    """The chance that a seed from `scores` beats one from `others`. A tie counts half."""
    wins = _wins(scores, others)
    return float(wins.mean()) if wins.size else math.nan


def improvement_interval(scores: ArrayLike, others: ArrayLike) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of that chance, each side being resampled by itself."""
    wins = _wins(scores, others)
    if min(wins.shape) < MIN_SEEDS:
        return math.nan, math.nan
    generator = np.random.default_rng(0)
    ours, theirs = (generator.multinomial(n, np.full(n, 1 / n), RESAMPLES) for n in wins.shape)
    return _central((ours @ wins * theirs).sum(axis=1) / wins.size)


def _share(part: float, strength: float) -> float:
    """A share of strength means nothing for a body that is no better than random."""
    return float(part / strength) if strength > 0 else math.nan


def _middle_half(values: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    n = values.shape[-1]
    return np.sort(values)[..., n // 4 : n - n // 4]


@cache
def _resampled_weights(n: int) -> np.ndarray:
    """(resamples, n): the weight of each of n sorted scores in each resample's interquartile mean."""
    ranks = _middle_half(np.random.default_rng(0).integers(n, size=(RESAMPLES, n)))
    cells = ranks + n * np.arange(RESAMPLES)[:, None]
    return np.bincount(cells.ravel(), minlength=RESAMPLES * n).reshape(RESAMPLES, n) / ranks.shape[1]


def _wins(scores: ArrayLike, others: ArrayLike) -> np.ndarray:
    return (1 + np.sign(np.subtract.outer(np.sort(np.asarray(scores, float)), np.sort(np.asarray(others, float))))) / 2


def _central(estimates: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(estimates, [0.025, 0.975])
    return float(low), float(high)
