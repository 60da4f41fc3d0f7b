"""A grid of results as the files that a paper needs."""

import math
import re
from collections.abc import Container

import numpy as np
import pandas as pd

from slm_lab.analysis.cells import Grid
from slm_lab.analysis.metrics import interquartile_interval, interquartile_mean, stratified_interval
from slm_lab.analysis.page import number
from slm_lab.storage.files import as_text_cell, printable

_SPELLED_OUT = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def comparison_table(grid: Grid) -> pd.DataFrame:
    """A row for each setting and environment."""
    rows = []
    for setting in grid.settings:
        for env, scores in grid.scores[setting].items():
            source, (low, high) = grid.sources[setting][env][0], interquartile_interval(scores)
            algorithm = source.run.block("agent", (*source.pair, 0)[0], source.trial)["algorithm"]["name"]
            figures = {"seeds": len(scores), "iqm": interquartile_mean(scores), "low": low, "high": high}
            row = {"setting": setting, "env": env, "algorithm": algorithm} | figures
            rows.append(row | {"random_return": grid.random_returns[env]} | _without(source.keys, row))
    return pd.DataFrame(rows).map(as_text_cell)


def aggregate_table(grid: Grid) -> pd.DataFrame:
    """A row for each setting. One that lacks an environment has no aggregate."""
    rows = []
    for setting in grid.settings:
        by_env, cells = grid.normalized(setting), grid.scores[setting]
        low, high = stratified_interval(by_env) if by_env else (math.nan, math.nan)
        counts = {"environments": len(cells), "seeds": min(map(len, cells.values()))}
        row = {"setting": setting} | counts | {"normalized_iqm": grid.aggregate(setting), "low": low, "high": high}
        rows.append(row | _without(next(iter(grid.sources[setting].values()))[0].keys, row))
    return pd.DataFrame(rows).map(as_text_cell)


def estimates(grid: Grid, setting: str) -> list[tuple[float, float, float]]:
    """The interquartile mean and its interval in each environment, and then those of the aggregate."""
    cells = (grid.scores[setting].get(env, np.zeros(0)) for env in grid.envs)
    by_env = grid.normalized(setting)
    aggregate = (grid.aggregate(setting), *(stratified_interval(by_env) if by_env else (math.nan, math.nan)))
    return [*((interquartile_mean(scores), *interquartile_interval(scores)) for scores in cells), aggregate]


def latex_table(grid: Grid) -> str:
    """A `tabular` that needs no package."""
    header = [*map(_latex_text, ["Setting", *grid.envs, "Normalised IQM"])]
    rows = [
        [_latex_text(setting), *(_latex_estimate(*cell) for cell in estimates(grid, setting))]
        for setting in grid.settings
    ]
    first, *others = (" & ".join(row) + r" \\" for row in (header, *rows))
    return "\n".join(
        [
            "% Interquartile means across seeds, with 95% bootstrap intervals.",
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            *(r"\hline", first, r"\hline", *others, r"\hline", r"\end{tabular}", ""),
        ]
    )


def _without(keys: dict[str, str], row: Container[str]) -> dict[str, str]:
    return {key: value for key, value in keys.items() if key not in row}


def _latex_text(text: str) -> str:
    """The braces keep a leading `[` or `*` from being read as part of the line break before it."""
    escaped = re.sub(r"[\\~^<>|#$%&_{}]", lambda found: _SPELLED_OUT.get(found[0], f"\\{found[0]}"), printable(text))
    return f"{{{escaped}}}" if escaped.startswith(("[", "*")) else escaped


def _latex_estimate(middle: float, low: float, high: float) -> str:
    if not math.isfinite(middle):
        return "--"
    centre, *ends = (f"${number(value).replace(',', '{,}')}$" for value in (middle, low, high))
    return centre + (rf" {{\scriptsize [{', '.join(ends)}]}}" if math.isfinite(low) else "")
