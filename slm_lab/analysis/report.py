"""Writes a run's report, with its plots and tables."""

import base64
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jinja2
import pandas as pd

from slm_lab.analysis.cells import Grid
from slm_lab.analysis.files import ReportFiles
from slm_lab.analysis.page import Block, Plot
from slm_lab.analysis.paper import aggregate_table, comparison_table, latex_table
from slm_lab.analysis.plots import render
from slm_lab.analysis.run import Run
from slm_lab.analysis.sections import (
    comparison,
    ecology,
    environments,
    evolution,
    learning,
    provenance,
    ratings,
    scores,
    search,
    training,
)
from slm_lab.analysis.tables import curves_table, metrics_table

log = logging.getLogger(__name__)


def write_report(run: str | Path, others: Sequence[str | Path] = (), out: str | Path | None = None) -> Path:
    """Write a run's report, compare the run with any `others` in it, and return the path of `report.html`.

    The page goes into the run folder or into `out`, with `graph/`, `curves.csv` and `metrics.csv`. If a search or the
    `others` cover several environments, there are also `comparison.csv`, `comparison.tex` and `aggregate.csv`.

    A plot or section that fails is logged and left out. A folder that is not a run raises SpecError, and so does
    an `out` in which a file of the user's own would be overwritten.
    """
    subject, rivals, folder = Run(Path(run)), [Run(Path(path)) for path in others], Path(out or run)
    files = ReportFiles(folder, is_run=folder.exists() and folder.samefile(subject.path))
    metrics = pd.DataFrame(columns=["trial", "session"])
    with _optional("evaluation tables"):
        files.add("curves.csv", _as_csv(curves_table(subject)))
        metrics = metrics_table(subject)
        files.add("metrics.csv", _as_csv(metrics))

    grid = None
    with _optional("tables across environments"):
        grid = _grid_of(subject, rivals, files)

    contents: dict[str, Callable[[], Iterable[Block]]] = {
        "Caveats": lambda: provenance.remarks(subject, "caveats"),
        "Not learning": lambda: provenance.remarks(subject, "diagnoses"),
        "Scores": lambda: scores.scores(subject),
        "Across environments": lambda: environments.environments(grid) if grid else (),
        "Comparison": lambda: comparison.comparison(subject, rivals, is_all=grid is None),
        "Ratings": lambda: ratings.ratings(folder, subject.path),
        "Search": lambda: search.search(subject),
        "Parameters": lambda: search.parameters(subject),
        "Learning": lambda: learning.learning(subject),
        "Evolution": lambda: evolution.evolution(subject),
        "Metrics": lambda: scores.metrics(subject, metrics),
        "Bodies": lambda: learning.bodies(subject),
        "Population": lambda: ecology.population(subject, rivals),
        "Evolved rewards": lambda: ecology.rewards(subject, rivals),
        "Losses and schedules": lambda: training.training(subject),
        "Sessions": lambda: provenance.sessions(subject),
        "Spec": lambda: provenance.spec(subject),
    }
    # An ecology has no returns to show or compare.
    for title in (
        ("Comparison", "Learning", "Bodies") if ecology.is_ecology(subject) else ("Population", "Evolved rewards")
    ):
        del contents[title]
    # These show one trial, and a search that spans environments has no trial that speaks for it.
    for title in ("Comparison", "Learning", "Evolution", "Metrics", "Bodies", "Losses and schedules"):
        if subject.spans_environments:
            contents.pop(title, None)
    sections, images = {}, {}
    for title, section in contents.items():
        blocks: list[Block] = []
        with _optional(f"section {title!r}"):
            blocks.extend(section())
        for plot in (block for block in blocks if isinstance(block, Plot)):
            with _optional(f"plot {plot.name!r}"):
                images[plot.name] = _write_plot(files, plot)
        if kept := [block for block in blocks if not isinstance(block, Plot) or block.name in images]:
            sections[title] = kept

    loader = jinja2.PackageLoader("slm_lab.analysis", "")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters["kind"] = lambda block: type(block).__name__
    page = templates.get_template("report.html.jinja").render(run=subject, sections=sections, images=images)
    files.add("report.html", page.encode(errors="replace"))
    files.write()
    return folder / "report.html"


def _grid_of(subject: Run, rivals: list[Run], files: ReportFiles) -> Grid | None:
    """Where the runs span environments, it adds their tables to the files."""
    if not (rivals or subject.spans_environments) or len((grid := Grid([subject, *rivals])).envs) < 2:
        return None
    files.add("comparison.csv", _as_csv(comparison_table(grid)))
    files.add("aggregate.csv", _as_csv(aggregate_table(grid)))
    files.add("comparison.tex", latex_table(grid).encode())
    return grid


@contextmanager
def _optional(part: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # the results are safe, and one broken part must not cost the reader the rest
        log.warning("The report leaves out its %s, because of this error:", part, exc_info=True)


def _as_csv(table: pd.DataFrame) -> bytes:
    return table.to_csv(index=False, lineterminator="\n").encode()


def _write_plot(files: ReportFiles, plot: Plot) -> str:
    """Returns the PNG in base 64, for the page."""
    pictures = render(plot.draw)
    for suffix, data in pictures.items():
        files.add(f"graph/{plot.name}.{suffix}", data)
    return base64.b64encode(pictures["png"]).decode()
