"""Finding all the plain data that a component holds, and which of its objects are held in several places."""

import sys
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from slm_lab.spec.values import is_record
from slm_lab.storage.attributes.digests import Digest, Digests, OpaqueError, digest_of
from slm_lab.storage.attributes.members import Finder, Path, View, is_mutable, members_of

USERS_STATE = "get_state()"  # stands in a path for what an object's own `get_state` gives
KEYS = "keys()"  # and this for the keys or indices of a container of objects

_MOST_OBJECTS = 20_000  # that are looked into, nearest first
_FRAMEWORKS = ("gymnasium", "pettingzoo", "slm_lab", "torch")


class Slot(NamedTuple):
    value: Any
    digest: Digest


class Walk:
    """`homes` says where an earlier walk found each object. One that is still there is read there again."""

    def __init__(self, root: object, view: View, digests: Digests, homes: dict[int, Path] | None = None) -> None:
        self.slots: dict[Path, Slot] = {}  # each attribute that holds plain data
        self.homes: dict[int, Path] = {id(root): ()}  # of all other objects, by their identity
        self.links: dict[Path, Path] = {}  # from each further place that holds one of those, to its home
        self.closed: list[Path] = []  # objects that could not be looked into, and that no `get_state` covers
        self.unusable_states: list[str] = []  # each `get_state` that gives more than plain data
        self._view, self._finder = view, Finder(root, view)
        self._digests, self._earlier_homes = digests, homes or {}
        self._classes: set[type] = set()
        self._waiting: deque[tuple[Path, Any, bool]] = deque([((), root, False)])
        while self._waiting:
            self._look_into(*self._waiting.popleft())

    def _look_into(self, path: Path, holder: Any, covered: bool) -> None:
        """It is `covered` if an object above it has a `get_state`."""
        if self._view.is_component(holder):
            self._classes.update(type(holder).__mro__)
        covered |= self._take_users_state(path, holder)
        members = self._view.members(holder) if len(self.homes) < _MOST_OBJECTS else None
        if members is None:
            self.closed += [] if covered else [path]
            return
        if isinstance(holder, list | deque | dict):
            self.slots[(*path, KEYS)] = Slot(list(members), digest_of(list(members), {}))
        for key, value in members.items():
            try:
                if self._view.is_taken_apart(value):
                    raise OpaqueError
                self.slots[(*path, key)] = Slot(value, digest_of(value, self._digests))
            except OpaqueError:
                self._place((*path, key), value, covered)

    def _place(self, path: Path, value: Any, covered: bool) -> None:
        home = self.homes.get(id(value), self._earlier_homes.get(id(value), path))
        if home != path and (id(value) in self.homes or self._finder.has(home, value)):
            self.links[path] = home
        else:
            self.homes[id(value)] = path
            self._waiting.append((path, value, covered))

    def _take_users_state(self, path: Path, holder: Any) -> bool:
        """Whether it has a `get_state` that gives plain data, and a `set_state` that takes that back."""
        if not (methods := self._view.state_methods(holder)):
            return False
        try:
            state = methods.get()
            self.slots[(*path, USERS_STATE)] = Slot(state, digest_of(state, {}))
        except OpaqueError:
            self.unusable_states.append(f"{type(holder).__name__}.get_state(), which gives more than plain data")
        except NotImplementedError:
            pass
        return (*path, USERS_STATE) in self.slots

    def shared_values(self) -> dict[str, int]:
        """A checksum of each value that all copies share: the attributes of its classes, and their modules' numbers."""
        found = {}
        for kind in self._classes:
            if kind.__module__.partition(".")[0] in (*_FRAMEWORKS, *sys.stdlib_module_names):
                continue
            # A script's own variables change for reasons that have nothing to do with the component.
            module = {} if kind.__module__ == "__main__" else getattr(sys.modules.get(kind.__module__), "__dict__", {})
            named = {
                f"{kind.__module__}.{name}": value for name, value in module.items() if type(value) in (int, float)
            }
            named |= {f"{kind.__name__}.{name}": value for name, value in vars(kind).items() if name[:2] != "__"}
            for name, value in named.items():
                with suppress(OpaqueError):
                    found[name] = digest_of(value, self._digests).checksum
        return found

    def inner_links(self, changed: set[Path]) -> dict[Path, Path]:
        """Like `links`, for lists, dicts and so on that lie inside a slot, where one of the two slots has changed."""
        waiting = deque((path, path, slot.value) for path, slot in self.slots.items() if path[-1] != USERS_STATE)
        homes = {id(value): (slot, path) for slot, path, value in reversed(waiting)}
        links, room = {}, _MOST_OBJECTS
        while waiting:
            slot, path, holder = waiting.popleft()
            if not (len(holder) <= room if isinstance(holder, list | tuple | deque | dict) else is_record(holder)):
                continue
            members = members_of(holder) or {}
            room -= len(members)
            for key, value in members.items():
                if type(value) in (int, float, str, bool) or not (is_mutable(value) or isinstance(value, tuple)):
                    continue
                home_slot, home = homes.setdefault(id(value), (slot, (*path, key)))
                if home == (*path, key):
                    waiting.append((slot, home, value))
                elif is_mutable(value) and is_mutable(holder) and changed & {slot, home_slot}:
                    links[(*path, key)] = home
        return links
