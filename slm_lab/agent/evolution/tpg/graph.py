"""Teams, learners and their programs, as a few flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numba
import numpy as np

from slm_lab.space.rows import Columns

ATOMIC = -1  # the target of a learner that points at no team


class Bidder(NamedTuple):
    """The papers call it a learner. One that points at a team keeps its `action` and `action_program` unused."""

    program: np.ndarray
    action_program: np.ndarray  # empty where no task has real-valued actions
    action: int
    target: int = ATOMIC


@dataclass
class Graph:
    """Teams and learners are numbered by age. No method changes a graph, and no count of references is kept."""

    team_starts: np.ndarray  # team t has the learners members[team_starts[t] : team_starts[t + 1]]
    members: np.ndarray
    actions: np.ndarray  # [learner]
    targets: np.ndarray  # [learner]
    program_starts: np.ndarray  # into `code`. Learner i bids with program 2i, and acts with program 2i + 1.
    code: np.ndarray  # [instruction, field]

    saved = ("team_starts", "members", "actions", "targets", "program_starts", "code")

    @classmethod
    def empty(cls) -> Self:
        members, actions, targets = np.zeros((3, 0), np.int64)
        return cls(_starts([]), members, actions, targets, _starts([]), np.zeros((0, 4), np.int32))

    @classmethod
    def of(cls, arrays: Columns) -> Self:
        return cls(*(arrays[name] for name in cls.saved))

    def arrays(self) -> Columns:
        return {name: getattr(self, name) for name in self.saved}

    @property
    def teams(self) -> int:
        return len(self.team_starts) - 1

    @property
    def learners(self) -> int:
        return len(self.actions)

    def team(self, team: int) -> list[int]:
        return self.members[self.team_starts[team] : self.team_starts[team + 1]].tolist()

    def learner(self, learner: int) -> Bidder:
        start, middle, stop = self.program_starts[2 * learner : 2 * learner + 3].tolist()
        programs = self.code[start:middle], self.code[middle:stop]
        return Bidder(*programs, self.actions.item(learner), self.targets.item(learner))

    def is_root(self) -> np.ndarray:
        return np.bincount(self.targets[self.targets != ATOMIC], minlength=self.teams) == 0

    def program_of(self) -> np.ndarray:
        """The program that each instruction is in."""
        return np.repeat(np.arange(2 * self.learners), np.diff(self.program_starts))

    def reach(self, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether a decision from each root can come to each team, and to each learner."""
        teams, learners = np.zeros((len(roots), self.teams), bool), np.zeros((len(roots), self.learners), bool)
        _mark(self.team_starts, self.members, self.targets, roots, teams, learners, np.zeros(self.teams, np.int64))
        return teams, learners

    def below(self, roots: np.ndarray) -> "tuple[Graph, np.ndarray]":
        """All that these teams reach, and their numbers there."""
        kept = np.any(self.reach(roots)[0], axis=0)
        return self.only(kept), np.cumsum(kept)[roots] - 1

    def only(self, kept: np.ndarray) -> "Graph":
        """The teams that are `kept` with their learners, in the same order. None may point at a team that is not."""
        team_starts, places = _take(self.team_starts, kept.nonzero()[0])
        learners, members = np.unique(self.members[places], return_inverse=True)
        targets = self.targets[learners]
        targets = np.where(targets == ATOMIC, ATOMIC, np.cumsum(kept)[targets] - 1)
        program_starts, lines = _take(self.program_starts, (2 * learners[:, None] + (0, 1)).ravel())
        return Graph(team_starts, members, self.actions[learners], targets, program_starts, self.code.take(lines, 0))

    def with_code(self, kept: np.ndarray) -> "Graph":
        """With only the instructions that are `kept`."""
        return replace(self, program_starts=_starts(kept)[self.program_starts], code=self.code.compress(kept, 0))

    def extended(self, teams: Sequence[Sequence[int]], learners: Sequence[Bidder]) -> "Graph":
        """With new teams and learners after its own."""
        programs = [program for learner in learners for program in learner[:2]]
        return Graph(
            _appended(self.team_starts, len(self.members) + _starts([len(team) for team in teams])[1:]),
            _appended(self.members, [member for team in teams for member in team]),
            _appended(self.actions, [learner.action for learner in learners]),
            _appended(self.targets, [learner.target for learner in learners]),
            _appended(self.program_starts, len(self.code) + _starts([len(program) for program in programs])[1:]),
            np.concatenate([self.code, *programs]),
        )


def _appended(array: np.ndarray, more: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([array, np.array(more, np.int64)])


def _starts(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=starts[1:])
    return starts


def _take(starts: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For some runs of a flat array, put end to end: their new starts, and the old place of each entry."""
    sizes = starts[runs + 1] - starts[runs]
    new = _starts(sizes)
    return new, np.repeat(starts[runs] - new[:-1], sizes) + np.arange(new[-1])


@numba.njit(cache=True)
def _mark(
    team_starts: np.ndarray,
    members: np.ndarray,
    targets: np.ndarray,
    roots: np.ndarray,
    teams: np.ndarray,
    learners: np.ndarray,
    stack: np.ndarray,
) -> None:
    for index in range(len(roots)):
        stack[0], height = roots[index], 1
        teams[index, roots[index]] = True
        while height:
            height -= 1
            team = stack[height]
            for place in range(team_starts[team], team_starts[team + 1]):
                learners[index, members[place]] = True
                target = targets[members[place]]
                if target != ATOMIC and not teams[index, target]:
                    teams[index, target] = True
                    stack[height] = target
                    height += 1
