"""Progress on standard error: a live display on a terminal or in a notebook, and plain lines elsewhere."""

import logging
import time
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slm_lab.cli.printing import describe_population
from slm_lab.experiment.runs.runner import Job, Update
from slm_lab.experiment.session.progress import FIGURES, BodyProgress, SessionProgress

_PLAIN_SECONDS, _NOTEBOOK_SECONDS = 10.0, 0.5
_MAX_SESSIONS = 8
_FORMATS = dict(zip(FIGURES, (",d", ".1f", ".1f", ".3g", ",.0f"), strict=True))


def _cells(body: BodyProgress) -> dict[str, str]:
    return {title: "" if value is None else format(value, _FORMATS[title]) for title, value in body.figures.items()}


def _name(body: BodyProgress) -> str:
    return f"{body.aeb} {body.seat}" if body.seat else str(body.aeb)


class Display(logging.Handler):
    """Shows the lab's notices and the progress of all running sessions, on a terminal or in a notebook.

    Use it as `with Display() as display: trial.run(display.watch)`. With `verbose`, it prints every logged row.
    A thread does the drawing, so training does not wait for it.
    """

    def __init__(self, verbose: bool = False) -> None:
        super().__init__()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._verbose = verbose
        self._running: dict[str, SessionProgress] = {}  # by title
        self._live: Live | None = None
        self._cell: Any = None  # the output that a notebook's progress is drawn in
        self._printed_at = time.monotonic()
        self._told: set[str] = set()

    def __enter__(self) -> Self:
        logger = logging.getLogger("slm_lab")
        self._before = logger.level, logger.propagate
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG if self._verbose else logging.INFO)
        logger.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
        logger = logging.getLogger("slm_lab")
        logger.removeHandler(self)
        level, logger.propagate = self._before
        logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if text not in self._told:  # every session gives the same warnings
            self._console.print(text)
        if record.levelno >= logging.WARNING:
            self._told.add(text)

    def watch(self, job: Job, update: Update) -> None:
        """Show a session's progress. Pass this method to `Trial.run` or `Experiment.run`."""
        title = job.title
        running = {
            running: progress
            for running, progress in self._running.items()
            if running != title or update.status == "running"
        }
        self._running = running | ({title: update.progress} if update.progress and update.status == "running" else {})
        if update.status != "running" and update.progress and not job.in_search:
            self._print_lines(title, update.progress)
        if self._console.is_jupyter:
            self._show_in_notebook(is_urgent=update.status != "running")
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            if not self._live:
                self._live = Live(
                    console=self._console,
                    get_renderable=self._draw,
                    refresh_per_second=3,
                    transient=True,
                    redirect_stdout=False,
                )
                self._live.start()
        elif time.monotonic() - self._printed_at >= _PLAIN_SECONDS:
            self._printed_at = time.monotonic()
            for shown, progress in self._running.items():
                self._print_lines(shown, progress)
                for text in progress.diagnoses:
                    self._console.print(f"{shown}: {text}")

    def _show_in_notebook(self, is_urgent: bool) -> None:
        """rich's own live display would need ipywidgets."""
        if self._cell and not is_urgent and time.monotonic() - self._printed_at < _NOTEBOOK_SECONDS:
            return
        from IPython.display import DisplayHandle

        self._printed_at, picture = time.monotonic(), Padding(self._draw(), 0)
        if self._cell:
            self._cell.update(picture)
        else:
            self._cell = DisplayHandle()
            self._cell.display(picture)

    def _draw(self) -> RenderableType:
        running = list(self._running.items())
        parts = [part for title, progress in running[:_MAX_SESSIONS] for part in _panel(title, progress)]
        return Group(
            *parts, *[Text(f"and {len(running) - _MAX_SESSIONS} more sessions")] * (len(running) > _MAX_SESSIONS)
        )

    def _print_lines(self, title: str, progress: SessionProgress) -> None:
        if progress.figures:
            _, spent, total, unit = progress.envs[0]
            self._console.print(f"{title}: {unit} {spent:,} of {total:,}, {describe_population(progress.figures)}")
        for body in progress.bodies:
            _, spent, total, unit = progress.envs[body.aeb[1]]
            figures = "".join(f", {name} {cell}" for name, cell in _cells(body).items() if cell)
            who = title if len(progress.bodies) == 1 else f"{title}, body {_name(body)}"
            self._console.print(f"{who}: {unit} {spent:,} of {total:,}{figures}")


def _panel(title: str, progress: SessionProgress) -> list[RenderableType]:
    bars = Table.grid(padding=(0, 2))
    for name, spent, total, unit in progress.envs:
        bars.add_row(Text(name), ProgressBar(total, spent, width=30), f"{spent:,} of {total:,} {unit}s")
    if progress.figures:
        return [Text(title, style="bold"), bars, Text(describe_population(progress.figures))]
    named = len(progress.bodies) > 1
    table = Table(*["body"] * named, box=None, header_style="dim", pad_edge=False)
    for name in FIGURES:
        table.add_column(name, justify="right", min_width=8)
    for body in progress.bodies:
        table.add_row(*[Text(_name(body))] * named, *_cells(body).values())
    if progress.more_bodies:
        table.add_row(f"{progress.more_bodies} more")
    return [Text(title, style="bold"), bars, table, *(Text(text, style="yellow") for text in progress.diagnoses)]
