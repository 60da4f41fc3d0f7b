"""The headline scores, and the metrics against random play."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from slm_lab.analysis.metrics import MIN_SEEDS, interquartile_interval, interquartile_mean
from slm_lab.analysis.page import Block, Note, Table, Tile, Tiles, clipped, counted, first_of, number, span
from slm_lab.analysis.run import Run, select
from slm_lab.analysis.sections import ecology
from slm_lab.analysis.tables import METRICS

MAX_PAIRS = 50
FEW_SEEDS = 4  # up to here, a bootstrap interval is about the range of the seeds
ENOUGH_SEEDS = 10
SCORE_COLUMNS = ["Seeds", "Return", "95% interval", "Range of seeds", "Random play"]


def scores(run: Run) -> Iterator[Block]:
    if (status := run.summary.get("status")) != "finished":
        state = {"running": "has not finished", "interrupted": "was interrupted"}.get(str(status), "failed")
        yield Note(f"This run {state}. {clipped(run.summary.get('error') or '', 2000)}", warning=True)
    if run.spans_environments:
        return
    if ecology.is_ecology(run):
        yield from ecology.scores(run)
        return
    pairs = run.pairs[:MAX_PAIRS]
    seeds = [len(run.scores(*pair)) for pair in pairs]
    if not any(seeds):
        yield Note("There is no score: nothing has been evaluated.")
        return
    if len(pairs) == 1:
        yield Tiles(_tiles(run, *pairs[0]))
    else:
        yield Table(["Agent and environment", *SCORE_COLUMNS], [[run.label(*p), *score_cells(run, *p)] for p in pairs])
        yield from first_of(MAX_PAIRS, len(run.pairs), "pairs of agent and environment")
    yield Note(_explanation(run, min(filter(None, seeds))))
    if failed := [f"s{entry['session']}" for entry in run.trial_sessions if entry not in run.headline]:
        yield Note(f"These sessions failed, and are left out of the scores: {clipped(', '.join(failed), 200)}.", True)
    if unfinished := sum(entry.get("status", "finished") != "finished" for entry in run.headline):
        total = counted(len(run.headline), "session")
        yield Note(f"{unfinished} of {total} did not finish. Each counts with its latest evaluation, if any.", True)


def score_cells(run: Run, *aeb: int) -> list[str]:
    """What goes under SCORE_COLUMNS."""
    by_seed = run.scores(*aeb)
    extent = (by_seed.min(), by_seed.max()) if len(by_seed) > 1 else (math.nan, math.nan)
    estimate = [number(interquartile_mean(by_seed)), span(*interquartile_interval(by_seed))]
    return [str(len(by_seed)), *estimate, span(*extent), number(run.random_return(*aeb))]


def seed_caution(seeds: int) -> str:
    if seeds < MIN_SEEDS:
        verb = "is" if seeds == 1 else "are"
        return f"{counted(seeds, 'seed')} {verb} too few for an interval: raise meta.max_session."
    if seeds <= FEW_SEEDS:
        return f"With only {seeds} seeds, an interval holds the true value much less often than 95% of the time."
    return f"With under {ENOUGH_SEEDS} seeds, bootstrap intervals tend to be too narrow." * (seeds < ENOUGH_SEEDS)


def metrics(run: Run, table: pd.DataFrame) -> Iterator[Block]:
    rows = run.in_headline(table)
    if rows.empty:
        return
    if rows["random_return"].isna().all():
        yield Note("Random play was not measured, so strength, efficiency, stability and consistency are left out.")
        return
    names = [*METRICS, "consistency"]
    cells = [[run.label(*p), *map(number, select(rows, *p)[names].mean())] for p in run.pairs[:MAX_PAIRS]]
    yield Table(["Agent and environment", *(name.replace("_", " ").capitalize() for name in names)], cells)
    yield Note(
        "Strength is the mean return above random play, over all evaluations. Efficiency is higher where strength came "
        "after fewer frames (sample) or optimiser steps (training). Stability is 1 where strength never fell, and "
        "consistency where the seeds agree. These are means over seeds and bodies; metrics.csv has each. A dash needs "
        "more seeds, more evaluations, or play that is better than random."
    )


def _tiles(run: Run, a: int, e: int) -> list[Tile]:
    seeds, score, interval, extent, random = score_cells(run, a, e)
    count = int(seeds)
    detail = f"95% interval {interval}" if count >= MIN_SEEDS else "no interval: too few seeds"
    tiles = [Tile(f"Return of {run.label(a, e)}", score, detail)]
    if math.isfinite(run.random_return(a, e)):
        tiles.append(Tile("Random play", random, "measured return"))
    if (best := _best_score(run)) is not None:
        tiles.append(Tile("Best checkpoint", number(best), "the policy that eval@ and load_policy use"))
    tiles.append(Tile("Seeds", seeds, f"returns from {extent}" if count > 1 else f"seed {run.headline[0]['seed']}"))
    frames, seconds = (np.mean([entry.get(key) or 0 for entry in run.headline]) for key in ("frames", "train_seconds"))
    return [*tiles, Tile("Frames a seed", number(float(frames)), f"{seconds:,.1f} s of training")] if frames else tiles


def _best_score(run: Run) -> float | None:
    """The score of the seeds' best policies, or None if every seed's best policy is its last."""
    kept = [entry for entry in run.headline if "best" in entry]
    differs = any(entry["best"]["frame"] != entry["frames"] for entry in kept)
    return interquartile_mean([entry["best"]["score"] for entry in kept]) if differs else None


def _explanation(run: Run, seeds: int) -> str:
    parts = ["The return is that of the latest evaluation" + ", as the interquartile mean across seeds" * (seeds > 1)]
    if (best := _best_score(run)) is not None:
        parts.append(f"The best checkpoint scored {number(best)}, which is a little high for being the best of many")
    if against := run.headline[0].get("against"):
        parts.append(f"Each side is scored against {', '.join(against)}, and not against the spec's other seats")
    if run.headline_scores.duplicated(["session", "a", "e"]).any():
        parts.append("An agent's bodies in one environment are averaged within each seed")
    if run.search and run.headline[0].get("confirmation"):
        parts.append(f"It is trial {run.trial}'s, on fresh seeds that had no part in finding the leaders")
    elif run.search:
        parts.append(f"It is trial {run.trial}'s, on the seeds that put it first, so it may be too high")
    return f"{'. '.join(parts)}. {seed_caution(seeds)}"
