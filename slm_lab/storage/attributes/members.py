"""Reading and setting what any object or container holds."""

import inspect
import sys
from collections import deque
from collections.abc import Callable
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from slm_lab.spec.values import GENERATORS, generator_state, is_record, is_tensor, set_generator_state

Key = str | int
Path = tuple[Key, ...]


class NoPlaceError(Exception):
    """The attribute has no value that can be loaded, or the object that held it is not there."""


def members_of(holder: Any) -> dict[Any, Any] | None:
    """What an object or a container holds, by name or index. It is None for one that must not be looked into."""
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder))
    if isinstance(holder, dict):
        return {_name_of(key): item for key, item in holder.items()} if all(map(_has_name, holder)) else None
    # The standard library's objects are files, sockets, threads and the like, which belong to one process.
    if not is_record(holder) and type(holder).__module__.partition(".")[0] in sys.stdlib_module_names:
        return None
    if slots := [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]:
        named = {name: getattr(holder, name) for name in slots if not name.startswith("__") and hasattr(holder, name)}
        return named | getattr(holder, "__dict__", {})
    return getattr(holder, "__dict__", None) or None


def _has_name(key: Any) -> bool:
    """Whether a dict's key is spelled the same in every process."""
    if isinstance(key, tuple):
        return all(map(_has_name, key))
    return key is None or isinstance(key, str | int | float | Enum | np.generic)


def _name_of(key: Any) -> Key:
    return key if type(key) in (str, int) else f"[{key!r}]"


class StateMethods(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


class View:
    """How to look into one kind of component. This one is for environments."""

    def members(self, holder: Any) -> dict[Any, Any] | None:
        return members_of(holder)

    def is_component(self, holder: Any) -> bool:
        """Whether it is of the kind that users write, and not merely something that one of those holds."""
        return all(hasattr(type(holder), name) for name in ("step", "reset"))

    def is_taken_apart(self, value: Any) -> bool:
        """Whether plain data has to be saved member by member, since the members must keep their identity."""
        return False

    def state_methods(self, holder: Any) -> StateMethods | None:
        """The object's own methods for getting and setting its state, if it has them."""
        return users_state_methods(holder) if self.is_component(holder) else None


def users_state_methods(holder: Any) -> StateMethods | None:
    if not all(hasattr(type(holder), name) for name in ("get_state", "set_state")):
        return None
    try:
        inspect.signature(holder.get_state).bind()
        inspect.signature(holder.set_state).bind(None)
    except TypeError:
        return None
    return StateMethods(holder.get_state, holder.set_state)


class Finder:
    """Follows paths from `root`. It reads each holder once, so make a new one after changing what holds what."""

    def __init__(self, root: object, view: View) -> None:
        self._root, self._view = root, view
        self._members: dict[Path, dict[Any, Any]] = {}

    def find(self, path: Path) -> Any:
        if not path:
            return self._root
        if path[:-1] not in self._members:
            self._members[path[:-1]] = self._view.members(self.find(path[:-1])) or {}
        if path[-1] not in self._members[path[:-1]]:
            raise NoPlaceError
        return self._members[path[:-1]][path[-1]]

    def has(self, path: Path, value: Any) -> bool:
        try:
            return self.find(path) is value
        except NoPlaceError:
            return False

    def put(self, path: Path, value: Any) -> None:
        _assign(self.find(path[:-1]), path[-1], value)
        self._members.get(path[:-1], {})[path[-1]] = value


def _assign(holder: Any, key: Key, value: Any) -> None:
    try:
        if isinstance(holder, dict) and key not in holder and str(key).startswith("["):
            holder[{_name_of(known): known for known in holder}[key]] = value
        elif isinstance(holder, list | deque | dict):
            holder[key] = value  # type: ignore[index]
        elif hasattr(holder, "__dict__") and not inspect.ismemberdescriptor(getattr(type(holder), str(key), None)):
            vars(holder)[str(key)] = value
        else:
            object.__setattr__(holder, str(key), value)
    except (LookupError, TypeError, AttributeError):
        raise NoPlaceError from None


def keep_only(container: list[Any] | deque[Any] | dict[Any, Any], keys: list[Key]) -> None:
    """Remove a container's other members. Those of a sequence are at its end."""
    if isinstance(container, dict):
        wanted = set(keys)
        for key in [key for key in container if _name_of(key) not in wanted]:
            del container[key]
    while len(container) > len(keys):
        container.pop()  # type: ignore[call-overload]


def is_mutable(value: Any) -> bool:
    """Whether a piece of plain data can be changed in place."""
    if isinstance(value, (list, dict, set, deque, bytearray, np.ndarray, SimpleNamespace, *GENERATORS)):
        return True
    dataclass = getattr(type(value), "__dataclass_params__", None)
    return not dataclass.frozen if dataclass else is_tensor(value)


def fill(target: Any, value: Any) -> bool:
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
    elif type(target) is type(value) and is_mutable(target):
        for name, field in (members_of(value) or {}).items():
            _assign(target, name, field)
    else:
        return False
    return True
