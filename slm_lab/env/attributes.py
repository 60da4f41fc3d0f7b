"""Saving and restoring the attributes of an environment, of its wrappers and of the objects that they hold.

Only what has changed since the first reset is saved. So data that a constructor loads is never written, and a handle
that it opens, such as a port or a client's id, is never replaced by that of an earlier process.
"""

import inspect
import json
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slm_lab.spec.values import (
    GENERATORS,
    Encoder,
    decode,
    encode,
    generator_state,
    is_record,
    is_tensor,
    set_generator_state,
)

Path = tuple[str | int, ...]
Digests = dict[tuple[Any, ...], int]  # of large arrays, by their place in memory, so that shared ones are read once

_MOST_OBJECTS = 20_000  # that are looked into, nearest first
_LARGE_BYTES = 2**20
_VALUE_MODULES = ("collections", "datetime", "decimal", "fractions", "numpy", "pathlib")
_USERS_STATE = "get_state()"  # stands in a path for what an object's own `get_state` gives


@dataclass(frozen=True)
class Snapshot:
    """The attributes that have changed, each as an entry with its checksums now and at first, and one of these keys.

    value       its encoded value, with `in_place` if the object is still the one from the first reset
    same_as     the path of another attribute that holds the very same object
    unsaved     true, where it could not be encoded

    It is `whole` if the environment holds nothing that could not be looked into, such as a native simulator.
    """

    entries: dict[Path, dict[str, Any]]
    blobs: list[np.ndarray]
    whole: bool

    def get_state(self) -> dict[str, Any]:
        text = json.dumps([[path, entry] for path, entry in self.entries.items()])
        return {"entries": np.frombuffer(text.encode(), np.uint8), "blobs": self.blobs, "whole": self.whole}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Snapshot":
        entries = {tuple(path): entry for path, entry in json.loads(state["entries"].tobytes())}
        return cls(entries, state["blobs"], state["whole"])

    def differences(self, other: "Snapshot") -> list[Path]:
        """The paths of this snapshot's attributes that the other has with another value."""
        return [
            path
            for path, entry in self.entries.items()
            if entry["digest"] != (other.entries[path]["digest"] if path in other.entries else entry["first_digest"])
        ]

    def only(self, paths: list[Path]) -> "Snapshot":
        return Snapshot({path: self.entries[path] for path in paths}, self.blobs, self.whole)

    def without_generators(self) -> "Snapshot":
        return self.only([path for path, entry in self.entries.items() if not entry.get("generator")])


def attribute_names(paths: list[Path]) -> str:
    """For a message: each attribute's own name, without the wrappers that lead to it."""
    names = sorted({".".join(map(str, path)).rpartition("env.")[2] for path in paths})
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class _Slot(NamedTuple):
    value: Any
    digest: int


