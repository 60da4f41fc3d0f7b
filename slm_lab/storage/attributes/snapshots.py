"""Saving and restoring the attributes of a component, and of the objects that it holds.

Of an environment, only what has changed since the first reset is saved. So data that a constructor loads is never
written, and a handle that it opens, such as a port or a client's id, is never replaced by that of an earlier process.
"""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slm_lab.spec.values import GENERATORS, Encoder, decode
from slm_lab.storage.attributes.digests import Digests
from slm_lab.storage.attributes.members import Finder, NoPlaceError, Path, View, fill, is_mutable, keep_only, members_of
from slm_lab.storage.attributes.walk import KEYS, USERS_STATE, Walk


@dataclass(frozen=True)
class Snapshot:
    """The attributes that have changed, each as an entry with its checksums now and at first, and one of these keys.

    value       its encoded value, with `in_place` if the object is still the one from the first reset
    same_as     the path of another attribute that holds the very same object
    unsaved     true, where it could not be encoded

    `links` leads from each further place that holds an object to the first. `lost` names what cannot be saved at all.
    It is `whole` if the environment holds nothing that could not be looked into, such as a native simulator.
    """

    entries: dict[Path, dict[str, Any]]
    blobs: list[np.ndarray]
    whole: bool
    links: dict[Path, Path]
    lost: list[str]
    out_of_reach: Sequence[Path] = ()  # objects that cannot be looked into, or that a new component would lack

    def get_state(self) -> dict[str, Any]:
        text = json.dumps([list(self.entries.items()), list(self.links.items()), self.lost])
        return {"text": np.frombuffer(text.encode(), np.uint8), "blobs": self.blobs, "whole": self.whole}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Snapshot":
        entries, links, lost = json.loads(state["text"].tobytes())
        links = {tuple(path): tuple(home) for path, home in links}
        return cls({tuple(path): entry for path, entry in entries}, state["blobs"], state["whole"], links, lost)

    def differences(self, other: "Snapshot") -> list[Path]:
        """The paths of this snapshot's attributes that the other has with another value."""
        return [
            path
            for path, entry in self.entries.items()
            if entry["digest"] != (other.entries[path]["digest"] if path in other.entries else entry["first_digest"])
        ]

    def only(self, paths: list[Path]) -> "Snapshot":
        return replace(self, entries={path: self.entries[path] for path in paths})

    def without_generators(self) -> "Snapshot":
        return self.only([path for path, entry in self.entries.items() if not entry.get("generator")])


