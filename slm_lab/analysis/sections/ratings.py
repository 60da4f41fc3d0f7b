"""What `rate` has found: the ratings, the cross-play table, and the rating over training."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from slm_lab.analysis.page import BLANK, Block, Note, Plot, Table, clipped, number, span
from slm_lab.analysis.plots import COLORS, add_legend, draw_baseline, label_frames, panels


def ratings(*folders: Path) -> Iterator[Block]:
    """From the first of these folders that has them."""
    folder = next((folder for folder in folders if (folder / "ratings.csv").is_file()), None)
    if folder is None:
        return
    names = {"player": str, "opponent": str}
    rated, pairs = (pd.read_csv(folder / name, converters=names) for name in ("ratings.csv", "crossplay.csv"))
    rows = [
        [clipped(row["player"], 60), number(row["rating"]), span(row["low"], row["high"])]
        for row in rated.to_dict("records")
    ]
    yield Table(["Player", "Rating", "95% interval"], rows)
    yield Note(
        "Bradley–Terry ratings, with Random at 0. A lead of 400 means odds of 10 to 1. The last rate@RUN wrote them."
    )
    if len(history := rated.dropna(subset="frame").sort_values("frame")) > 1:
        yield Plot("ratings", "The rating of the agent's earlier selves, with its interval.", lambda: _draw(history))
    order = rated["player"].tolist()
    scores = pairs.pivot(index="player", columns="opponent", values="score").reindex(index=order, columns=order)
    cells = [
        [f"{place}. {clipped(name, 40)}", *(BLANK if pd.isna(score) else f"{score:.0%}" for score in row)]
        for place, (name, row) in enumerate(zip(order, scores.to_numpy(), strict=True), start=1)
    ]
    yield Table(["Player", *map(str, range(1, len(order) + 1))], cells)
    yield Note(
        "Each row's share of the points against each column. This table shows cycles, such as A beats B beats C "
        "beats A, which ratings hide."
    )


def _draw(history: pd.DataFrame) -> Figure:
    figure, [axes] = panels(["Rating over training"], 1, legend=1)
    axes.fill_between(history["frame"], history["low"], history["high"], color=COLORS[0], alpha=0.16, linewidth=0)
    axes.plot(history["frame"], history["rating"], "o-", color=COLORS[0], markersize=3.5)
    draw_baseline(axes, 0)
    label_frames(axes, "rating")
    add_legend(figure)
    return figure
