"""Ranking teams by their `scores`, [team, task]. Teams come oldest first, and the older wins a tie."""

import numpy as np


def rank(scores: np.ndarray, selection: str, rng: np.random.Generator) -> np.ndarray:
    """The teams, best first."""
    tasks = scores.shape[1]
    if tasks == 1 or not selection.startswith("lexicase"):
        return np.argsort(-fitness(scores, selection), kind="stable")
    if selection == "lexicase_static":
        return _lexical(scores, rng.permutation(tasks))
    left, ranking = np.arange(len(scores)), []
    while len(left):
        best = _lexical(scores[left], rng.permutation(tasks))[0]
        ranking.append(left[best])
        left = np.delete(left, best)
    return np.array(ranking)


def fitness(scores: np.ndarray, selection: str) -> np.ndarray:
    """One number for each team."""
    if scores.shape[1] == 1:
        return scores[:, 0]
    if selection == "pareto_dominate":
        return (scores[:, None] >= scores).all(2).sum(1) - 1
    if selection == "pareto_non_dominated":
        return -(scores[:, None] < scores).all(2).sum(1)
    # A task on which all tie is left out: as a constant it would hide the others from "min" or "max".
    scores = scores[:, np.ptp(scores, axis=0) > 0]
    if not scores.size:
        return np.zeros(len(scores))
    scaled = (scores - scores.min(0)) / np.ptp(scores, axis=0)
    return getattr(scaled, "mean" if selection == "average" else selection)(1)


def pick_champion(scores: np.ndarray, spread: np.ndarray, scorings: np.ndarray, enough: int, selection: str) -> int:
    """The best of the teams that were scored `enough` times, or most often, each less one standard error.

    `spread` is each team's sum of squared deviations from its score. The noise is pooled, as a lucky team shows none.
    """
    proven = scorings >= min(enough, scorings.max())
    noise = np.sqrt(spread[proven].sum(0) / max((scorings[proven] - 1).sum(), 1))
    cautious = scores - noise / np.sqrt(scorings)[:, None]
    # Pareto counts tie often, and lexicase orders are random, so neither names one team.
    merit = fitness(cautious, selection if selection in ("max", "average") else "min")
    return int(np.where(proven, merit, -np.inf).argmax())


def _lexical(scores: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    return np.lexsort(-scores.T[tasks[::-1]])
