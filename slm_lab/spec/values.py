"""Python values as JSON, and back as the same types. Reading one imports nothing and runs no code.

What JSON lacks becomes an object with one tag, as in `{"$tuple": [4, 4]}`.
"""

import base64
import dataclasses
import datetime
import math
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import reduce
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from slm_lab.spec.errors import SpecError, show

_LISTED_ENTRIES = 1000  # a larger array is written as its bytes
_COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}
_DEFAULT_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, deque)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# For each type that one string or list describes: its tag, how to write it and how to read it.
_SIMPLE: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: ("$float", repr, float),
    complex: ("$complex", repr, complex),
    Decimal: ("$decimal", str, Decimal),
    Fraction: ("$fraction", str, Fraction),
    bytes: ("$bytes", bytes.hex, bytes.fromhex),
    bytearray: ("$bytearray", bytearray.hex, bytearray.fromhex),
    range: ("$range", lambda span: [span.start, span.stop, span.step], lambda ends: range(*ends)),
    type(Path()): ("$path", PurePath.as_posix, Path),
    datetime.date: ("$date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.datetime: ("$datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "$timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}
_SIMPLE_READERS = {tag: read for tag, _, read in _SIMPLE.values()}


class Unrecorded:
    """Stands where a value was that JSON cannot hold, such as a DataFrame. `kind` is the name of its type."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


class Encoder:
    """Afterwards, `unrecorded` has the type names of what it could not hold.

    If `blobs` is a list, the bytes of large arrays are appended to it, and stay out of the JSON.
    """

    def __init__(self, blobs: list[np.ndarray] | None = None) -> None:
        self._blobs = blobs
        self.unrecorded: list[str] = []

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self(item) for item in value]
        if kind is dict and all(type(key) is str for key in value):
            return {key: self(item) for key, item in value.items()}
        tag, content = self._tagged(value)
        return {tag: content}

    def _tagged(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if kind in _SIMPLE:
            return _SIMPLE[kind][0], _SIMPLE[kind][1](value)
        if kind in _COLLECTIONS:
            items = [self(item) for item in value]
            return _COLLECTIONS[kind], items if kind is tuple else sorted(items, key=repr)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind], self._pairs(value)
        if kind is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
            return "$default_dict", [value.default_factory.__name__, self._pairs(value)]
        if kind is deque:
            return "$deque", [self(list(value)), value.maxlen]
        if kind is np.ndarray or isinstance(value, np.generic):
            return "$numpy" if kind is np.ndarray else "$scalar", self._array(np.asarray(value))
        if kind in GENERATORS:
            return "$generator", self(generator_state(value))
        if is_tensor(value):
            return "$tensor", self._array(value.detach().numpy())
        if is_record(value) and _loaded_class(name := _class_name(kind)) is kind:
            return "$record", [name, self(_fields(value))]
        self.unrecorded.append(value.kind if kind is Unrecorded else _class_name(kind).replace(":", "."))
        return "$object", self.unrecorded[-1]

    def _pairs(self, mapping: dict[Any, Any]) -> list[Any]:
        return [[self(key), self(item)] for key, item in mapping.items()]

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        about = {"dtype": self(np.lib.format.dtype_to_descr(array.dtype)), "shape": list(array.shape)}
        if array.dtype.hasobject or (array.dtype.kind in "biufU" and array.size <= _LISTED_ENTRIES):
            return about | {"entries": self(array.ravel().tolist())}
        if self._blobs is None:
            return about | {"base64": base64.b64encode(array.tobytes()).decode()}
        self._blobs.append(np.frombuffer(array.tobytes(), np.uint8))
        return about | {"blob": len(self._blobs) - 1}


def encode(value: Any) -> Any:
    """The value as JSON. One that is JSON already stays as it is."""
    return Encoder()(value)


def decode(tree: Any, blobs: list[np.ndarray] | None = None) -> Any:
    """The reverse of encoding. Anything in the tree that is not JSON stays as it is."""
    if type(tree) is list:
        return [decode(item, blobs) for item in tree]
    if type(tree) is not dict:
        return tree
    decoded = {key: decode(item, blobs) for key, item in tree.items()}
    if len(decoded) != 1 or not str(tag := next(iter(decoded))).startswith("$"):
        return decoded
    try:
        return _untagged(tag, decoded[tag], blobs or [])
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise SpecError(f"{show(tree)} is not a valid {tag}: {error}") from None


def _untagged(tag: str, content: Any, blobs: list[np.ndarray]) -> Any:
    if tag in _SIMPLE_READERS:
        return _SIMPLE_READERS[tag](content)
    for kind, known in (_COLLECTIONS | _MAPPINGS).items():
        if tag == known:
            return kind(dict(content) if kind in _MAPPINGS else content)
    match tag:
        case "$default_dict":
            return defaultdict(_DEFAULT_FACTORIES[content[0]], content[1])
        case "$deque":
            return deque(*content)
        case "$numpy":
            return _array(content, blobs)
        case "$scalar":
            return _array(content, blobs)[()]
        case "$tensor":
            import torch

            return torch.from_numpy(_array(content, blobs))
        case "$generator":
            return _generator(content)
        case "$record":
            return _record(*content)
        case "$object":
            return Unrecorded(str(content))
    return {tag: content}


def _array(about: dict[str, Any], blobs: list[np.ndarray]) -> np.ndarray:
    dtype = np.lib.format.descr_to_dtype(about["dtype"])
    if "entries" in about:
        return np.fromiter(about["entries"], dtype, len(about["entries"])).reshape(about["shape"])
    data = blobs[about["blob"]].tobytes() if "blob" in about else base64.b64decode(about["base64"])
    return np.frombuffer(data, dtype).reshape(about["shape"]).copy()


def is_tensor(value: Any) -> bool:
    """Whether it is a torch tensor that numpy can view."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)):
        return False
    return value.is_cpu and value.layout == torch.strided and value.dtype != torch.bfloat16


def generator_state(generator: Any) -> list[Any]:
    """The kind of a random generator, and its state."""
    if isinstance(generator, np.random.Generator):
        return ["Generator", generator.bit_generator.state]
    if isinstance(generator, np.random.RandomState):
        return ["RandomState", generator.get_state(legacy=False)]
    return ["Random", generator.getstate()]


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _generator(content: list[Any]) -> Any:
    kind, state = content
    generator: Any = random.Random()
    if kind != "Random":
        bits = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])()
        generator = np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)
    set_generator_state(generator, state)
    return generator


def is_record(value: Any) -> bool:
    """Whether it is an enum's member, a named tuple, a dataclass or a namespace, which its fields describe in full."""
    return _is_record_class(type(value))


def _is_record_class(kind: type) -> bool:
    named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    fields_only = dataclasses.is_dataclass(kind) and not hasattr(kind, "__del__")
    return issubclass(kind, Enum) or named_tuple or fields_only or kind is SimpleNamespace


def _fields(record: Any) -> Any:
    if isinstance(record, Enum):
        return record.value
    if isinstance(record, tuple):
        return list(record)
    names = vars(record) if hasattr(record, "__dict__") else [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names}


def _record(name: str, fields: Any) -> Any:
    kind = _loaded_class(name)
    if kind is None or not _is_record_class(kind):
        return Unrecorded(name.replace(":", "."))
    if issubclass(kind, Enum):
        return kind(fields)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields)
    record = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    for key, value in fields.items():
        object.__setattr__(record, key, value)
    return record


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _loaded_class(name: str) -> type | None:
    """The class with this name, if its module has been imported already."""
    module, _, path = name.partition(":")
    found = reduce(
        lambda holder, key: getattr(holder, "__dict__", {}).get(key), path.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else None
