"""Checksums of plain data, by which a change to an environment's attribute is noticed."""

import inspect
import pickle
import sys
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from slm_lab.spec.values import GENERATORS, encode, generator_state, is_record, is_tensor

_LARGE_BYTES = 2**20
_FIRST_TRY_BYTES = 2**25
_OBJECT_BYTES = 200  # that take as long to write as one object does
_MOST_REPETITION = 20  # times its own size that a value may take to write out, with each shared part repeated
_VALUE_MODULES = ("collections", "datetime", "decimal", "fractions", "numpy", "pathlib")


class Digest(NamedTuple):
    checksum: int
    is_large: bool = False
    is_tangled: bool = False  # its parts are shared so much that it is too large to write out as a tree


# Those of large values, by their identity, so that what several copies share is read once. Each keeps its value alive.
Digests = dict[int, tuple[Any, Digest]]


class OpaqueError(Exception):
    """The value holds an object that is more than plain data."""


class _TooLongError(Exception):
    pass


def digest_of(value: Any, digests: Digests) -> Digest:
    if value is None or type(value) in (bool, int, float, str):
        return Digest(zlib.crc32(ascii(value).encode()))
    if id(value) in digests:
        return digests[id(value)][1]
    try:
        digest = _measure(encode(value) if isinstance(value, set | frozenset) else value)  # a set has no fixed order
    except (ValueError, RecursionError, TypeError, pickle.PicklingError):  # it holds itself, or cannot be read
        raise OpaqueError from None
    if digest.is_large:
        digests[id(value)] = value, digest
    return digest


def _measure(value: Any) -> Digest:
    """Written as a tree, equal values give equal bytes. But a lattice of nodes would take exponential time."""
    with suppress(_TooLongError):
        return _Digester(as_tree=True, most_bytes=_FIRST_TRY_BYTES).of(value)
    graph = _Digester(as_tree=False)
    tangled = graph.of(value)._replace(is_large=True, is_tangled=True)
    with suppress(_TooLongError):
        return _Digester(as_tree=True, most_bytes=_LARGE_BYTES + _MOST_REPETITION * graph.written).of(value)
    return tangled


class _Digester(pickle.Pickler):
    """Pickle is only the quickest way through containers: its output is never kept."""

    def __init__(self, as_tree: bool, most_bytes: int = sys.maxsize) -> None:
        self._checksum = self.written = self._array_bytes = 0
        self._most_bytes = most_bytes
        super().__init__(self, protocol=5)
        self.fast = as_tree

    def of(self, value: Any) -> Digest:
        self.dump(value)
        return Digest(self._checksum, is_large=self.written + self._array_bytes >= _LARGE_BYTES)

    def write(self, data: Any) -> None:
        self._checksum, self.written = zlib.crc32(data, self._checksum), self.written + len(data)
        if self.written > self._most_bytes:
            raise _TooLongError

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        self.written += _OBJECT_BYTES
        if isinstance(value, np.ndarray) or is_tensor(value):
            return str, (self._of_array(value if isinstance(value, np.ndarray) else value.detach().numpy()),)
        if isinstance(value, GENERATORS):
            return str, (generator_state(value),)
        if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
            code = getattr(value, "__code__", None)  # which tells lambdas apart
            return str, (
                getattr(value, "__qualname__", value.__name__),
                *([code.co_code, code.co_names] if code else []),
            )
        package = type(value).__module__.partition(".")[0]
        if package == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "shape"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            columns += [value.index] if hasattr(value, "iloc") else []
            return str, ([self._of_column(column) for column in columns],)
        if is_record(value) or isinstance(value, complex | range | slice) or package in _VALUE_MODULES:
            return NotImplemented
        raise OpaqueError

    def _of_column(self, column: Any) -> Any:
        pandas = sys.modules["pandas"]
        if isinstance(column.dtype, pandas.StringDtype):  # which pandas hashes many times more slowly
            text = "\0".join(map(str, np.asarray(column).tolist())).encode(errors="replace")
            return self._of_array(np.frombuffer(text, np.uint8))
        if isinstance(column.dtype, np.dtype) and not column.dtype.hasobject:
            return self._of_array(column.to_numpy())
        return self._of_array(pandas.util.hash_pandas_object(column, index=False).to_numpy())

    def _of_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            return array.shape, array.ravel().tolist()
        about = array.dtype.str, array.shape
        if isinstance(array, np.memmap) and array.nbytes >= _LARGE_BYTES:  # it may be larger than memory
            return about, array.offset
        self._array_bytes += array.nbytes
        return about, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
