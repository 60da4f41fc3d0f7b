"""Learning curves: of each agent in each environment, and of single bodies."""

from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.figure import Figure

from slm_lab.analysis.curves import across_seeds
from slm_lab.analysis.metrics import MIN_SEEDS
from slm_lab.analysis.page import Block, Note, Plot, Table, first_of
from slm_lab.analysis.plots import COLORS, MAX_PANELS, add_legend, draw_baseline, draw_curve, label_frames, panels
from slm_lab.analysis.run import BODY, Run, select
from slm_lab.analysis.sections.scores import SCORE_COLUMNS, score_cells

MAX_SEED_LINES = 10
ACROSS_SEEDS = (
    f"Lines are interquartile means across seeds. A band is the 95% interval, or with under {MIN_SEEDS} seeds their "
    "range. A seed that ended early keeps its last value."
)


def learning(run: Run) -> Iterator[Block]:
    if run.headline_evaluations.empty and run.headline_training.empty:
        return
    titles: dict[tuple[int, ...], str] = {pair: run.label(*pair) for pair in run.pairs[:MAX_PANELS]}
    play = "draws from the policy" if run.trial_spec.get("meta", {}).get("eval_policy") == "sample" else "is greedy"
    caption = f"Evaluation {play}; training returns include exploration. " + ACROSS_SEEDS * (len(run.headline) > 1)
    yield Plot("learning_curve", caption, lambda: _draw(run, titles, 2 if len(titles) <= 4 else 3))
    yield from first_of(MAX_PANELS, len(run.pairs), "pairs of agent and environment")


def bodies(run: Run) -> Iterator[Block]:
    means = run.headline_scores.groupby(BODY)["eval_return"].mean()
    if len(means) <= len(run.pairs):
        return
    shown = list(means.index)
    if len(shown) > MAX_PANELS:
        ranked = means.sort_values(ascending=False, kind="stable").index[: max(means.count(), MAX_PANELS)]
        shown = list(ranked[np.linspace(0, len(ranked) - 1, MAX_PANELS).round().astype(int)])
        yield Note(f"{MAX_PANELS} of {len(means):,} bodies, at even steps from best to worst. metrics.csv has all.")
    titles = {aeb: " ".join([f"({', '.join(map(str, aeb))})", *run.seats(*aeb)]) for aeb in shown}
    yield Plot("bodies", "Each body, by its (a, e, b).", lambda: _draw(run, titles, 4))
    yield Table(["Body", *SCORE_COLUMNS], [[title, *score_cells(run, *aeb)] for aeb, title in titles.items()])


def _draw(run: Run, titles: Mapping[tuple[int, ...], str], max_columns: int) -> Figure:
    figure, grid = panels(list(titles.values()), max_columns, legend=1)
    for axes, aeb in zip(grid, titles, strict=True):
        if curve := across_seeds(select(run.headline_evaluations, *aeb), "total_reward", hold=True):
            draw_curve(axes, curve, COLORS[0], "evaluation", curve.band(), zorder=3)
            if 1 < len(curve.seeds) <= MAX_SEED_LINES and len(titles) <= 4:
                axes.plot(curve.frames, curve.seeds.T, color=COLORS[0], alpha=0.35, linewidth=0.6, gid="each seed")
        if curve := across_seeds(select(run.headline_training, *aeb), "total_reward_ma", hold=True):
            draw_curve(axes, curve, COLORS[1], "training, last 100 episodes", linewidth=1.3, markersize=2)
        draw_baseline(axes, run.random_return(*aeb))
        label_frames(axes, "return")
    for e in {aeb[1] for aeb in titles}:  # one scale for the panels of an environment
        of_env = [axes for axes, aeb in zip(grid, titles, strict=True) if aeb[1] == e and axes.lines]
        limits = [limit for axes in of_env for limit in axes.get_ylim()]
        for axes in of_env:
            axes.set_ylim(min(limits), max(limits))
    add_legend(figure)
    return figure
