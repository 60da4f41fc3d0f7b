"""A session's three tables: rows go to each body's log and to disk together."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.compute.compiler import Compiler
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.logs import EPISODE_COLUMNS, EVAL_COLUMNS, TRAIN_COLUMNS, GroupLog
from slm_lab.space.rows import Columns
from slm_lab.storage.run_folder import Table

log = logging.getLogger(__name__)


class Stopwatch:
    """Wall time, and the part of it spent training: all but compiling and whatever runs `aside`."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._started, self._aside = time.perf_counter(), 0.0
        self._stopped: float | None = None

    @property
    def wall(self) -> float:
        return (self._stopped or time.perf_counter()) - self._started

    @property
    def training(self) -> float:
        return self.wall - self._aside - self._compiler.seconds

    @contextmanager
    def aside(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._aside += time.perf_counter() - started

    def stop(self) -> None:
        self._stopped = time.perf_counter()


class Journal:
    """Writes `train.csv`, `eval.csv` and `episodes.csv`. Episodes are not kept in memory."""

    def __init__(self, path: Path, aeb_space: AEBSpace, algorithms: Sequence[Algorithm], watch: Stopwatch) -> None:
        self._logs, self._algorithms, self._watch = aeb_space.logs, algorithms, watch
        self._info_keys = list(dict.fromkeys(key for group in aeb_space.groups for key in group.info_keys))
        self._unseen = set(self._info_keys)
        self._train = Table(path / "train.csv", [*TRAIN_COLUMNS, *self._info_keys])
        self._eval = Table(path / "eval.csv", [*EVAL_COLUMNS, *self._info_keys])
        self._episodes = Table(path / "episodes.csv", [*EPISODE_COLUMNS, *self._info_keys])
        self._last_point = {own.group.e: (0, 0.0) for own in self._logs}  # frame and training seconds

    def write_episodes(self) -> None:
        for own in self._logs:
            if rows := own.take_episodes():
                self._episodes.append(rows)
                self._unseen -= {key for key in own.group.info_keys if not np.isnan(rows[key]).all()}

    def write_train(self, envs: Sequence[int]) -> None:
        """A log point for each body in these environments, unless it has one at this frame."""
        self.write_episodes()
        logs = [
            own
            for own in self._logs
            if own.group.e in envs and own.group.clock.frame > self._last_point[own.group.e][0]
        ]
        reports = {a: self._report(a) for a in dict.fromkeys(own.group.a for own in logs)}
        blank = dict.fromkeys([*self._train.columns, *(name for report in reports.values() for name in report)], np.nan)
        seconds = self._watch.training
        for own in logs:
            frame, (last_frame, last_seconds) = own.group.clock.frame, self._last_point[own.group.e]
            fps = round((frame - last_frame) / max(seconds - last_seconds, 1e-9), 1)
            self._write(
                self._train, own.add_train(blank | reports[own.group.a] | self._stamp(own, frame) | {"fps": fps})
            )
        self._last_point |= {own.group.e: (own.group.clock.frame, seconds) for own in logs}

    def write_eval(self, e: int, frame: int, results: Sequence[Columns]) -> None:
        blank = dict.fromkeys(self._info_keys, np.nan)
        for own, episodes in zip((own for own in self._logs if own.group.e == e), results, strict=True):
            self._write(self._eval, own.add_eval(episodes, blank | self._stamp(own, frame)))

    def warn_of_unseen_keys(self) -> None:
        if self._unseen and any(own.epi.any() for own in self._logs):
            log.warning("No training episode's info had these info_keys: %s.", ", ".join(sorted(self._unseen)))

    def _write(self, table: Table, block: Columns) -> None:
        table.append(block)
        for index in range(len(block["b"])) if log.isEnabledFor(logging.DEBUG) else ():
            cells = (f"{name} {column[index]:.6g}" for name, column in block.items() if not np.isnan(column[index]))
            log.debug("%s: %s", table.path.stem, ", ".join(cells))

    def _report(self, a: int) -> dict[str, float]:
        """Where an algorithm's statistic has the name of an info key, the statistic gives way."""
        report = self._algorithms[a].report()
        return {f"agent_{name}" if name in self._info_keys else name: value for name, value in report.items()}

    def _stamp(self, own: GroupLog, frame: int) -> dict[str, float]:
        return {"frame": frame, "opt_step": self._algorithms[own.group.a].updates, "wall_t": round(self._watch.wall, 3)}
