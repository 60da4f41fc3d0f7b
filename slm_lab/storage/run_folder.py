"""A run's folder: claiming it, writing into it and reading it back."""

import csv
import io
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slm_lab.spec.errors import SpecError, show, suggest

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
TABLES = ("train", "eval", "episodes")


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class Table:
    """A CSV file that grows by blocks of rows. A missing value is an empty cell."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path, list(columns)
        write_atomically(path, _csv([self.columns]))

    def append(self, block: Mapping[str, np.ndarray]) -> None:
        """Add rows, given as equally long columns. A new column is left empty in the earlier rows."""
        if new := [name for name in block if name not in self.columns]:
            self.columns += new
            with self.path.open(newline="", encoding="utf-8") as file:
                earlier = [row + [""] * len(new) for row in csv.reader(file)][1:]
            write_atomically(self.path, _csv([self.columns, *earlier]))
        empty = [""] * len(next(iter(block.values())))
        cells = [
            [value if value == value else "" for value in block[name].tolist()] if name in block else empty
            for name in self.columns
        ]
        with self.path.open("ab") as file:
            file.write(_csv(zip(*cells, strict=True)))


class RunFolder:
    """The folder of one run. It is claimed by writing the spec, which only one process can do."""

    def __init__(self, out: str | Path | None, name: str, spec: Mapping[str, Any]) -> None:
        self.path = self._fresh_default(name) if out is None else Path(out).expanduser()
        self.check_free(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "spec.json").open("xb") as file:
                file.write(_json({name: spec}))
        except OSError as error:
            raise SpecError(f"cannot write to {self.path}: {error.strerror}. Choose another --out.") from None

    @staticmethod
    def check_free(path: Path) -> None:
        """Refuse a folder in which a run would overwrite something."""
        written = ("spec.json", "summary.json", "curves.csv", "graph", "t0", "dev.gif")
        if taken := [name for name in written if (path / name).exists()]:
            raise SpecError(f"{path} already has a {taken[0]}, and a run is never overwritten. Choose another --out.")

    @staticmethod
    def _fresh_default(name: str) -> Path:
        stem = re.sub(r"[^\w-]+", "_", name)[:50] + time.strftime("_%Y_%m_%d_%H%M%S")
        for attempt in count(1):
            path = Path("data") / (stem if attempt == 1 else f"{stem}_{attempt}")
            try:
                path.mkdir(parents=True)
            except OSError as error:
                if not path.exists():
                    raise SpecError(f"cannot write to {path}: {error.strerror}. Choose a folder with --out.") from None
            else:
                break
        return path

    def session_path(self, trial: int, session: int) -> Path:
        return self.path / f"t{trial}" / f"s{session}"

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.path / "summary.json", _json(summary))


def load_run(
    run: str | Path, table: str = "eval", trial: int = 0, session: int = 0
) -> "dict[tuple[int, ...], pd.DataFrame]":
    """One session's `train`, `eval` or `episodes` table from disk, as a DataFrame for each body's (a, e, b)."""
    import pandas as pd

    if table not in TABLES:
        raise SpecError(f"no table named {show(table)}. {suggest(table, TABLES)}")
    path = Path(run).expanduser() / f"t{trial}" / f"s{session}" / f"{table}.csv"
    if not path.is_file():
        raise SpecError(f"{run} is not a run with trial {trial} and session {session}: there is no {path}")
    rows = pd.read_csv(path)
    bodies: Any = rows.groupby(["a", "e", "b"])
    return {tuple(map(int, aeb)): frame.reset_index(drop=True) for aeb, frame in bodies}
