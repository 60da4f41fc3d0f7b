"""The centroids with which a saved champion codes its screens."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from slm_lab.analysis.page import Block, Note, Plot, counted, first_of
from slm_lab.analysis.plots import WIDTH
from slm_lab.analysis.run import Run
from slm_lab.spec.errors import SpecError
from slm_lab.storage.saved_run import SavedRun

MAX_CENTROIDS = 150
COLUMNS = 10
TITLE_HEIGHT = 0.22  # inches


def dictionary(run: Run) -> Iterator[Block]:
    agents = [a for a in sorted({a for a, _ in run.pairs}) if run.block("agent", a)["algorithm"].get("compressor")]
    if not agents:
        return
    saved = SavedRun(run.path)
    try:
        entry = saved.best_session(run.trial)
        policy = saved.policy(entry, "last")
    except SpecError as error:
        yield Note(f"There is no dictionary to show: {error}")
        return
    for a in agents:
        centroids = policy["agents"][a]["weights"]["dictionary"]
        caption = f"The {counted(len(centroids), 'centroid')} of agent {a}'s last champion in session "
        caption += f"{entry['session']}, oldest first. Each is scaled to its own brightest pixel."
        yield Plot(f"dictionary_{a}", caption, partial(_draw, centroids[:MAX_CENTROIDS]))
        yield from first_of(MAX_CENTROIDS, len(centroids), "centroids")


def _draw(centroids: np.ndarray) -> Figure:
    """Each is drawn on the figure's one pair of axes, since making axes for each takes seconds."""
    width = WIDTH / COLUMNS
    height = 0.94 * width * float(np.clip(centroids.shape[1] / centroids.shape[2], 0.25, 4))
    total = math.ceil(len(centroids) / COLUMNS) * (height + TITLE_HEIGHT)
    figure = Figure(figsize=(WIDTH, total))
    axes = figure.add_axes((0, 0, 1, 1))
    for index, centroid in enumerate(centroids):
        row, column = divmod(index, COLUMNS)
        left, top = column * width, row * (height + TITLE_HEIGHT) + TITLE_HEIGHT
        extent = (left, left + 0.94 * width, top + height, top)
        axes.imshow(centroid, "gray", vmin=0, vmax=max(centroid.max(), 1), extent=extent, interpolation="nearest")
        axes.text(left, top - 0.04, str(index), fontsize=8)
    axes.set(xlim=(0, WIDTH), ylim=(total, 0), aspect="auto")
    axes.set_axis_off()
    return figure
