"""A CSV file that grows by blocks of rows."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import as_csv, write_atomically, writing


class Table:
    """Call `start`, or `set_state` to go back to an earlier length. A missing value is an empty cell."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns, self.rows = path, list(columns), 0

    def start(self) -> None:
        write_atomically(self.path, as_csv([self.columns]))

    def append(self, block: Mapping[str, np.ndarray]) -> None:
        """Add rows, given as equally long columns. A new column is left empty in the earlier rows."""
        if new := [name for name in block if name not in self.columns]:
            self.set_state({"columns": self.columns + new, "rows": self.rows})
        empty = [""] * len(next(iter(block.values())))
        cells = [
            [value if value == value else "" for value in block[name].tolist()] if name in block else empty
            for name in self.columns
        ]
        data = as_csv(zip(*cells, strict=True))
        with writing(self.path), self.path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)  # so that a full disk leaves no part of a row
                raise
        self.rows += len(empty)

    def get_state(self) -> dict[str, Any]:
        return {"columns": self.columns, "rows": self.rows}

    def set_state(self, state: dict[str, Any]) -> None:
        """Keep only the first rows, with these columns."""
        write_atomically(self.path, as_csv(chain([state["columns"]], read_rows(self.path, **state))))
        self.columns, self.rows = state["columns"], state["rows"]


def read_rows(path: Path, columns: Sequence[str], rows: int) -> Iterator[list[str]]:
    """The first rows of a table, which must have that many. They come one by one, as a trace may have millions."""
    count = 0
    if rows and path.exists():
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = filter(None, csv.reader(file))
            header = next(lines, [])
            unchanged = header == columns
            for row in islice(lines, rows):
                if not unchanged or len(row) != len(header):
                    cells = dict(zip(header, row, strict=False))
                    row = [cells.get(name, "") for name in columns]
                if not row[0] and not count:
                    break
                count += 1
                yield row
    if count < rows:
        raise SpecError(f"{path} had {rows} rows at the checkpoint, and has been cut short or changed since")
