"""Keeping a copy of a folder on a machine that does not share its disk."""

from pathlib import Path

from slm_lab.storage.files import write_atomically

Changes = dict[str, bytes | None]  # by relative path: the new contents, or None for a file that is gone


class Mirror:
    """Tells what has changed in a folder since it last looked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int, int]] = {}

    def changes(self) -> Changes:
        before = self._seen
        self.look()
        changed = {
            name: (self._folder / name).read_bytes() for name, stamp in self._seen.items() if before.get(name) != stamp
        }
        return {**changed, **dict.fromkeys(before.keys() - self._seen.keys())}

    def look(self) -> None:
        files = {path: path.stat() for path in self._folder.rglob("[!.]*") if path.is_file()}
        self._seen = {
            path.relative_to(self._folder).as_posix(): (stamp.st_ino, stamp.st_mtime_ns, stamp.st_size)
            for path, stamp in files.items()
        }


def apply_changes(folder: Path, changes: Changes) -> None:
    """Write a manifest after its parts, and delete it before them, so the copy always holds a whole checkpoint."""
    for name in sorted(
        changes, key=lambda name: (changes[name] is None, name.endswith(".json") != (changes[name] is None))
    ):
        if (data := changes[name]) is None:
            (folder / name).unlink(missing_ok=True)
        else:
            write_atomically(folder / name, data)
