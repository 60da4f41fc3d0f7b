"""The Python values that a user's code may read in a step. A trace or compiled code would freeze them.

Before each of the user's functions first runs, the names in its code are looked up: in its globals, in the step's
modules, and in whatever those lead to. That finds all that the code can read by name, and sometimes more.
"""

import copy
import dis
import gc
import logging
import sys
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.compute.recording import UntraceableError
from slm_lab.compute.torch_internals import MODULE_ATTRIBUTES, tensor_tables
from slm_lab.spec.registry import is_users, is_users_module
from slm_lab.spec.settings import Settings
from slm_lab.spec.values import GENERATORS

_MOST_ENTRIES = 10_000  # of a container or an array, which is compared on every call
_ABSENT = object()
_SCALARS = (bool, int, float, str, bytes, type(None), np.generic, Enum)
_OPAQUE = (*_SCALARS, Tensor, Settings, FunctionType)  # nothing in them changes, or it is the step's input
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_UNFROZEN_METHODS = ("numpy", "tolist", "backward", "print", "breakpoint")
_UNFROZEN_MODULES = ("random", "numpy.random", "time", "datetime", "os", "secrets")
_UNFROZEN_OBJECTS = (*GENERATORS, Iterator, logging.Logger, torch.optim.Optimizer, torch.Generator)


def has_users_code(owner: nn.Module) -> bool:
    return any(is_users(type(module)) for module in owner.modules())


@dataclass
class _Value:
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], object]
    first: Any

    def __post_init__(self) -> None:
        self.fingerprint = _fingerprint(self.first)


