"""The learning curve."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

MAX_LINES = MAX_PANELS = 12


def plot_learning_curve(
    path: Path, title: str, panels: Mapping[tuple[int, int], str], train: pd.DataFrame, evaluation: pd.DataFrame
) -> None:
    """Draw a panel for each (a, e), with a line for each session and body. The tables have a `session` column."""
    shown = list(panels.items())[:MAX_PANELS]
    columns = min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(2 + 5 * columns, 0.5 + 3.8 * rows), layout="constrained")
        figure.suptitle(title)
        for position, ((a, e), name) in enumerate(shown, start=1):
            axes = figure.add_subplot(rows, columns, position, title=name, xlabel="frame", ylabel="return")
            _draw(axes, *(table[(table.a == a) & (table.e == e)] for table in (train, evaluation)))
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=110)


def _draw(axes: Axes, train: pd.DataFrame, evaluation: pd.DataFrame) -> None:
    lines: Sequence[tuple[int, int]] = sorted(set(zip(train.session, train.b, strict=True)))
    if len(lines) > MAX_LINES:
        scores = evaluation.groupby("frame").total_reward.agg(["mean", "min", "max"])
        axes.fill_between(scores.index, scores["min"], scores["max"], alpha=0.2, label=f"range of {len(lines)}")
        axes.plot(scores.index, scores["mean"], "o-", color="C0", markersize=4, label="evaluation, mean")
        train, lines = train.groupby("frame", as_index=False).total_reward_ma.mean().assign(session=0, b=0), [(0, 0)]
        evaluation = evaluation[:0]
    for index, (session, b) in enumerate(lines):
        trained, scored = (table[(table.session == session) & (table.b == b)] for table in (train, evaluation))
        label = "evaluation" if len(lines) == 1 else f"evaluation: session {session}, body {b}"
        training = "training, last 100 episodes" if index == len(lines) - 1 else None
        if len(scored):
            axes.plot(scored.frame, scored.total_reward, "o-", color=f"C{index}", markersize=4, label=label)
        axes.plot(trained.frame, trained.total_reward_ma, color=f"C{index}", alpha=0.4, linewidth=1.2, label=training)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    if lines:
        axes.legend(fontsize="small", frameon=False)
