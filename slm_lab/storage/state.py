"""All that changes in a run, as a tree of arrays and plain values.

A stateful object lists its changing attributes in `saved`. One whose state needs more than that has `get_state()`
and `set_state(tree)` instead.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slm_lab.spec.errors import RunError

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Ring:
    """An array whose rows are written in turn, round and round, and never changed otherwise.

    From the count of rows `written` so far, a checkpoint knows which of them are new.
    """

    array: np.ndarray
    written: int

    @property
    def filled(self) -> np.ndarray:
        return self.array[: self.written]

    def with_room(self, rows: int) -> np.ndarray:
        """The array itself, or a copy of another length."""
        if rows == len(self.array):
            return self.array
        array = np.zeros((rows, *self.array.shape[1:]), self.array.dtype)
        array[: len(self.filled)] = self.filled
        return array


def capture(part: Any) -> Any:
    """The state of `part`. Its arrays are live views: write or copy them before the run goes on."""
    if isinstance(part, (*_PLAIN, np.ndarray, Ring)):
        return part
    if isinstance(part, np.generic):
        return part.item()
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    if isinstance(part, dict):
        return {key: capture(value) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return [capture(value) for value in part]
    if hasattr(part, "get_state"):
        return capture(part.get_state())
    if not hasattr(part, "saved"):
        advice = (
            "Give numbers, strings, numpy arrays, lists and dicts. Or remove the method, to have all attributes saved."
        )
        raise RunError(f"a get_state method gives a {type(part).__name__}, which cannot be saved. {advice}")
    return {name: capture(getattr(part, name)) for name in part.saved}


def restore(part: Any, tree: Any) -> Any:
    """Put a captured state back, and return the part, or the value that takes its place.

    Arrays are filled in place where they fit, so that the views and compiled steps bound to them stay valid.
    """
    if isinstance(part, np.ndarray) and isinstance(tree, np.ndarray) and part.shape == tree.shape:
        part[...] = tree
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = tree
    elif isinstance(part, dict):
        restored = {key: restore(part.get(key), value) for key, value in tree.items()}
        part.clear()
        part.update(restored)
    elif isinstance(part, list):
        part[:] = [restore(part[index] if index < len(part) else None, value) for index, value in enumerate(tree)]
    elif hasattr(part, "set_state"):
        part.set_state(tree)
    elif hasattr(part, "saved"):
        restore_attributes(part, {name: tree[name] for name in part.saved})
    else:
        return tree
    return part


def restore_attributes(holder: object, trees: dict[str, Any]) -> None:
    for name, tree in trees.items():
        setattr(holder, name, restore(getattr(holder, name, None), tree))
