"""A search: its trials, and each parameter's effect and importance."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from slm_lab.analysis.importance import MIN_TRIALS, Parameter, importances, read_parameter, variance_shares
from slm_lab.analysis.page import Block, Note, Plot, Table, Tile, Tiles, clipped, first_of, number
from slm_lab.analysis.plots import COLORS, GREY, MAX_PANELS, WIDTH, add_legend, panels
from slm_lab.analysis.run import Run

MAX_TRIALS = 200
MAX_TICKS = 12


def search(run: Run) -> Iterator[Block]:
    if not run.search or run.trials.empty:
        return
    trials, objective, direction = run.trials, run.search["objective"], run.search["direction"]
    states = ", ".join(f"{count} {state}" for state, count in trials["state"].value_counts().items())
    tiles = [Tile("Trials", str(len(trials)), states)]
    named = run.search.get("best_trial") is not None
    if run.spans_environments and named:
        leaders = ", ".join(map(str, run.saved.best_trials))
        tiles.insert(
            0, Tile("Best on all environments", number(run.search["best_value"]), f"normalised IQM of trials {leaders}")
        )
    leading = trials[trials["trial"] == run.trial].dropna(subset="value")
    for best in () if run.spans_environments else leading.to_dict("records"):
        leader = [Tile("Best trial" if named else "Leading trial", f"no. {run.trial}", f"to {direction} {objective}")]
        if np.isfinite(best["confirmed_value"]):
            leader.append(Tile("On fresh seeds", number(best["confirmed_value"]), f"mean {objective}"))
        tiles = [*leader, Tile("In the search", number(best["value"]), objective), *tiles]
    yield Tiles(tiles)
    if not named:
        yield Note("No winner has been named.", warning=True)

    names = _parameter_names(run)
    results = ["trial", "state", "value", "confirmed_value", "sessions", "frames"]
    columns = [
        *results[:4],
        *["normalized_score"] * run.spans_environments,
        *names,
        *results[4:],
        *["error"] * bool((trials["error"] != "").any()),
    ]
    rows = [[_cell(cell) for cell in row] for row in trials[columns][:MAX_TRIALS].to_numpy()]
    headings = [name if name in names else name.replace("_", " ").capitalize() for name in columns]
    yield Table(headings, rows, text_columns=[columns.index(name) for name in ("state", "error") if name in columns])
    yield from first_of(MAX_TRIALS, len(trials), "trials, best first; trials.csv has all")


def parameters(run: Run) -> Iterator[Block]:
    if not run.search or run.trials["value"].isna().all():
        return
    trials, objective, direction = run.trials, run.search["objective"], run.search["direction"]
    if run.spans_environments:  # a setting counts once, with its score over them all
        trials = trials[trials["trial"] % len(run.search["environments"]) == 0].reset_index(drop=True)
        trials = trials.assign(value=trials["normalized_score"])
        trials = trials.assign(
            state=trials["state"].mask(trials["value"].isna() & (trials["state"] == "complete"), "failed")
        )
        objective, direction = "normalised IQM", "maximize"
    logs = run.search.get("log_scale", [])
    names = [name for name in _parameter_names(run) if name not in run.search.get("env_parameters", ())]
    if not (searched := [read_parameter(trials[name], name in logs) for name in names]):
        return
    if shares := variance_shares(trials, searched):
        caption = (
            "Importance: the share of the variance across the grid that each parameter explains alone. The rest comes "
            "from their interactions and from noise."
        )
    elif shares := importances(trials, searched, direction):
        caption = (
            "Importance (PED-ANOVA): how far the best quarter of the trials differs from all of them in each "
            "parameter. Pruned and failed trials rank last. With a few dozen trials it is a rough guide."
        )
    if shares:
        yield Plot("importance", caption, lambda: _draw_importance(dict(list(shares.items())[:MAX_PANELS])))
    else:
        yield Note(
            f"Importance needs two parameters that vary, and {MIN_TRIALS} trials whose values are not all alike."
        )
    shown = sorted(searched, key=lambda parameter: -shares.get(parameter.name, 0))[: MAX_PANELS - 1]
    caption = (
        "Each trial's value against each parameter, and in the order of the search. A bar is the mean of the complete "
        "trials with that choice. Failed trials have no value, and are marked along the axis."
    )
    yield Plot("effects", caption, lambda: _draw_effects(trials, run.saved.best_trials[0], shown, objective))
    yield from first_of(len(shown), len(searched), "parameters")


def _parameter_names(run: Run) -> list[str]:
    return [name for name in (run.search or {}).get("parameters", []) if name in run.trials]


def _cell(value: str | float) -> str:
    """A sampled float is rounded; any other text stays as it is."""
    if not isinstance(value, str):
        return number(value)
    return number(float(value)) if re.fullmatch(r"-?\d+\.\d{8,}(e[-+]\d+)?", value) else clipped(value, 120)


def _draw_importance(shares: dict[str, float]) -> Figure:
    figure = Figure(figsize=(WIDTH, 0.2 + 0.3 * len(shares)))
    axes = figure.add_axes((0.36, 0.03, 0.58, 0.94))
    bars = axes.barh(range(len(shares)), list(shares.values()), height=0.62, color=COLORS[0])
    axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=4)
    axes.set_yticks(range(len(shares)), [clipped(name, 48) for name in shares], size=9, color="black")
    axes.set(xticks=[], ylim=(len(shares) - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)
    axes.grid(False)
    return figure


def _draw_effects(trials: pd.DataFrame, best: int, searched: Sequence[Parameter], objective: str) -> Figure:
    shown = [*searched, Parameter("trial", trials["trial"], None, False)]
    figure, grid = panels([parameter.name for parameter in shown], 3, legend=1)
    for axes, parameter in zip(grid, shown, strict=True):
        places = parameter.values
        if parameter.levels:
            places = places + np.random.default_rng(0).uniform(-0.15, 0.15, len(places))  # so that ties show
            _draw_levels(
                axes, parameter.levels, trials["value"][trials["state"] == "complete"].groupby(parameter.values).mean()
            )
        elif parameter.log:
            axes.set_xscale("log")
            decades = np.log10(places.max() / places.min())
            ticks = LogLocator(subs=(1,) if decades > 2 else (1, 3), numticks=5) if decades > 1 else MaxNLocator(3)
            axes.xaxis.set(major_locator=ticks, minor_locator=NullLocator(), major_formatter="{x:g}")
        elif (places.dropna() % 1).any():
            axes.xaxis.set_major_locator(MaxNLocator(4))
        marks: dict[str, tuple[pd.Series, str, str, float]] = {
            "complete": (trials["state"] == "complete", "o", COLORS[0], 4.5),
            "pruned": (trials["state"] == "pruned", "v", GREY, 4.5),
            f"trial {best}": (trials["trial"] == best, "*", COLORS[1], 12),
        }
        for label, (chosen, marker, color, size) in marks.items():
            if chosen.any():
                values = trials["value"][chosen]
                axes.plot(places[chosen], values, marker, color=color, markersize=size, alpha=0.8, mew=0, gid=label)
        if len(failed := places[trials["state"] == "failed"]):
            floor = axes.get_xaxis_transform()
            axes.plot(failed, [0] * len(failed), "x", color="#c62f2f", transform=floor, clip_on=False, gid="failed")
        axes.set_ylabel(clipped(objective, 22))
    add_legend(figure)
    return figure


def _draw_levels(axes: Axes, levels: Sequence[str], means: pd.Series) -> None:
    places = range(0, len(levels), -(-len(levels) // MAX_TICKS))
    labels = [_cell(levels[place]) for place in places]
    if max(map(len, labels)) * len(labels) <= 40:
        axes.set_xticks(places, labels)
    else:
        axes.set_xticks(places, [clipped(label, 15) for label in labels], rotation=20, ha="right", size=7)
    axes.set_xlim(-0.5, len(levels) - 0.5)
    axes.hlines(means, means.index - 0.3, means.index + 0.3, color="black", linewidth=1.3)