class PythonValues:
    """Run the step once while `watching`. After that, `changed` says whether its recording still holds."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = owner
        self._codes: dict[CodeType, dict[str, Any]] = {}  # each that has run, with its globals
        self._places = {"settings": ""}  # the file and line at which each name first stands
        self._holders: dict[int, Any] = {id(module): module for module in owner.modules()}
        self._values: dict[Hashable, _Value] = {}
        self._contents: dict[int, tuple[Any, Any]] = {}  # each container, and a shallow copy of it
        self._scratch: list[_Value] = []  # attributes in which the step only keeps a tensor for itself
        self._tensors = [
            (table, name, tensor, tensor.data_ptr(), tensor.requires_grad)
            for module in owner.modules()
            if not type(module).__module__.startswith("slm_lab.compute.")  # an optimiser's own
            for table in (*tensor_tables(module), vars(module))
            for name, tensor in table.items()
            if isinstance(tensor, Tensor) and tensor.is_leaf
        ]
        self._children = [
            (module, name, child)
            for module in owner.modules()
            if is_users(type(module))
            for name, child in module.named_children()
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises UntraceableError if the code does what no recording could repeat."""
        tracer, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # a collection may run anybody's code, which is no part of the step
        sys.settrace(self._see_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            if collects:
                gc.enable()

    def refuse_changes(self) -> None:
        """Call it after the step has run. Only a tensor that nothing outside the step names may have been assigned."""
        named_outside = {name for code in self._methods() if code not in self._codes for name in code.co_names}
        for key, value in list(self._values.items()):
            if _fingerprint(now := value.get()) != value.fingerprint:
                if not isinstance(now, Tensor) or value.name in named_outside:
                    self._refuse("changes", value.name)
                self._scratch.append(self._values.pop(key))

    @property
    def has_scratch(self) -> bool:
        return bool(self._scratch)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards the values are as they were at first, so that recording a step leaves no mark."""
        try:
            yield
        finally:
            for value in (*self._values.values(), *self._scratch):
                if _fingerprint(value.get()) != value.fingerprint:
                    with suppress(AttributeError):  # it is a property
                        value.put(value.first)
            for container, contents in self._contents.values():
                if _fingerprint(container) != _fingerprint(contents):
                    _refill(container, contents)

    def changed(self) -> str | None:
        """The name and place of a value that is no longer as it was."""
        for value in self._values.values():
            if _fingerprint(value.get()) != value.fingerprint:
                return self._named(value.name)
        return self.replaced()

    def replaced(self) -> str | None:
        """The same for a tensor or a module that another has taken the place of."""
        for table, name, tensor, address, requires_grad in self._tensors:
            if table.get(name) is not tensor or tensor.data_ptr() != address or tensor.requires_grad != requires_grad:
                return self._named(name)
        for module, name, child in self._children:
            if getattr(module, name, None) is not child:
                return self._named(name)
        return None

    def checksums(self) -> dict[str, int]:
        """Of the values as they were at first, by name and place. They are the same in every process."""
        found: dict[str, int] = {}
        for value in self._values.values():
            name = self._named(value.name)
            found[name] = zlib.crc32(repr(value.fingerprint).encode(), found.get(name, 0))
        return found

    def of_another(self, owner: nn.Module) -> "PythonValues":
        """What the same code would read of another module of the same class."""
        other = PythonValues(owner)
        other._places = self._places
        for code, names in self._codes.items():
            other._take_code(code, names)
        other._look_up_names()
        scratch = {value.name for value in self._scratch}
        other._values = {key: value for key, value in other._values.items() if value.name not in scratch}
        return other

    def _see_call(self, frame: FrameType, event: str, _: object) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code is Tensor.__array__.__code__:
            raise UntraceableError("it hands a tensor to numpy")
        is_layer = module.startswith("torch.nn.") and code.co_name == "forward"  # a user may set its rate, say
        if code not in self._codes and (is_layer or is_users_module(module)):
            self._take_code(code, {} if is_layer else frame.f_globals)
            self._look_up_names()

    def _take_code(self, code: CodeType, global_names: dict[str, Any]) -> None:
        self._codes[code] = global_names
        for instruction in dis.get_instructions(code):
            name, line = instruction.argval, instruction.positions and instruction.positions.lineno
            if not (isinstance(name, str) and name.isidentifier()) or "FAST" in instruction.opname:
                continue
            if name.startswith("_") and not global_names:  # a layer's own cache
                continue
            if not self._places.get(name):
                self._places[name] = f"{Path(code.co_filename).name}, line {line}" if global_names else ""
            if global_names and name in _UNFROZEN_METHODS and name in code.co_names:
                self._refuse("calls", name)
            if "GLOBAL" in instruction.opname and name in global_names:
                get, put = partial(global_names.get, name), partial(global_names.__setitem__, name)
                self._watch((id(global_names), name), name, get, put)
        for method in self._functions():
            cells = zip(code.co_freevars, method.__closure__ or (), strict=True) if method.__code__ is code else ()
            for name, cell in cells:
                self._watch(id(cell), name, partial(_get, cell, "cell_contents"), partial(_put, cell, "cell_contents"))

    def _look_up_names(self) -> None:
        done: set[int] = set()
        while waiting := [holder for key, holder in self._holders.items() if key not in done]:
            for holder in waiting:
                done.add(id(holder))
                for name in list(self._places):
                    if self._may_have(holder, name):
                        self._watch((id(holder), name), name, partial(_get, holder, name), partial(_put, holder, name))

    def _may_have(self, holder: Any, name: str) -> bool:
        """A user's module may gain an attribute later. Its registered tensors are the step's inputs."""
        if name in MODULE_ATTRIBUTES or name.startswith("__"):
            return False
        if isinstance(holder, nn.Module) and name not in vars(holder) and not hasattr(type(holder), name):
            is_registered = isinstance(_get(holder, name), Tensor | nn.Module)
            return is_users(type(holder)) and not is_registered and name in self._assigned_names
        if name not in getattr(holder, "__dict__", ()) and not hasattr(type(holder), name):
            return False
        value = _get(holder, name)
        is_method = callable(value) and (holder is np or name not in getattr(holder, "__dict__", ()))
        return not (is_method or (isinstance(holder, nn.Module) and isinstance(value, Tensor)))

    @cached_property
    def _assigned_names(self) -> set[str]:
        instructions = [step for function in self._functions() for step in dis.get_instructions(function)]
        return {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}

    def _watch(self, key: Hashable, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        if key not in self._values:
            self._follow(name, value := get())
            if not isinstance(value, ModuleType | Tensor):
                self._values[key] = _Value(name, get, put, value)

    def _follow(self, name: str, value: Any) -> None:
        """Note what else can be read through a value."""
        source = getattr(value, "__self__", value) if callable(value) else value  # as in `from time import time`
        if isinstance(source, _UNFROZEN_OBJECTS) or (
            isinstance(source, ModuleType) and source.__name__ in _UNFROZEN_MODULES
        ):
            self._refuse("uses", name)
        if isinstance(value, (*_CONTAINERS, np.ndarray)):
            if (value.size if isinstance(value, np.ndarray) else len(value)) > _MOST_ENTRIES:
                self._refuse("reads the many entries of", name)
            if id(value) not in self._contents:
                self._contents[id(value)] = value, copy.copy(value)
                for item in (
                    () if isinstance(value, np.ndarray) else value.values() if isinstance(value, dict) else value
                ):
                    self._follow(name, item)
        elif isinstance(source, ModuleType):
            if source is np or is_users_module(source.__name__):
                self._holders[id(source)] = source
        elif is_users(source) if isinstance(source, type) else not isinstance(source, _OPAQUE):
            self._holders[id(source)] = source

    def _functions(self) -> list[FunctionType]:
        """The methods of the user's classes, in a fixed order."""
        kinds = dict.fromkeys(kind for module in self._owner.modules() for kind in type(module).__mro__)
        members = [member for kind in kinds if is_users(kind) for member in vars(kind).values()]
        functions = [member.fget if isinstance(member, property) else member for member in members]
        return [function for function in functions if isinstance(function, FunctionType)]

    def _methods(self) -> list[CodeType]:
        return [function.__code__ for function in self._functions() if function.__name__ != "__init__"]

    def _named(self, name: str) -> str:
        return f"{name} ({place})" if (place := self._places.get(name)) else name

    def _refuse(self, verb: str, name: str) -> NoReturn:
        raise UntraceableError(f"it {verb} {self._named(name)}", is_located=True)


class _Identity:
    """Equal only for the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __repr__(self) -> str:
        return str(getattr(self.value, "__name__", type(self.value).__name__))


def _fingerprint(value: Any) -> object:
    if isinstance(value, _SCALARS):
        return value if value == value else "nan"
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, _fingerprint(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_fingerprint(item) for item in value] if isinstance(value, _CONTAINERS) else _Identity(value)


def _get(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name)
    except Exception:  # a property that the step does not read may fail in any way
        return _ABSENT


def _put(holder: object, name: str, value: object) -> None:
    if value is _ABSENT:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
    else:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)
