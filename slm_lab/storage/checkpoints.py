"""A session's resumable checkpoints.

A checkpoint is a JSON manifest, and parts: safetensors files that are named by their checksum, and never change. The
manifest is written last, so a checkpoint is whole or absent. Checkpoints share the parts that they have in common.
"""

import json
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from slm_lab.storage.archive import FORMAT, DamagedError, check_format, checksum, merge, split
from slm_lab.storage.files import flush_to_disk, write_atomically, writing
from slm_lab.storage.state import Ring

KEPT = 2
_SMALL = 2**18  # arrays of fewer bytes all go into one part
_PART_BYTES = 2**20, 2**25  # the least and the most for a piece of a larger one
# Beyond this much new data, a copy for the background would take too much memory, and training waits instead.
_MOST_COPIED = 2**30


class Checkpoints:
    """`save` returns once it has copied what is new, and a thread writes it. `wait` raises if that failed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.written = 0
        self._kept: dict[Path, set[str]] = {}  # the manifests that are known to be good, and their parts
        # Each ring's entry in the latest checkpoint, and its array: another may take its place in the tree.
        self._rings: dict[str, tuple[dict[str, Any], weakref.ref[np.ndarray]]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, state: Any, frame: int, flush: Sequence[Path] = (), beside: dict[str, bytes] | None = None) -> None:
        """The files in `flush` reach the disk before the manifest, and those `beside` it are written after it."""
        self.wait()
        small: dict[str, np.ndarray] = {}
        pieces: list[tuple[list[str], int, np.ndarray]] = []  # where each one's name is to go, and the piece
        rings = {}

        def keep(path: str, value: np.ndarray | Ring) -> dict[str, Any]:
            ring = value if isinstance(value, Ring) else None
            array = value.filled if isinstance(value, Ring) else value
            entry: dict[str, Any] = {"path": path} | (
                {"room": len(ring.array), "written": ring.written} if ring else {}
            )
            if array.nbytes < _SMALL:
                small[path] = np.array(array, order="C")
                return entry
            whole = ring.array if ring else array
            size = math.ceil(np.clip(whole.nbytes / 256, *_PART_BYTES) / whole[0].nbytes)
            entry |= {"shape": list(array.shape), "rows": size, "parts": [""] * math.ceil(len(array) / size)}
            before, same = self._rings.get(path, ({}, lambda: None))
            unchanged = _unchanged_parts(before, entry) if ring and same() is ring.array else {}
            for index in range(len(entry["parts"])):
                if index in unchanged:
                    entry["parts"][index] = unchanged[index]
                else:
                    pieces.append((entry["parts"], index, array[index * size : (index + 1) * size]))
            if ring:
                rings[path] = entry, weakref.ref(ring.array)
            return entry

        manifest = {"format": FORMAT, "frame": frame, "state": split(state, keep)}
        in_background = sum(piece.nbytes for _, _, piece in pieces) <= _MOST_COPIED
        if in_background:
            pieces = [(names, index, piece.copy()) for names, index, piece in pieces]
        self._pending = self._thread.submit(self._write, manifest, small, pieces, rings, flush, beside or {})
        if not in_background:
            self.wait()

    def wait(self, block: bool = True) -> None:
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()
            self.written += 1

    def close(self) -> None:
        self._thread.shutdown()

    def load(self, fall_back: bool = False) -> Any:
        """The latest state, or None if there is none. If it cannot be used, `fall_back` takes the one before."""
        damage = None
        for path in sorted(self.folder.glob("[0-9]*.json"), reverse=True):
            try:
                manifest, state = self._read(path)
            except DamagedError as error:
                damage = damage or error
                continue
            if damage and not fall_back:
                offer = f"The previous checkpoint, at frame {manifest['frame']:,}, is good"
                raise DamagedError(f"{damage} {offer}: add --checkpoint previous to resume from it.")
            return state
        if damage:
            raise DamagedError(f"{damage} There is no good checkpoint before it.")
        return None

    def _read(self, path: Path) -> tuple[dict[str, Any], Any]:
        try:
            manifest = json.loads(path.read_bytes())
        except ValueError:
            raise DamagedError(f"{path} is damaged: it is not JSON.") from None
        check_format(manifest, path)
        if manifest.pop("checksum", None) != checksum(json.dumps(manifest).encode()):
            raise DamagedError(f"{path} is damaged: its checksum is wrong.")
        small, rings = self._read_part(manifest["small"]), {}

        def fetch(entry: dict[str, Any]) -> np.ndarray | Ring:
            pieces = (
                (self._read_part(name)["array"] for name in entry["parts"])
                if "parts" in entry
                else iter([small[entry["path"]]])
            )
            first = next(pieces)
            if "parts" not in entry and "room" not in entry:
                return first.copy()
            array = np.zeros((entry.get("room") or entry["shape"][0], *first.shape[1:]), first.dtype)
            array[: len(first)] = first
            for index, piece in enumerate(pieces, start=1):
                array[index * len(first) : index * len(first) + len(piece)] = piece
            if "room" in entry and "parts" in entry:
                rings[entry["path"]] = entry, weakref.ref(array)
            return Ring(array, entry["written"]) if "room" in entry else array

        state = merge(manifest["state"], fetch)
        self._kept, self._rings = {path: _parts_of(manifest)}, rings
        return manifest, state

    def _read_part(self, name: str) -> dict[str, np.ndarray]:
        path = self._part_path(name)
        if not path.is_file():
            raise DamagedError(f"A checkpoint is damaged: {path} is missing.")
        data = path.read_bytes()
        if checksum(data) != name:
            raise DamagedError(f"{path} is damaged: its checksum is wrong.")
        return safetensors.numpy.load(data)

    def _write(
        self,
        manifest: dict[str, Any],
        small: dict[str, np.ndarray],
        pieces: list[tuple[list[str], int, np.ndarray]],
        rings: dict[str, Any],
        flush: Sequence[Path],
        beside: dict[str, bytes],
    ) -> None:
        known = set().union(*self._kept.values())
        for names, index, piece in pieces:
            names[index] = self._write_part({"array": np.ascontiguousarray(piece)}, known)
        manifest["small"] = self._write_part(small, known)
        manifest["checksum"] = checksum(json.dumps(manifest).encode())
        earlier = sorted(self.folder.glob("[0-9]*.json"))
        path = self.folder / f"{int(earlier[-1].stem) + 1 if earlier else 0:08d}.json"
        with writing(path):
            for other in (*flush, self.folder / "parts"):
                flush_to_disk(other)
            write_atomically(path, json.dumps(manifest).encode())
            flush_to_disk(self.folder)
            self._kept, self._rings = dict([*self._kept.items(), (path, _parts_of(manifest))][-KEPT:]), rings
            for name, data in beside.items():
                write_atomically(self.folder / name, data)
            needed = set(map(self._part_path, set().union(*self._kept.values())))
            for old in (*(set(earlier) - self._kept.keys()), *(set((self.folder / "parts").iterdir()) - needed)):
                old.unlink()

    def _write_part(self, arrays: dict[str, np.ndarray], known: set[str]) -> str:
        data = safetensors.numpy.save(arrays)
        name = checksum(data)
        if name not in known:
            write_atomically(self._part_path(name), data)
            known.add(name)
        return name

    def _part_path(self, name: str) -> Path:
        return self.folder / "parts" / f"{name}.safetensors"


def _unchanged_parts(before: dict[str, Any], now: dict[str, Any]) -> dict[int, str]:
    """The parts of a ring that no row has been written to since, by their number."""
    added = now["written"] - before["written"]
    if not 0 <= added < now["room"]:
        return {}
    touched = set(np.unique(np.arange(before["written"], now["written"]) % now["room"] // now["rows"]).tolist())
    return {index: name for index, name in enumerate(before["parts"]) if index not in touched}


def _parts_of(manifest: dict[str, Any]) -> set[str]:
    parts = {manifest["small"]}
    merge(manifest["state"], lambda entry: parts.update(entry.get("parts", ())))
    return parts
