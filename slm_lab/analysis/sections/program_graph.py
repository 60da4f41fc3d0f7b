"""The champion of a Tangled Program Graph run."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from slm_lab.analysis.page import Block, Plot, counted, first_of
from slm_lab.analysis.plots import COLORS, GREY, WIDTH
from slm_lab.analysis.run import Run
from slm_lab.space.rows import Columns
from slm_lab.storage.saved_run import session_path

MAX_TEAMS = 40
_TPG_KEY = "keep_registers"  # which the settings of a subclass have too
Point = tuple[float, float]


def program_graph(run: Run) -> Iterable[Block]:
    agents = [a for a in sorted({a for a, _ in run.pairs}) if _TPG_KEY in run.block("agent", a)["algorithm"]]
    if not agents:
        return
    saved = run.saved
    entry = saved.best_session(run.trial)
    if not any((session_path(run.path, run.trial, entry["session"]) / "checkpoint").glob("*.safetensors")):
        return
    policy = saved.policy(entry)
    for a in agents:
        champion = policy["agents"][a]["weights"]
        teams, learners = len(champion["team_starts"]) - 1, len(champion["actions"])
        caption = (
            f"The {policy['checkpoint']} champion of session {entry['session']}: {counted(teams, 'team')}, "
            f"{counted(learners, 'learner')} and {counted(len(champion['code']), 'live instruction')}. Circles are "
            "teams, from the root on the left. A line is a learner, and leads to a team or to a square: its action, "
            "by number, or blank where a program computes it."
        )
        yield Plot(f"program_graph_{a}", caption, partial(_draw, champion))
        yield from first_of(MAX_TEAMS, teams, "teams")


def _layout(champion: Columns) -> dict[int, tuple[Point, np.ndarray]]:
    """The place and the learners of each team that is drawn. Its column is its longest path from the root."""
    teams = np.split(champion["members"], champion["team_starts"][1:-1])
    depths = np.zeros(len(teams), int)
    for team in reversed(range(len(teams))):  # the root is the last, and a team points only at earlier ones
        targets = champion["targets"][teams[team]]
        np.maximum.at(depths, targets[targets >= 0], depths[team] + 1)
    shown = np.argsort(depths, kind="stable")[:MAX_TEAMS]
    layout = {}
    for depth in np.unique(depths[shown]):
        column = shown[depths[shown] == depth]
        for row, team in enumerate(column.tolist()):
            # Staggered, so that a line that skips a column misses the teams in it.
            layout[team] = (float(depth), row - (len(column) - 1) / 2 + 0.3 * (depth % 3 == 1)), teams[team]
    return layout


def _fan(count: int) -> np.ndarray:
    """Angles from straight up, above and below a team: its arrows come and go at the sides."""
    above, below = (np.linspace(-1, 1, half + 2)[1:-1] * 1.3 for half in (count - count // 2, count // 2))
    return np.concatenate([above, np.pi - below])


def _draw(champion: Columns) -> Figure:
    layout = _layout(champion)
    places = np.array([place for place, _ in layout.values()])
    low, high = places.min(0) - 0.55, places.max(0) + 0.55
    figure = Figure(figsize=(WIDTH, float(np.clip(1.4 * (high - low)[1], 2.6, 14))))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    inches = figure.get_size_inches() / (high - low)  # of a unit of each axis
    radius = min(0.8, 0.4 * inches.min())  # inches from a team to its actions
    size = min(13.0, 24 * radius)  # of a square, in points

    leaves, stems = [], []
    for place, learners in layout.values():
        targets = champion["targets"][learners]
        actions = np.sort(champion["actions"][learners[targets < 0]])
        for action, angle in zip(actions, _fan(len(actions)), strict=True):
            x, y = place + radius * np.array([np.sin(angle), np.cos(angle)]) / inches
            leaves.append((x, y))
            stems.append([place, (x, y)])
            if champion["choices"][0] > 1:
                axes.text(x, y, str(action), size=0.6 * size, ha="center", va="center_baseline", zorder=4)
        for target in layout.keys() & targets.tolist():
            arrow = {"arrowstyle": "-|>", "color": COLORS[0], "shrinkB": 0.8 * size, "connectionstyle": "arc3,rad=0.12"}
            axes.annotate("", layout[target][0], place, arrowprops=arrow, zorder=2)
    axes.add_collection(LineCollection(stems, colors=GREY, linewidths=0.7, zorder=1), autolim=False)
    xs, ys = np.array(leaves).T
    axes.scatter(xs, ys, s=size**2, c="white", marker="s", edgecolors=GREY, linewidths=0.7, zorder=3)
    axes.scatter(places[:, 0], places[:, 1], s=2 * size**2, c=[COLORS[1]] + [COLORS[0]] * (len(places) - 1), zorder=3)
    return figure
