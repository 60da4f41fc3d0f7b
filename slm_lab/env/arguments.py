"""Checking a spec's arguments against the constructor that will get them."""

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from slm_lab.env.registrations import package_of
from slm_lab.spec.errors import Key, SpecError, show, suggest
from slm_lab.spec.other_names import lab_key_advice
from slm_lab.spec.values import Unrecorded, is_record


def is_gymnasiums(code: Any) -> bool:
    return package_of(code) == "gymnasium"


def check_arguments(name: str, function: Callable[..., Any], given: Mapping[str, Any], positional: int = 0) -> None:
    _require_recorded(dict(given))
    parameters = list(inspect.signature(function).parameters.values())[positional:]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if takes_any and isinstance(function, type) and is_gymnasiums(function):
        # Gymnasium's own classes pass further arguments up to their base class, and no further.
        named = {**inspect.signature(function.__mro__[1]).parameters, **named}
        named, takes_any = (
            {key: p.replace(default=None) for key, p in named.items() if p.kind is not p.VAR_KEYWORD},
            False,
        )
    for key in given:
        if key not in named and not takes_any:
            raise SpecError(f"{name} takes no argument {show(key)}. {lab_key_advice(key) or suggest(key, named)}", key)
    for key, parameter in named.items():
        if key not in given and parameter.default is parameter.empty:
            raise SpecError(f"{name} needs this argument", key)


def _require_recorded(value: Any, *path: Key) -> None:
    if isinstance(value, Unrecorded):
        raise SpecError(
            f"was a {value.kind}, which a spec cannot hold, and it is needed again. Give it from Python, as an "
            "override of this key, or have the environment load it from a path.",
            *path,
        )
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _require_recorded(item, *path, key)
    elif is_record(value) and hasattr(value, "__dict__") and not isinstance(value, Enum):
        _require_recorded(vars(value), *path)
