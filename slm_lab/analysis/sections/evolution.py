"""Fitness by generation, and a picture of the champion."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from slm_lab.analysis.curves import across_seeds
from slm_lab.analysis.page import Block, Plot
from slm_lab.analysis.plots import COLORS, GREY, MAX_PANELS, add_legend, draw_curve, panels
from slm_lab.analysis.run import Run, select
from slm_lab.analysis.sections.dictionary import dictionary
from slm_lab.analysis.sections.program_graph import program_graph

_LINES = {"fitness_max": ("best", COLORS[0]), "fitness_mean": ("mean", COLORS[1]), "fitness_min": ("worst", GREY)}


def evolution(run: Run) -> Iterator[Block]:
    if "fitness_mean" in run.headline_training:
        caption = "The population's fitness in each generation."
        caption += " Lines are interquartile means across seeds, and bands their range." * (len(run.headline) > 1)
        yield Plot("fitness", caption, lambda: _draw(run))
        yield from program_graph(run)
        yield from dictionary(run)


def _draw(run: Run) -> Figure:
    rows = run.headline_training.dropna(subset="fitness_mean")
    pairs = [pair for pair in run.pairs if len(select(rows, *pair))][:MAX_PANELS]
    figure, grid = panels([run.label(*pair) for pair in pairs], 2 if len(pairs) <= 4 else 3, legend=1)
    for axes, pair in zip(grid, pairs, strict=True):
        of_pair = select(rows.assign(frame=rows["generation"]), *pair)
        for column, (label, color) in _LINES.items():
            if curve := across_seeds(of_pair, column):
                draw_curve(axes, curve, color, label, curve.extent(), linewidth=1.4, markersize=2)
        axes.set(xlabel="generation", ylabel="fitness")
    add_legend(figure)
    return figure
