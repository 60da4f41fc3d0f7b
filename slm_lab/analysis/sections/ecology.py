"""An ecology: its score, its population over time, and how its rewards evolve."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from slm_lab.analysis.page import BLANK, Block, Note, Plot, Table, Tile, Tiles, counted, first_of, number
from slm_lab.analysis.plots import COLORS, GREY, add_legend, label_frames, panels
from slm_lab.analysis.run import Entry, Run

MAX_SEEDS = 10
MAX_POINTS = 600
_VITALS = {
    "population": "Population",
    "food": "Food",
    "policy_score": "Policy score (lower is better)",
    "lifetime": "Lifetime, as a moving average",
    "generation": "Mean generation",
    "mature": "Mature creatures",
}
_PREFERENCES = {"eat_preference": "Eating, less not eating", "mate_preference": "Mating, less not mating"}
_MOVES = ("stay", "left", "right", "up", "down")
_DEEDS = {"_eat_mate": "eat and mate", "_eat": "eat", "_mate": "mate", "": "neither"}
_LAST_COLUMN = "reward_down"
Lines = Mapping[str, Sequence[pd.DataFrame]]  # each run's label, and the population.csv of each of its seeds


def is_ecology(run: Run) -> bool:
    """By one of its keys, so that a subclass counts too."""
    return "policy_score_mating_threshold" in run.block("env", 0)


def scores(run: Run) -> Iterator[Block]:
    entries = run.headline[:MAX_SEEDS]
    if not entries:
        return
    extinct = sum(bool(entry.get("extinct")) for entry in run.headline)
    if extinct:
        share = f" in {extinct} of {counted(len(run.headline), 'seed')}" * (len(run.headline) > 1)
        yield Note(f"Extinction: the population died out{share}. An extinct population has no score.", warning=True)
    among = "the seeds that survived" if extinct else counted(len(run.headline), "seed")
    titles = {"policy_score": "Policy score", "population": "Population", "generation": "Generation"}
    living = [entry for entry in run.headline if entry.get("policy_score") is not None]
    if living:
        means = {title: float(np.mean([entry[key] for entry in living])) for key, title in titles.items()}
        yield Tiles([Tile(title, number(mean), f"mean of {among}") for title, mean in means.items()])
    columns = ["Seed", "Outcome", *titles.values(), "Lives", "Eat preference: first", "Eat preference: last"]
    yield Table(columns, [_row(run, entry, [*titles, "lives"]) for entry in entries], text_columns=(0, 1))
    yield from first_of(MAX_SEEDS, len(run.headline), "seeds")
    yield Note(
        "The policy score is the KL divergence of a creature's policy from the one that its own reward favours, as an "
        "age-weighted mean over the living. The eat preference is their mean reward for the actions that eat, less "
        "that for the others."
    )


def population(run: Run, others: Sequence[Run]) -> Iterator[Block]:
    if lines := _lines(run, others):
        yield Plot("population", "A line for each seed. A cross marks an extinction.", lambda: _draw(lines, _VITALS, 3))
    if figures := _figures_of_rules(run):
        own = _lines(run, [])
        yield Plot("rules", "The figures of the world's own rules.", lambda: _draw(own, figures, 3))
    for other in (other for other in others if not is_ecology(other)):
        yield Note(f"{other.path.resolve().name} is not compared: it is not an ecology run.", warning=True)


def rewards(run: Run, others: Sequence[Run]) -> Iterator[Block]:
    if lines := _lines(run, others):
        caption = "The mean reward of the living for one kind of action, relative to the rest."
        yield Plot("preferences", caption, lambda: _draw(lines, _PREFERENCES, 2))
    if run.headline and len(rows := _census(run, run.headline[0])):
        caption = f"The mean reward of the living for each action, by its move, in seed {run.headline[0]['seed']}."
        yield Plot("rewards", caption, lambda: _draw_actions(rows))


def _figures_of_rules(run: Run) -> dict[str, str]:
    """They are the columns after the last of the world's own."""
    columns = list(map(str, _census(run, run.headline[0]))) if run.headline else []
    return {name: name for name in columns[columns.index(_LAST_COLUMN) + 1 :]} if _LAST_COLUMN in columns else {}


def _census(run: Run, entry: Entry) -> pd.DataFrame:
    rows = run.session_table(entry, "population")
    return rows.iloc[np.unique(np.linspace(0, len(rows) - 1, MAX_POINTS).round().astype(int))] if len(rows) else rows


def _row(run: Run, entry: Entry, keys: Sequence[str]) -> list[str]:
    outcome = f"{'extinct' if entry.get('extinct') else 'alive'} at frame {entry['frames']:,}"
    rows = _census(run, entry)
    known = rows["eat_preference"].dropna().tolist() if len(rows) else []
    figures = [*(entry.get(key) for key in keys), *((known[0], known[-1]) if known else (None, None))]
    return [str(entry["seed"]), outcome, *(BLANK if figure is None else number(figure) for figure in figures)]


def _lines(run: Run, others: Sequence[Run]) -> Lines:
    runs = [compared for compared in (run, *others) if is_ecology(compared)][: len(COLORS)]
    lines = {
        f"{position}. {compared.path.resolve().name}": [
            rows for entry in compared.headline[:MAX_SEEDS] if len(rows := _census(compared, entry))
        ]
        for position, compared in enumerate(runs, start=1)
    }
    return {label: seeds for label, seeds in lines.items() if seeds}


def _draw(lines: Lines, titles: Mapping[str, str], columns: int) -> Figure:
    figure, grid = panels(list(titles.values()), columns, legend=math.ceil(len(lines) / 3) * (len(lines) > 1))
    for axes, column in zip(grid, titles, strict=True):
        for color, (label, seeds) in zip(COLORS, lines.items(), strict=False):
            for rows in seeds:
                known, alone = rows.dropna(subset=column), len(seeds) == 1
                axes.plot(known["frame"], known[column], color=color, linewidth=1.5 if alone else 0.9, gid=label)
                if len(known) and not rows["population"].iloc[-1]:
                    axes.plot(known["frame"].iloc[-1], known[column].iloc[-1], "x", color=color, clip_on=False)
        if column in _PREFERENCES:
            axes.axhline(0, color=GREY, linewidth=0.8)
        elif column in _VITALS:
            axes.set_ylim(0, 1.05 * max(axes.get_ylim()[1], 1e-9))
        label_frames(axes)
    if len(lines) > 1:
        add_legend(figure, 3)
    return figure


def _draw_actions(rows: pd.DataFrame) -> Figure:
    figure, grid = panels(_MOVES, 3, legend=1)
    for axes, move in zip(grid, _MOVES, strict=True):
        axes.sharey(grid[0])
        for color, (suffix, label) in zip(COLORS, _DEEDS.items(), strict=False):
            axes.plot(rows["frame"], rows[f"reward_{move}{suffix}"], color=color, linewidth=1.3, gid=label)
    for axes in grid:
        label_frames(axes, "reward")
    add_legend(figure)
    return figure
