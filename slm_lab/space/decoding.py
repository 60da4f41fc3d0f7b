"""From stored states back to observations, in the form that the environment gave them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.space.group import Group
from slm_lab.space.leaves import leaves, nest
from slm_lab.space.observations import StateCodec
from slm_lab.space.seat_ids import bare_path, bare_space


def observations_of(codec: StateCodec, states: np.ndarray, masks: np.ndarray | None) -> Any:
    """N single frames and their action masks, as a batch of observations with no seat."""
    return nest(bare_space(codec.space), (values for _, values in _leaf_values(codec, states, masks)))


def observation_of(group: Group, row: int, final: bool = False) -> Any:
    """A row's observation, or the `final` one of its episode."""
    rows, one = group.single_rows, slice(row, row + 1)
    masks = rows.percept["mask"][one] if "mask" in rows.percept else None
    found = _leaf_values(group.states, (rows.final if final else rows.percept)["state"][one], masks)
    singles = (int(values[0]) if isinstance(leaf, spaces.Discrete) else values[0] for leaf, values in found)
    return nest(bare_space(group.states.space), singles)


def _leaf_values(codec: StateCodec, states: np.ndarray, masks: np.ndarray | None) -> Iterator[tuple[Any, np.ndarray]]:
    """Each innermost space, with its values. Those that are no part of a state are the pieces of an action mask."""
    parts = {bare_path(part.path): part for part in codec.parts}
    for path, leaf in leaves(bare_space(codec.space), "observation"):
        if path in parts:
            yield leaf, codec.values_of(parts[path], states)
            continue
        assert masks is not None
        piece, masks = np.split(masks, [math.prod(leaf.shape)], axis=1)
        yield leaf, piece.reshape(len(states), *leaf.shape).astype(leaf.dtype)
