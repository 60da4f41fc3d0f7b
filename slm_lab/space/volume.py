"""Volumes: (A, E, B) object arrays for people, which view the groups' dense buffers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from slm_lab.space.group import Group


def ndenumerate_nonan(array: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield `(index, value)` for each cell that has a body."""
    for index, value in np.ndenumerate(array.data if isinstance(array, DataSpace) else array):
        if not (isinstance(value, float) and value != value):
            yield index, value


def nanflatten(array: Any) -> list[Any]:
    """The values of the cells that have a body."""
    return [value for _, value in ndenumerate_nonan(array)]


class DataSpace:
    """One quantity for every body: a whole volume, an agent's (e, b) slice or an environment's (a, b) slice.

    A cell is a view of the body's rows, so it is always current, and assigning to it writes through. A cell with
    no body is a bare NaN. A value is always inside an array, so a NaN there never passes for a missing body.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        groups: Sequence[Group],
        cells: Callable[[Group], Sequence[Any]],
        at: tuple[int | slice, ...] = (),
    ) -> None:
        self.groups = list(groups)
        self._shape, self._cells, self._at = shape, cells, at

    @cached_property
    def data(self) -> np.ndarray:
        """The object array. It is built on first use: the built-in algorithms go to `groups` instead."""
        volume = np.full(self._shape, np.nan, dtype=object)
        for group in self.groups:
            for b, cell in zip(group.slots, self._cells(group), strict=True):
                volume[group.a, group.e, b] = cell
        return volume[self._at]

    def for_agent(self, a: int) -> "DataSpace":
        return DataSpace(self._shape, [group for group in self.groups if group.a == a], self._cells, (a,))

    def for_env(self, e: int) -> "DataSpace":
        return DataSpace(self._shape, [group for group in self.groups if group.e == e], self._cells, (slice(None), e))

    def __getitem__(self, index: tuple[int, ...]) -> Any:
        return self.data[index]

    def __setitem__(self, index: tuple[int, ...], value: Any) -> None:
        cell = self.data[index]
        if not isinstance(cell, np.ndarray) or cell.dtype == object:
            raise IndexError(f"there is no body at {index}")
        value = np.asarray(value)
        np.copyto(cell, value.reshape(cell.shape) if value.size == cell.size else value, casting="same_kind")
