"""Settings across several environments: a panel and a column for each, and their aggregate."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from slm_lab.analysis.cells import Grid
from slm_lab.analysis.curves import across_seeds
from slm_lab.analysis.metrics import performance_profile
from slm_lab.analysis.page import Block, Note, Plot, Table, clipped, first_of, number, span
from slm_lab.analysis.paper import estimates
from slm_lab.analysis.plots import COLORS, MAX_PANELS, add_legend, draw_baseline, draw_curve, label_frames, panels
from slm_lab.analysis.sections.learning import ACROSS_SEEDS
from slm_lab.analysis.sections.scores import seed_caution

MAX_SETTINGS = 50


def environments(grid: Grid) -> Iterator[Block]:
    rows = [
        [clipped(setting, 120), *(_estimate(*cell) for cell in estimates(grid, setting))]
        for setting in grid.settings[:MAX_SETTINGS]
    ]
    if not all(math.isnan(value) for value in grid.random_returns.values()):
        rows.append(["Random play", *map(number, grid.random_returns.values()), ""])
    yield Table(["Setting", *grid.envs, "Normalised IQM"], rows)
    yield from first_of(MAX_SETTINGS, len(grid.settings), "settings; comparison.csv has all")
    seeds = min(len(scores) for row in grid.scores.values() for scores in row.values())
    yield Note(
        f"Each cell is the interquartile mean (IQM) across seeds of the last {grid.objective}, with its 95% interval. "
        "For the last column, each environment's scores are scaled from 0 to 1, between the worst and the best of all "
        "its seeds and random play. Its interval resamples the seeds of each environment apart. A setting needs a "
        f"score in every environment to have one. {seed_caution(seeds)}"
    )
    shown = grid.settings[: len(COLORS)]
    yield Plot("environments", ACROSS_SEEDS, lambda: _draw_curves(grid, shown))
    yield from first_of(MAX_PANELS, len(grid.envs), "environments")
    if whole := [setting for setting in shown if grid.normalized(setting)]:
        caption = "The normalised IQM with its interval, and the performance profile: the share of runs above a score."
        yield Plot("aggregate", caption, lambda: _draw_aggregate(grid, whole))
    yield from first_of(len(shown), len(grid.settings), "settings in the plots, best first")


def _estimate(middle: float, low: float, high: float) -> str:
    return number(middle) + f" ({span(low, high)})" * math.isfinite(low)


def _draw_curves(grid: Grid, settings: list[str]) -> Figure:
    figure, grid_of_axes = panels(grid.envs[:MAX_PANELS], 3, legend=math.ceil((len(settings) + 1) / 3))
    for axes, env in zip(grid_of_axes, grid.envs, strict=False):
        for color, setting in zip(COLORS, settings, strict=False):
            tables = [source.evaluations() for source in grid.sources[setting].get(env, ())]
            rows = pd.concat(tables or [pd.DataFrame()])
            if grid.objective in rows and (curve := across_seeds(rows, grid.objective, hold=True)):
                draw_curve(axes, curve, color, setting, curve.band())
        draw_baseline(axes, grid.random_returns[env])
        label_frames(axes, "return" if grid.objective == "total_reward" else clipped(grid.objective, 22))
    add_legend(figure, 3)
    return figure


def _draw_aggregate(grid: Grid, settings: list[str]) -> Figure:
    figure, (left, right) = panels(["Normalised IQM", "Performance profile"], 2, legend=math.ceil(len(settings) / 3))
    thresholds = np.linspace(0, 1, 201)
    for place, (color, setting) in enumerate(zip(COLORS, settings, strict=False)):
        middle, low, high = estimates(grid, setting)[-1]
        left.hlines(-place, low, high, color=color, alpha=0.35, linewidth=9)
        left.plot(middle, -place, "o", color=color)
        profile = performance_profile(grid.normalized(setting), thresholds)
        right.plot(thresholds, profile, color=color, gid=setting, drawstyle="steps-post", linewidth=1.8)
    left.set(yticks=[], ylim=(0.5 - len(settings), 0.5))
    right.set(ylim=(-0.02, 1.02), ylabel="share of runs")
    for axes in (left, right):
        axes.set(xlim=(-0.02, 1.02), xlabel="normalised score")
        axes.xaxis.set_major_locator(MaxNLocator(5))
    add_legend(figure, 3)
    return figure