class Attributes:
    """Follows the attributes under `root`. Make it just after the first reset."""

    def __init__(self, root: object, digests: Digests) -> None:
        self._root = root
        self._first, _ = _survey(root, digests)
        self._homes = {id(slot.value): path for path, slot in reversed(self._first.items()) if _is_mutable(slot.value)}
        self._changed: set[Path] = set()  # an attribute that goes back to its first value is still saved

    def snapshot(self, digests: Digests) -> Snapshot:
        slots, whole = _survey(self._root, digests)
        blobs: list[np.ndarray] = []
        entries: dict[Path, dict[str, Any]] = {}
        homes = {key: path for key, path in self._homes.items() if path in slots and id(slots[path].value) == key}
        for path, (value, digest) in slots.items():
            first = self._first.get(path)
            if first and first.digest == digest and path not in self._changed:
                continue
            self._changed.add(path)
            checksums = {"digest": digest, "first_digest": first.digest if first else None}
            if _is_mutable(value) and (home := homes.setdefault(id(value), path)) != path:
                entries[path] = {"same_as": home, **checksums}
            else:
                in_place = bool(first) and _is_mutable(value) and homes[id(value)] == self._homes.get(id(value))
                entries[path] = _entry(value, in_place and path[-1] != _USERS_STATE, blobs) | checksums
        return Snapshot(entries, blobs, whole and not any("unsaved" in entry for entry in entries.values()))

    def load(self, snapshot: Snapshot) -> list[Path]:
        """Give the attributes a snapshot's values. Returns the paths of those that could not be given theirs."""
        missed = []
        self._changed |= snapshot.entries.keys()
        # A shared object must be in its home before others point to it, and an object's own `set_state` goes last.
        for path in sorted(snapshot.entries, key=lambda p: (p[-1] == _USERS_STATE, "same_as" in snapshot.entries[p])):
            try:
                self._put(path, snapshot.entries[path], snapshot.blobs)
            except _NoPlaceError:
                missed.append(path)
        return missed

    def _put(self, path: Path, entry: dict[str, Any], blobs: list[np.ndarray]) -> None:
        if "unsaved" in entry:
            raise _NoPlaceError
        holder, key = self._find(path[:-1]), path[-1]
        value = self._find(tuple(entry["same_as"])) if "same_as" in entry else decode(entry["value"], blobs)
        if key == _USERS_STATE:
            holder.set_state(value)
        elif not (entry.get("in_place") and _fill(self._find(path), value)):
            _assign(holder, key, value)

    def _find(self, path: Path) -> Any:
        found: Any = self._root
        for key in path:
            inner = _members(found)
            if inner is None or key not in inner:
                raise _NoPlaceError
            found = inner[key]
        return found


class _NoPlaceError(Exception):
    """The attribute has no value that can be loaded, or the object that held it is not there."""


class _OpaqueError(Exception):
    """The value holds an object that is more than plain data."""


def _survey(root: object, digests: Digests) -> tuple[dict[Path, _Slot], bool]:
    """Each attribute that holds plain data, and whether all the others could be looked into."""
    slots: dict[Path, _Slot] = {}
    seen, whole = {id(root)}, True
    waiting: deque[tuple[Path, Any, bool]] = deque([((), root, False)])
    while waiting:
        path, holder, covered = waiting.popleft()  # it is covered if an object above it has a `get_state`
        for slot in _users_state(holder, digests):
            slots[(*path, _USERS_STATE)], covered = slot, True
        members = _members(holder) if len(seen) < _MOST_OBJECTS else None
        whole &= members is not None or covered
        for key, value in (members or {}).items():
            try:
                slots[(*path, key)] = _Slot(value, _digest(value, digests))
            except _OpaqueError:
                if id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(((*path, key), value, covered))
    return slots, whole


def _members(holder: Any) -> dict[Any, Any] | None:
    """What an object or a container holds, by name or index. It is None for one that must not be looked into."""
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder))
    if isinstance(holder, dict):
        return holder if all(type(key) in (str, int) for key in holder) else None
    # The standard library's objects are files, sockets, threads and the like, which belong to one process.
    if not is_record(holder) and type(holder).__module__.partition(".")[0] in sys.stdlib_module_names:
        return None
    if slots := [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]:
        named = {name: getattr(holder, name) for name in slots if not name.startswith("__") and hasattr(holder, name)}
        return named | getattr(holder, "__dict__", {})
    return getattr(holder, "__dict__", None) or None


def _assign(holder: Any, key: str | int, value: Any) -> None:
    try:
        if isinstance(holder, list | deque | dict):
            holder[key] = value  # type: ignore[index]
        elif hasattr(holder, "__dict__") and not inspect.ismemberdescriptor(getattr(type(holder), str(key), None)):
            vars(holder)[str(key)] = value
        else:
            object.__setattr__(holder, str(key), value)
    except (IndexError, TypeError, AttributeError):
        raise _NoPlaceError from None


