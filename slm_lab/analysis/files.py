"""The files of one report, which never take the place of the user's own."""

import json
from contextlib import suppress
from pathlib import Path

from slm_lab.spec.errors import SpecError
from slm_lab.storage.archive import checksum
from slm_lab.storage.files import write_atomically

_LIST = ".report_files.json"  # outside a run: the checksum of each file that a report has written there


class ReportFiles:
    """All are written together, once it is known that none would overwrite what no report has written."""

    def __init__(self, folder: Path, is_run: bool) -> None:
        self._folder, self._is_run = folder, is_run
        self._files: dict[str, bytes] = {}

    def add(self, name: str, data: bytes) -> None:
        self._files[name] = data

    def write(self) -> None:
        if not self._is_run:
            known: list[str] = []
            with suppress(OSError, ValueError):
                known = json.loads((self._folder / _LIST).read_bytes())
            for path in (self._folder / name for name in self._files):
                if path.is_dir() or (path.exists() and checksum(path.read_bytes()) not in known):
                    raise SpecError(
                        f"{path} was not written by a report, and is never overwritten. Choose another --out."
                    )
            write_atomically(
                self._folder / _LIST, json.dumps(sorted({*known, *map(checksum, self._files.values())})).encode()
            )
        for name, data in self._files.items():
            write_atomically(self._folder / name, data)
