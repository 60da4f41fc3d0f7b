"""Progress on standard error: a live display on a terminal, and plain lines elsewhere."""

import logging
import threading
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slm_lab.experiment.session import Session
from slm_lab.space.body import Body

MAX_BODIES = 12
_PLAIN_SECONDS = 10.0
_COLUMNS = {
    "episodes": ("train", "epi", ",d"),
    "return": ("train", "total_reward_ma", ".1f"),
    "evaluation": ("eval", "total_reward", ".1f"),
    "loss": ("train", "loss", ".3g"),
    "frames/s": ("train", "fps", ",.0f"),
}


def _cells(body: Body) -> dict[str, str]:
    values = {title: (body.latest(table, column), form) for title, (table, column, form) in _COLUMNS.items()}
    return {title: "" if value is None else format(value, form) for title, (value, form) in values.items()}


class Display(logging.Handler):
    """Shows the lab's notices, and watches the current session from a thread, so that the loop does no drawing."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._verbose = verbose
        self._session: Session | None = None
        self._done = threading.Event()
        self._live: Live | None = None
        self._printer = threading.Thread(target=self._print_lines, daemon=True)

    def __enter__(self) -> Self:
        logger = logging.getLogger("slm_lab")
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG if self._verbose else logging.INFO)
        logger.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._live:
            self._live.stop()
        elif self._session:
            self._printer.join()
            self._print_line(self._session)
        logging.getLogger("slm_lab").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(self.format(record))

    def follow(self, session: Session) -> None:
        first, self._session = self._session is None, session
        if first and self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console, get_renderable=self._draw, refresh_per_second=3, redirect_stdout=False
            )
            self._live.start()
        elif first:
            self._printer.start()

    def _draw(self) -> RenderableType:
        assert self._session
        session = self._session
        bars = Table.grid(padding=(0, 2))
        for env in session.envs:
            frame, total = env.clock.frame, env.clock.max_frame
            bars.add_row(Text(env.settings.name), ProgressBar(total, frame, width=30), f"{frame:,} of {total:,} frames")
        table = Table("body", box=None, header_style="dim", pad_edge=False)
        for title in _COLUMNS:
            table.add_column(title, justify="right", min_width=8)
        bodies = session.aeb_space.bodies
        for body in bodies[:MAX_BODIES]:
            table.add_row(str(body.aeb), *_cells(body).values())
        if len(bodies) > MAX_BODIES:
            table.add_row(f"{len(bodies) - MAX_BODIES} more")
        return Group(Text(_title(session), style="bold"), bars, table)

    def _print_lines(self) -> None:
        while not self._done.wait(_PLAIN_SECONDS) and self._session:
            self._print_line(self._session)

    def _print_line(self, session: Session) -> None:
        for body in session.aeb_space.bodies[:MAX_BODIES]:
            clock = body.group.clock
            figures = "".join(f", {title} {cell}" for title, cell in _cells(body).items() if cell)
            self._console.print(
                f"{_title(session)}, body {body.aeb}: frame {clock.frame:,} of {clock.max_frame:,}{figures}"
            )


def _title(session: Session) -> str:
    count = session.meta.max_session
    return session.spec.name + (f", session {session.index}" if count > 1 else "")
