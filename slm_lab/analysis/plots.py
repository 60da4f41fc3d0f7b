"""The look of every plot, and the drawing that sections share."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from slm_lab.analysis.curves import Curve
from slm_lab.analysis.page import clipped

MAX_PANELS = 12
COLORS = ("#2563c9", "#e0701a", "#12936a", "#c2408f", "#7a55c7", "#a08500")
GREY = "#6b7585"
WIDTH = 10.5  # inches
STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a name may hold a dollar sign
    "font.size": 9,
    "text.color": "#1c2433",
    "axes.edgecolor": "#c5cbd6",
    "axes.labelcolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # fixed, since finding a place for the title measures every tick
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e9ecf1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "ytick.left": False,
    "legend.frameon": False,
}


def render(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """A figure's files by suffix, whatever the user's own matplotlib settings."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables have the name in full
        figure = draw()
        figure.savefig(png, format="png", dpi=140, pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def panels(titles: Sequence[str], max_columns: int, legend: int = 0) -> tuple[Figure, list[Axes]]:
    """A grid of titled axes, under room for `legend` rows. Margins are fixed: a layout engine doubles the time."""
    rows = math.ceil(len(titles) / max_columns)
    columns = math.ceil(len(titles) / rows)
    width, height = WIDTH / columns, {1: 3.7, 2: 2.9, 3: 2.2}.get(columns, 1.9)
    total = rows * height + 0.25 * legend
    figure = Figure(figsize=(WIDTH, total))
    grid = []
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        left, bottom = column * width + 0.7, (rows - 1 - row) * height + 0.48
        axes = figure.add_axes((left / WIDTH, bottom / total, (width - 0.88) / WIDTH, (height - 0.8) / total))
        axes.set_title(clipped(title, int(13 * (width - 0.7))))
        axes.yaxis.set_major_locator(MaxNLocator(6 if columns < 3 else 4, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_locator(MaxNLocator(8 if columns < 2 else 4, steps=[1, 2, 2.5, 5, 10], integer=True))
        axes.xaxis.set_label_coords(0.5, -0.27 / (height - 0.8))
        axes.yaxis.set_label_coords(-0.52 / (width - 0.88), 0.5)
        grid.append(axes)
    return figure, grid


def add_legend(figure: Figure, columns: int = 4) -> None:
    """One legend above all panels, with each label once."""
    lines = [line for axes in figure.axes for line in axes.lines if line.get_gid()]
    entries = {clipped(str(line.get_gid()), 130 // columns): line for line in lines}
    if entries:
        figure.legend(entries.values(), entries, loc="upper right", ncols=columns, borderaxespad=0.5)


def draw_curve(
    axes: Axes, curve: Curve, color: str, label: str, band: tuple[np.ndarray, np.ndarray] | None = None, **line: Any
) -> None:
    """The interquartile mean of the seeds. The label is kept as the line's id, where a leading `_` does not hide it."""
    if band is not None and len(curve.seeds) > 1:
        if len(curve.frames) > 1:
            axes.fill_between(curve.frames, *band, color=color, alpha=0.16, linewidth=0)
        else:
            axes.vlines(curve.frames, *band, color=color, alpha=0.3, linewidth=5)
    line = {"marker": "o" if len(curve.frames) <= 25 else "", "markersize": 3.5, "linewidth": 1.8} | line
    axes.plot(curve.frames, curve.centre(), color=color, gid=label, **line)


def draw_baseline(axes: Axes, random_return: float) -> None:
    if math.isfinite(random_return):
        axes.axhline(random_return, color=GREY, linewidth=1, linestyle=(0, (4, 3)), gid="random play")


def label_frames(axes: Axes, ylabel: str = "") -> None:
    """To be called after drawing, since it fixes the limits."""
    axes.set(xlabel="frame", ylabel=ylabel)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
