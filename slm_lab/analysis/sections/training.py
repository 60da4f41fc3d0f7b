"""Losses, schedules and whatever else training logged."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd
from matplotlib.figure import Figure

from slm_lab.analysis.curves import across_seeds
from slm_lab.analysis.page import Block, Note, Plot, clipped, first_of, number
from slm_lab.analysis.plots import COLORS, MAX_PANELS, add_legend, draw_curve, label_frames, panels
from slm_lab.analysis.run import BODY, Run, select

KEYS = ("trial", "session", "seed", "confirmation", *BODY, "frame")
LEFT_OUT = ("epi", "wall_t", "fps", "opt_step", "length", "total_reward", "total_reward_ma")
SHOWN_ELSEWHERE = ("generation", "fitness_min", "fitness_mean", "fitness_max")


def training(run: Run) -> Iterator[Block]:
    rows = run.headline_training
    counts = {name: rows[name].nunique() for name in rows.columns if name not in (*KEYS, *LEFT_OUT, *SHOWN_ELSEWHERE)}
    varying = sorted((name for name, count in counts.items() if count > 1), key=lambda name: "loss" not in name)
    if varying:
        lines = {run.label(*pair): select(rows, *pair) for pair in run.pairs[: len(COLORS)]}
        caption = "Means since the previous log point, and the current values of schedules."
        caption += " Lines are interquartile means across seeds, and bands their range." * (len(run.headline) > 1)
        yield Plot("training", caption, lambda: _draw(lines, varying[:MAX_PANELS]))
        yield from first_of(MAX_PANELS, len(varying), "columns of train.csv")
        yield from first_of(len(COLORS), len(run.pairs), "pairs of agent and environment")
    if constant := [f"{name} = {number(rows[name].max())}" for name, count in counts.items() if count == 1]:
        yield Note(f"Constant throughout: {clipped(', '.join(constant), 1000)}.")


def _draw(lines: Mapping[str, pd.DataFrame], columns: list[str]) -> Figure:
    figure, grid = panels(columns, 4, legend=math.ceil(len(lines) / 3) if len(lines) > 1 else 0)
    for axes, column in zip(grid, columns, strict=True):
        for color, (label, rows) in zip(COLORS, lines.items(), strict=False):
            if curve := across_seeds(rows, column):
                draw_curve(axes, curve, color, label, curve.extent(), linewidth=1.2, markersize=2)
        label_frames(axes)
    if len(lines) > 1:
        add_legend(figure, 3)
    return figure
