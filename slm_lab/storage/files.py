"""Writing files so that a crash leaves the old one or the new one."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slm_lab.spec.errors import DiskError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a full disk, or any other refusal by the system, in one line."""
    try:
        yield
    except OSError as error:
        raise DiskError(f"cannot write {path}: {error.strerror or error}") from None


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """A reader sees the old file or the new one, never a part, even after a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # in a run from elsewhere it could be a link
            partial.write_bytes(data)
            flush_to_disk(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def file_stem(name: str) -> str:
    """A user's text as a part of a file's name."""
    nameable = name.encode(sys.getfilesystemencoding(), "replace").decode(sys.getfilesystemencoding())
    return re.sub(r"[^\w-]+", "_", nameable)[:50]


def printable(name: str) -> str:
    """A user's text as the name of a column, with any control character spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def as_text_cell(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe marks it as text."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", cell) else cell


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