def attribute_names(paths: list[Path]) -> str:
    """For a message: each attribute's own name, without the wrappers that lead to it."""
    names = sorted({".".join(map(str, path)).rpartition("env.")[2].removesuffix(f".{KEYS}") for path in paths})
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class Attributes:
    """Follows the attributes under `root`. Make it once that is built, or for an environment after its first reset."""

    def __init__(self, root: object, digests: Digests, view: View | None = None) -> None:
        self._root, self._view = root, view or View()
        first = Walk(root, self._view, digests)
        self._first, self._first_links, self._object_homes = first.slots, first.links, first.homes
        self._shared_values, self._closed = first.shared_values(), first.closed
        self._homes = {id(slot.value): path for path, slot in reversed(self._first.items()) if is_mutable(slot.value)}
        self._changed: set[Path] = set()  # an attribute that goes back to its first value is still saved

    def snapshot(self, digests: Digests, with_unchanged: bool = False) -> Snapshot:
        walk = Walk(self._root, self._view, digests, self._object_homes)
        slots = walk.slots
        blobs: list[np.ndarray] = []
        entries: dict[Path, dict[str, Any]] = {}
        homes = {key: path for key, path in self._homes.items() if path in slots and id(slots[path].value) == key}
        for path, (value, digest) in slots.items():
            first = self._first.get(path)
            if first and first.digest == digest and path not in self._changed and not with_unchanged:
                continue
            self._changed.add(path)
            checksums = {"digest": digest.checksum, "first_digest": first.digest.checksum if first else None}
            if is_mutable(value) and (home := homes.setdefault(id(value), path)) != path:
                entries[path] = {"same_as": home, **checksums}
            elif digest.is_tangled:
                entries[path] = {"unsaved": True, **checksums}
            else:
                in_place = bool(first) and is_mutable(value) and homes[id(value)] == self._homes.get(id(value))
                entries[path] = _entry(value, in_place and path[-1] != USERS_STATE, blobs) | checksums
        links = {path: home for path, home in walk.links.items() if self._first_links.get(path) != home}
        shared = [name for name, now in walk.shared_values().items() if self._shared_values.get(name) != now]
        whole = not (walk.closed or any("unsaved" in entry for entry in entries.values()))
        lost = [*sorted(shared), *walk.unusable_states]
        later = set(walk.homes.values()) - set(self._object_homes.values())
        return Snapshot(entries, blobs, whole, links | walk.inner_links(set(entries)), lost, [*walk.closed, *later])

    def load(self, snapshot: Snapshot) -> list[Path]:
        """Give the attributes a snapshot's values. Returns the paths of those that could not be given theirs."""
        self._changed |= snapshot.entries.keys()
        entries = snapshot.entries
        values = [path for path, entry in entries.items() if path[-1] != USERS_STATE and "same_as" not in entry]
        states = [path for path in entries if path[-1] == USERS_STATE]
        links = {path: tuple(entries[path]["same_as"]) for path in entries.keys() - {*values, *states}}
        # A shared object must be in its home before others point to it, and an object's own `set_state` goes last.
        missed = self._put_all(snapshot, values) + self._link_all(links) + self._link_all(snapshot.links)
        return missed + self._put_all(snapshot, states)

    def _put_all(self, snapshot: Snapshot, paths: list[Path]) -> list[Path]:
        finder, missed = Finder(self._root, self._view), []
        for path in paths:
            try:
                self._put(finder, path, snapshot.entries[path], snapshot.blobs)
            except NoPlaceError:
                missed.append(path)
        return missed

    def _put(self, finder: Finder, path: Path, entry: dict[str, Any], blobs: list[np.ndarray]) -> None:
        if "unsaved" in entry:
            raise NoPlaceError
        value = finder.find(tuple(entry["same_as"])) if "same_as" in entry else decode(entry["value"], blobs)
        if path[-1] == USERS_STATE:
            if not (methods := self._view.state_methods(finder.find(path[:-1]))):
                raise NoPlaceError
            methods.set(value)
        elif path[-1] == KEYS:
            self._shrink(finder.find(path[:-1]), path[:-1], value)
        elif not (entry.get("in_place") and fill(finder.find(path), value)):
            finder.put(path, value)

    def _shrink(self, container: Any, path: Path, keys: list[Any]) -> None:
        """Leave a container of objects with only these keys. Native objects stay, for the environment to destroy."""
        if not isinstance(container, list | deque | dict):
            raise NoPlaceError
        if (members_of(container) or {}).keys() - set(keys):
            if any(closed[: len(path)] == path for closed in self._closed):
                raise NoPlaceError
            keep_only(container, keys)

    def _link_all(self, links: dict[Path, Path]) -> list[Path]:
        finder, missed = Finder(self._root, self._view), []
        for path, home in links.items():
            try:
                if not finder.has(path, value := finder.find(home)):
                    finder.put(path, value)
            except NoPlaceError:
                missed.append(path)
        return missed


def _entry(value: Any, in_place: bool, blobs: list[np.ndarray]) -> dict[str, Any]:
    if in_place:  # the object keeps its own type, which may be a subclass that cannot be encoded
        value = next((kind(value) for kind in (dict, list, set) if isinstance(value, kind)), value)
        value = np.asarray(value) if isinstance(value, np.ndarray) else value
    encoder = Encoder(blobs)
    encoded = encoder(value)
    if encoder.unrecorded:
        return {"unsaved": True}
    return {"value": encoded, "in_place": in_place, "generator": isinstance(value, GENERATORS)}
