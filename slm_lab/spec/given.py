"""Objects that a spec cannot name, such as a lambda or an instance, and that a program gives instead.

The spec holds a reference such as `__given__:env`, which means that object for as long as the program lends it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

GIVEN = "__given__"  # stands where a reference has its module
_OBJECTS: ContextVar[Mapping[str, Any]] = ContextVar("given", default=MappingProxyType({}))


def given_objects() -> Mapping[str, Any]:
    """The objects that the program has given, by the references that the spec has for them."""
    return _OBJECTS.get()


@contextmanager
def giving(objects: Mapping[str, Any]) -> Iterator[None]:
    token = _OBJECTS.set({**given_objects(), **objects})
    try:
        yield
    finally:
        _OBJECTS.reset(token)


def give_for_good(objects: Mapping[str, Any]) -> None:
    """Keep these objects for the rest of the process. A worker calls this with the objects that it was sent."""
    _OBJECTS.set({**given_objects(), **objects})


def plain_name(reference: str) -> str:
    """For output: a reference without a module that would tell its reader nothing."""
    return reference.removeprefix(f"{GIVEN}:").removeprefix("__main__:")
