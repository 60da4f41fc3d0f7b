"""Walking nested Gymnasium spaces."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.spec.errors import SpecError

Path = tuple[str | int, ...]
OUTLINES, SPACES = "slm_lab.outlines", "slm_lab.spaces"  # where an exported model names its spaces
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


def _outline(space: spaces.Space, role: str) -> list[Any]:
    """What two spaces must agree in for the same numbers to mean the same, as plain values.

    Bounds count for actions, which are scaled by them, and for bytes.
    """
    parts = []
    for path, leaf in leaves(space, role):
        is_box = isinstance(leaf, spaces.Box)
        limits: Any = () if is_box else choices(leaf)
        if is_box and role == "action":
            limits = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
        elif is_box and leaf.dtype == np.uint8:
            limits = [leaf.high.max()]
        parts.append([list(path), is_box, list(leaf.shape), [np.asarray(limit).tolist() for limit in limits]])
    return parts


def outlines(observations: spaces.Space, actions: spaces.Space) -> list[Any]:
    return [_outline(observations, "observation"), _outline(actions, "action")]
