"""Volumes: (A, E, B) object arrays for people, which view the groups' dense buffers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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


class Census:
    """All groups, and those of each agent and each environment. The lists grow in place."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.of_agent: dict[int, list[Group]] = defaultdict(list)
        self.of_env: dict[int, list[Group]] = defaultdict(list)
        self.shape = (0, 0, 0)

    def add(self, group: Group) -> None:
        for groups in (self.groups, self.of_agent[group.a], self.of_env[group.e]):
            groups.append(group)
        agents, envs, slots = self.shape
        self.shape = max(agents, group.a + 1), max(envs, group.e + 1), max(slots, max(group.slots) + 1)


class DataSpace:
    """One quantity for every body: a whole volume, an agent's (e, b) slice or an environment's (a, b) slice.

    A cell is a view of the body's rows, so it is always current, and assigning to it writes through. A cell with
    no body is a bare NaN. A value is always inside an array, so a NaN there never passes for a missing body.
    """

    def __init__(
        self,
        census: Census,
        cells: Callable[[Group], Sequence[Any]],
        groups: list[Group] | None = None,
        at: tuple[int | slice, ...] = (),
    ) -> None:
        self.groups = census.groups if groups is None else groups
        self._census, self._cells, self._at = census, cells, at
        self._built_for = -1  # the number of groups

    @property
    def data(self) -> np.ndarray:
        """The object array. It is built on first use, and again when bodies are added."""
        if self._built_for != len(self._census.groups):
            volume = np.full(self._census.shape, np.nan, dtype=object)
            for group in self.groups:
                for b, cell in zip(group.slots, self._cells(group), strict=True):
                    volume[group.a, group.e, b] = cell
            self._data, self._built_for = volume[self._at], len(self._census.groups)
        return self._data

    def for_agent(self, a: int) -> "DataSpace":
        return DataSpace(self._census, self._cells, self._census.of_agent[a], (a,))

    def for_env(self, e: int) -> "DataSpace":
        return DataSpace(self._census, self._cells, self._census.of_env[e], (slice(None), e))

    def __getitem__(self, index: tuple[int, ...]) -> Any:
        return self.data[index]

    def __setitem__(self, index: tuple[int, ...], value: Any) -> None:
        cell = self.data[index]
        if not isinstance(cell, np.ndarray) or cell.dtype == object:
            raise IndexError(f"there is no body at {index}")
        value = np.asarray(value)
        np.copyto(cell, value.reshape(cell.shape) if value.size == cell.size else value, casting="same_kind")
