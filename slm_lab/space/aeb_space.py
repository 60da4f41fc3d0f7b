"""The AEB space: all groups, and the volumes that view them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slm_lab.space.body import Body
from slm_lab.space.group import Group
from slm_lab.space.logs import GroupLog
from slm_lab.space.volume import DataSpace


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

    saved = ("groups", "logs")

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = sorted(groups, key=lambda group: (group.a, group.e))
        self.logs = [GroupLog(group) for group in self.groups]
        corners = [(group.a, group.e, max(group.slots)) for group in groups]
        self.shape = tuple(int(last) + 1 for last in np.max(corners, axis=0))
        rows_so_far = [0] * self.shape[0]
        for group in self.groups:
            group.number_rows_from(rows_so_far[group.a])
            rows_so_far[group.a] += len(group.rows)

        self.state = self._volume(lambda group: group.rows.state)
        self.action = self._volume(lambda group: group.rows.action)
        self.reward = self._volume(lambda group: group.rows.reward)
        self.due = self._volume(lambda group: group.rows.due)
        self.terminated = self._volume(lambda group: group.rows.terminated)
        self.truncated = self._volume(lambda group: group.rows.truncated)
        self.step = StepSpace(self.state, self.reward, self.terminated, self.truncated, self.due)
        self.loss = self._volume(lambda group: group.loss)
        self.explore_var = self._volume(lambda group: group.explore_var)

        self._bodies = {log.group: [Body(log, index) for index in range(len(log.group.slots))] for log in self.logs}
        self.body_space = DataSpace(self.shape, self.groups, self._bodies.__getitem__)
        self.bodies = [body for bodies in self._bodies.values() for body in bodies]

    def _volume(self, dense: Callable[[Group], np.ndarray]) -> DataSpace:
        def cells(group: Group) -> Sequence[Any]:
            return np.split(dense(group), len(group.slots))

        return DataSpace(self.shape, self.groups, cells)
