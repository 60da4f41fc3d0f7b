"""A tree of arrays and plain values, as JSON and safetensors. Reading one runs no code."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from slm_lab.spec.errors import SpecError
from slm_lab.spec.values import decode, encode
from slm_lab.storage.files import write_atomically

FORMAT = 3
_ARRAY, _PAIRS = "$array", "$pairs"


class DamagedError(SpecError):
    """A file of a run cannot be used: it is damaged, or a later release wrote it."""


def check_format(document: Any, path: Path) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise DamagedError(f"{path} is damaged: it has no format version.")
    if version > FORMAT:
        raise DamagedError(f"{path} has the newer format {version}. This release reads {FORMAT}: upgrade the lab.")


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def split(tree: Any, keep: Callable[[str, Any], Any], path: str = "") -> Any:
    """The tree as JSON. In place of each array stands what `keep(path, array)` returns."""
    if isinstance(tree, dict) and not all(type(key) is str for key in tree):  # JSON would make strings of them
        return {_PAIRS: [[encode(key), split(value, keep, f"{path}/{key!r}")] for key, value in tree.items()]}
    if isinstance(tree, dict):
        return {key: split(value, keep, f"{path}/{key}") for key, value in tree.items()}
    if isinstance(tree, list):
        return [split(value, keep, f"{path}/{index}") for index, value in enumerate(tree)]
    return tree if isinstance(tree, bool | int | float | str | None) else {_ARRAY: keep(path, tree)}


def merge(document: Any, fetch: Callable[[Any], Any]) -> Any:
    """The reverse of `split`."""
    if isinstance(document, dict) and _PAIRS in document:
        return {decode(key): merge(value, fetch) for key, value in document[_PAIRS]}
    if isinstance(document, dict):
        return fetch(document[_ARRAY]) if _ARRAY in document else {k: merge(v, fetch) for k, v in document.items()}
    return [merge(value, fetch) for value in document] if isinstance(document, list) else document


def archive_bytes(tree: Any) -> bytes:
    """One safetensors file. Each array is named by its path, and the rest is JSON in the metadata."""
    arrays: dict[str, np.ndarray] = {}

    def keep(path: str, array: np.ndarray) -> str:
        arrays[path] = np.asarray(array, order="C")
        return path

    text = json.dumps({"format": FORMAT, "tree": split(tree, keep)})
    return safetensors.numpy.save(arrays, {"slm_lab": text, "checksum": _digest(text, arrays)})


def write_archive(path: Path, tree: Any) -> None:
    write_atomically(path, archive_bytes(tree))


def read_archive(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, arrays = file.metadata(), file.get_tensors()
        document = json.loads(metadata["slm_lab"])
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from None
    check_format(document, path)
    if metadata.get("checksum") != _digest(metadata["slm_lab"], arrays):
        raise DamagedError(f"{path} is damaged: its checksum is wrong.")
    return merge(document["tree"], arrays.__getitem__)


def _digest(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for _, array in sorted(arrays.items()):
        digest.update(array.tobytes())
    return digest.hexdigest()[:32]
