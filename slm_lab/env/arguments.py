"""Checking a spec's arguments against the constructor that will get them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from slm_lab.spec.errors import SpecError, show, suggest


def is_gymnasiums(code: Any) -> bool:
    return str(getattr(code, "__module__", code)).startswith("gymnasium.")


def check_arguments(name: str, function: Callable[..., Any], given: Mapping[str, Any], positional: int = 0) -> None:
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
            raise SpecError(f"{name} takes no argument {show(key)}. {suggest(key, named)}", key)
    for key, parameter in named.items():
        if key not in given and parameter.default is parameter.empty:
            raise SpecError(f"{name} needs this argument", key)