def _users_state(holder: Any, digests: Digests) -> Iterator[_Slot]:
    """What an environment's or a wrapper's own `get_state` gives, if it has a `set_state` that takes that back."""
    kind = type(holder)
    if not all(hasattr(kind, name) for name in ("get_state", "set_state", "step", "reset")):
        return
    try:
        inspect.signature(holder.get_state).bind()
        inspect.signature(holder.set_state).bind(None)
    except TypeError:
        return
    try:
        state = holder.get_state()
        yield _Slot(state, _digest(state, {}))  # its arrays may be new each time, and lie where others lay
    except (_OpaqueError, NotImplementedError):
        return


def _is_mutable(value: Any) -> bool:
    return isinstance(value, (list, dict, set, deque, bytearray, np.ndarray, *GENERATORS)) or is_tensor(value)


def _entry(value: Any, in_place: bool, blobs: list[np.ndarray]) -> dict[str, Any]:
    if in_place:  # the object keeps its own type, which may be a subclass that cannot be encoded
        value = next((kind(value) for kind in (dict, list, set) if isinstance(value, kind)), value)
        value = np.asarray(value) if isinstance(value, np.ndarray) else value
    encoder = Encoder(blobs)
    encoded = encoder(value)
    if encoder.unrecorded:
        return {"unsaved": True}
    return {"value": encoded, "in_place": in_place, "generator": isinstance(value, GENERATORS)}


def _fill(target: Any, value: Any) -> bool:
    """Give an object new contents, so that whatever else refers to it sees them. Returns whether that could be done."""
    if isinstance(target, GENERATORS):
        set_generator_state(target, generator_state(value)[1])
    elif isinstance(target, np.ndarray) or is_tensor(target):
        array = target if isinstance(target, np.ndarray) else target.detach().numpy()
        if array.shape != value.shape or not array.flags.writeable:
            return False
        array[...] = value
    elif isinstance(target, dict):
        target.clear()
        for key, item in value.items():
            target[key] = item
    elif isinstance(target, set | list | deque | bytearray):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)
    else:
        return False
    return True


def _digest(value: Any, digests: Digests) -> int:
    if value is None or type(value) in (bool, int, float, str):
        return zlib.crc32(ascii(value).encode())
    try:
        return _Digester(digests).of(value)
    except (ValueError, RecursionError, TypeError, pickle.PicklingError):  # it holds itself, or cannot be read
        raise _OpaqueError from None


class _Digester(pickle.Pickler):
    """A checksum of plain data. Pickle is only the quickest way through containers: its output is never kept."""

    def __init__(self, digests: Digests) -> None:
        self._digests, self._checksum = digests, 0
        super().__init__(self, protocol=5)
        self.fast = True  # equal values give equal bytes, whichever of them are one object

    def of(self, value: Any) -> int:
        self.dump(encode(value) if isinstance(value, set | frozenset) else value)  # a set's order is the process's own
        return self._checksum

    def write(self, data: Any) -> None:
        self._checksum = zlib.crc32(data, self._checksum)

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, np.ndarray) or is_tensor(value):
            return str, (self._of_array(value if isinstance(value, np.ndarray) else value.detach().numpy()),)
        if isinstance(value, GENERATORS):
            return str, (generator_state(value),)
        if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
            return str, (getattr(value, "__qualname__", value.__name__),)
        package = type(value).__module__.partition(".")[0]
        if package == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "shape"):
            return str, (self._of_array(sys.modules["pandas"].util.hash_pandas_object(value).to_numpy(), False),)
        if is_record(value) or isinstance(value, complex | range | slice) or package in _VALUE_MODULES:
            return NotImplemented
        raise _OpaqueError

    def _of_array(self, array: np.ndarray, lasting: bool = True) -> Any:
        if array.dtype.hasobject:
            return array.shape, array.ravel().tolist()
        about = array.dtype.str, array.shape
        if array.nbytes < _LARGE_BYTES or not lasting:
            return about, zlib.crc32(array.tobytes())
        if isinstance(array, np.memmap):  # the file holds it, and may be larger than memory
            return about, array.offset
        place = array.ctypes.data, array.strides, *about
        if place not in self._digests:
            self._digests[place] = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return about, self._digests[place]
