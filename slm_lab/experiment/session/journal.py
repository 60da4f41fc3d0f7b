"""A session's tables: rows go to each body's log and to disk together."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.experiment.session.parts import SessionParts
from slm_lab.space.logs import EPISODE_COLUMNS, EVAL_COLUMNS, TRAIN_COLUMNS, GroupLog
from slm_lab.space.rows import Columns
from slm_lab.storage.files import printable
from slm_lab.storage.state import restore
from slm_lab.storage.table import Table

log = logging.getLogger(__name__)


class Journal:
    """Writes `train.csv`, `eval.csv` and `episodes.csv`. Episodes and a driver's own tables are only on disk."""

    def __init__(
        self,
        path: Path,
        session: SessionParts,
        more_tables: Mapping[str, Sequence[str]],
        take_rows: Callable[[bool], Mapping[str, Columns]],
        recorded: dict[str, float],
    ) -> None:
        """`take_rows` gives the new rows of `more_tables`, and is told whether they are the last.

        What callbacks put into `recorded` is taken out at the next log point.
        """
        self._recorded = recorded
        self.listener: Callable[[str, Columns], None] | None = None  # is shown each block of train.csv and eval.csv
        aeb_space = session.aeb_space
        self._logs, self._algorithms, self._watch = aeb_space.logs, session.algorithms, session.watch
        self._info_keys = list(dict.fromkeys(key for group in aeb_space.groups for key in group.info_keys))
        self._unseen = set(self._info_keys)
        columns = {"train": TRAIN_COLUMNS, "eval": EVAL_COLUMNS, "episodes": EPISODE_COLUMNS}
        self._tables = {
            name: Table(path / f"{name}.csv", [*header, *self._info_keys]) for name, header in columns.items()
        }
        self._tables |= {name: Table(path / f"{name}.csv", header) for name, header in more_tables.items()}
        self._take_rows, self._is_closed = take_rows, False
        self.paths = [table.path for table in self._tables.values()]
        self._last_point = [[0, 0.0] for _ in range(aeb_space.shape[1])]  # each environment's frame and seconds
        self._board_path = path / "tensorboard" if session.meta.tensorboard else None
        self._board: Any = None

    def start(self) -> None:
        for table in self._tables.values():
            table.start()
        self._open_board()

    def close(self) -> None:
        if self._board:
            self._board.close()

    def get_state(self) -> dict[str, Any]:
        return {
            "tables": self._tables,
            "unseen": sorted(self._unseen),
            "last_point": self._last_point,
            "watch": self._watch,
            "recorded": self._recorded,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Cut the tables back to where they were, and read the bodies' logs from them."""
        import pandas as pd

        restore(self.get_state(), state)
        self._unseen = set(state["unseen"])
        self._open_board()
        for name in ("train", "eval"):
            rows = pd.read_csv(self._tables[name].path, keep_default_na=False, na_values="")
            columns = {str(key): column.to_numpy() for key, column in rows.items()}
            for group_log in self._logs:
                group_log.load(name, columns)
            if self._board and len(rows):
                self._board.add(name, columns)

    def write_episodes(self) -> None:
        for group_log in self._logs:
            if rows := group_log.take_episodes():
                self._tables["episodes"].append(rows)
                self._unseen -= group_log.given_keys

    def write_more_tables(self, closing: bool = False) -> None:
        """Only the first call that is `closing` adds the rows of a run's end."""
        for name, rows in () if self._is_closed else self._take_rows(closing).items():
            self._tables[name].append(rows)
        self._is_closed |= closing

    def write_scores(self, frame: int, occupants: Columns) -> None:
        for group_log in self._logs:
            scores = {name: column[group_log.group.slots] for name, column in occupants.items()}
            self._write("eval", group_log.add_scores(scores | self._stamp(group_log, frame)))

    def write_train(self, envs: Sequence[int]) -> None:
        """A log point for each body in these environments, unless it has one at this frame."""
        logs = [
            group_log
            for group_log in self._logs
            if group_log.group.e in envs and group_log.group.clock.frame > self._last_point[group_log.group.e][0]
        ]
        if not logs:
            return
        self.write_episodes()
        reports: dict[Any, dict[str, Any]] = {}
        for a in dict.fromkeys(group_log.group.a for group_log in logs):
            groups = [group_log.group for group_log in logs if group_log.group.a == a]
            reports |= dict(zip(groups, map(self._renamed, self._algorithms[a].reports(groups)), strict=True))
        reports = {group: report | self._recorded for group, report in reports.items()}
        self._recorded.clear()
        names = [*self._tables["train"].columns, *(name for report in reports.values() for name in report)]
        blank, seconds = dict.fromkeys(names, np.nan), self._watch.training
        for group_log in logs:
            frame, (last_frame, last_seconds) = group_log.group.clock.frame, self._last_point[group_log.group.e]
            fps = round((frame - last_frame) / max(seconds - last_seconds, 1e-9), 1)
            self._write(
                "train",
                group_log.add_train(blank | reports[group_log.group] | self._stamp(group_log, frame) | {"fps": fps}),
            )
        for group_log in logs:
            self._last_point[group_log.group.e] = [group_log.group.clock.frame, seconds]

    def write_eval(self, e: int, frame: int, episodes: Columns) -> None:
        blank = dict.fromkeys(self._info_keys, np.nan)
        for group_log in (candidate for candidate in self._logs if candidate.group.e == e):
            self._write("eval", group_log.add_eval(episodes, blank | self._stamp(group_log, frame)))

    def warn_of_unseen_keys(self) -> None:
        if self._unseen and any(group_log.epi.any() for group_log in self._logs):
            log.warning("No training episode's info had these info_keys: %s.", ", ".join(sorted(self._unseen)))

    def _open_board(self) -> None:
        if self._board_path:
            from slm_lab.analysis.tensorboard import Board

            shutil.rmtree(self._board_path, ignore_errors=True)  # it may have rows from after the checkpoint
            self._board = Board(self._board_path)

    def _write(self, table: str, block: Columns) -> None:
        self._tables[table].append(block)
        if self._board:
            self._board.add(table, block)
        if self.listener:
            self.listener(table, block)
        for index in range(len(block["b"])) if log.isEnabledFor(logging.DEBUG) else ():
            cells = (f"{name} {column[index]:.6g}" for name, column in block.items() if not np.isnan(column[index]))
            log.debug("%s: %s", table, ", ".join(cells))

    def _renamed(self, report: dict[str, Any]) -> dict[str, Any]:
        """Where an algorithm's statistic has the name of an info key, the statistic gives way."""
        named = {printable(str(name)): value for name, value in report.items()}
        return {f"agent_{name}" if name in self._info_keys else name: value for name, value in named.items()}

    def _stamp(self, group_log: GroupLog, frame: int) -> dict[str, Any]:
        steps = self._algorithms[group_log.group.a].updates_of(group_log.group)
        return {"frame": frame, "opt_step": steps, "wall_t": round(self._watch.wall, 3)}
