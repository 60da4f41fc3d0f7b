"""The AEB space: all groups, and the volumes that view them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from slm_lab.space.body import Body
from slm_lab.space.group import Group
from slm_lab.space.logs import GroupLog
from slm_lab.space.volume import Census, DataSpace
from slm_lab.storage.state import restore


class StepSpace(NamedTuple):
    """What a step gave: for all bodies, or for one environment's."""

    state: DataSpace
    reward: DataSpace
    terminated: DataSpace
    truncated: DataSpace
    due: DataSpace

    def for_env(self, e: int) -> "StepSpace":
        return StepSpace(*(volume.for_env(e) for volume in self))


class AEBSpace:
    """A cell of `state`, `action`, `reward`, `due`, `terminated` or `truncated` has a row per copy of the body."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._census = Census()
        self.groups = self._census.groups
        self.logs: list[GroupLog] = []
        self.logs_in: dict[int, list[GroupLog]] = {}  # by `e`
        self._bodies: list[Body] = []
        self._are_sorted = True
        self._bodies_of: dict[Group, list[Body]] = {}
        self.on_add: list[Callable[[Group], None]] = []
        self._deferred: list[Group] | None = None
        for group in sorted(groups, key=lambda group: (group.a, group.e)):
            self.add(group)
        if len(self._bodies) == 1:
            self._bodies[0].group.is_alone = not self._bodies[0].group.has_lives

        self.state = self._volume(lambda group: group.rows.state)
        self.action = self._volume(lambda group: group.rows.action)
        self.reward = self._volume(lambda group: group.rows.reward)
        self.due = self._volume(lambda group: group.rows.due)
        self.terminated = self._volume(lambda group: group.rows.terminated)
        self.truncated = self._volume(lambda group: group.rows.truncated)
        self.step = StepSpace(self.state, self.reward, self.terminated, self.truncated, self.due)
        self.loss = self._volume(lambda group: group.loss)
        self.explore_var = self._volume(lambda group: group.explore_var)
        self.body_space = DataSpace(self._census, self._bodies_of.__getitem__)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self._census.shape

    @property
    def bodies(self) -> list[Body]:
        """Sorted by coordinate."""
        if not self._are_sorted:
            self._bodies, self._are_sorted = sorted(self._bodies, key=lambda body: body.aeb), True
        return self._bodies

    def groups_of(self, a: int) -> list[Group]:
        return self._census.of_agent[a]

    def add(self, group: Group) -> None:
        """Take in more bodies. A group never changes size, so buffers and compiled steps stay valid."""
        if self._deferred is not None:
            self._deferred.append(group)
            return
        earlier = self._census.of_agent[group.a]
        group.number_rows_from(earlier[-1].first_row + len(earlier[-1].rows) if earlier else 0)
        self._census.add(group)
        self.logs.append(GroupLog(group))
        self.logs_in.setdefault(group.e, []).append(self.logs[-1])
        self._bodies_of[group] = [Body(self.logs[-1], index) for index in range(len(group.slots))]
        self._bodies += self._bodies_of[group]
        self._are_sorted = False
        for tell in self.on_add:
            tell(group)

    @contextmanager
    def adding_as_in(self, state: list[list[Any]]) -> Iterator[None]:
        """The groups that environments add meanwhile, one environment after another, join in the order of `state`."""
        self._deferred = deferred = list[Group]()
        yield
        self._deferred = None
        for e, _, _ in state[len(self.groups) :]:
            self.add(deferred.pop(next(index for index, group in enumerate(deferred) if group.e == e)))

    def get_state(self) -> list[list[Any]]:
        for group in self.groups:
            group.assembler.merge_episodes()
        return [[log.group.e, log.group, log] for log in self.logs]

    def set_state(self, state: list[list[Any]]) -> None:
        restore(self.get_state(), state)

    def _volume(self, dense: Callable[[Group], np.ndarray]) -> DataSpace:
        def cells(group: Group) -> Sequence[Any]:
            return np.split(dense(group), len(group.slots))

        return DataSpace(self._census, cells)
