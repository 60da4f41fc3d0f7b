"""Walking nested Gymnasium spaces."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.spec.errors import SpecError

Path = tuple[str | int, ...]
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: spaces.Space, role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each innermost space, with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(inner, role, (*path, key))
    elif isinstance(space, _LEAVES):
        yield path, space
    else:
        raise SpecError(
            f"its {role} space has a {type(space).__name__}. The lab takes Box, Discrete, MultiDiscrete, "
            "MultiBinary, and Dict or Tuple of those. Convert it with one of the environment's wrappers."
        )


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def nest(space: spaces.Space, values: Iterator[Any]) -> Any:
    """Values in the order of `leaves`, put into the space's own nesting."""
    if isinstance(space, spaces.Dict):
        return {key: nest(inner, values) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(inner, values) for inner in space)
    return next(values)


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of a discrete leaf, flattened: how many values it has, and the first of them."""
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        return np.full(size, 2), np.zeros(size, np.int64)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(counts).astype(np.int64), np.ravel(space.start).astype(np.int64)
