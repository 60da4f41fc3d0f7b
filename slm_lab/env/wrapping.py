"""The `wrappers` key, which Gymnasium and PettingZoo environments share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from slm_lab.env.arguments import check_arguments
from slm_lab.spec.credentials import with_variables
from slm_lab.spec.errors import under

Wrapping = list[tuple[Callable[..., Any], dict[str, Any]]]


def find_wrappers(wrappers: Sequence[Any]) -> Wrapping:
    """Each entry's class or function, with its checked arguments. An entry has `name`, `kwargs` and `find()`."""
    found: Wrapping = []
    for index, wrapper in enumerate(wrappers):
        with under("wrappers", index):
            function = wrapper.find()
            found.append((function, _as_annotated(function, with_variables(wrapper.kwargs))))
            check_arguments(wrapper.name, *found[-1], positional=1)
    return found


def _as_annotated(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has only lists. Make each the tuple or array that its parameter's annotation asks for."""
    parameters, converted = inspect.signature(function).parameters, dict(given)
    for key, value in given.items():
        wanted = str(parameters[key].annotation).lower() if key in parameters and isinstance(value, list) else ""
        if "ndarray" in wanted or "tuple" in wanted:
            converted[key] = np.array(value, np.float32) if "ndarray" in wanted else tuple(value)
    return converted
