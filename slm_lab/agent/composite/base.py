"""What agents with several learners have in common."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent, greenlet
from torch import nn

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.storage.state import restore


class Request(NamedTuple):
    """What a learner waits for: its `method` run on `columns`, and then on any `more` of the same shape."""

    method: Callable[[Batch], Any]
    columns: Columns
    more: Iterator[Columns] = iter(())
    rows: int = 0  # for an estimate, which changes nothing: the most rows that such a request has

    @property
    def key(self) -> Hashable:
        """Requests that agree in this can be answered together."""
        return self.method.__name__, len(self.columns), self.rows, self.rows or len(self.columns.get("state", ()))


class Composite(Algorithm):
    """Its `members` are ordinary learners, so any algorithm can be one. A member's weights carry its label."""

    def __init__(self, kind: type[Learner], context: Context) -> None:
        super().__init__(context.agent.algorithm, context)
        self.kind = kind
        self.members: Any = nn.ModuleDict()

    def enlist(self, label: str, context: Context) -> Learner:
        member = self.members[label] = self.kind(context.agent.algorithm, context)
        member.note_built()
        member.run_update = _ask_for_update
        return member

    @property
    def updates(self) -> int:
        return sum(member.updates for member in self.members.values())

    def weights(self) -> Columns:
        return {
            f"{label}.{name}": array for label, own in self.members.items() for name, array in own.weights().items()
        }

    def load_weights(self, weights: Columns) -> None:
        """Weights with no labels, those of a lone learner, go to every member."""
        labelled = by_label(weights)
        for label, member in self.members.items():
            member.load_weights(labelled.get(label, weights))

    def get_state(self) -> dict[str, Any]:
        return {"members": dict(self.members)}

    def set_state(self, state: dict[str, Any]) -> None:
        restore(self.get_state(), state)


def by_label(weights: Columns) -> dict[str, Columns]:
    """The weights of each of a composite's members."""
    labelled: dict[str, Columns] = {}
    for name, array in weights.items():
        label, _, own = name.partition(".")
        labelled.setdefault(label, {})[own] = array
    return labelled


def _ask_for_update(update: Callable[[Batch], Batch], columns: Columns) -> Columns:
    return getcurrent().parent.switch(Request(update, columns))[0]


def ask_for_updates(update: Callable[[Batch], Batch], batches: Iterator[Columns]) -> Iterable[Columns]:
    first = next(batches, None)
    return () if first is None else getcurrent().parent.switch(Request(update, first, batches))


def ask_for_estimate(method: Callable[[Batch], Any], columns: Columns, rows: int) -> np.ndarray:
    return getcurrent().parent.switch(Request(method, columns, rows=rows))


class Lesson:
    """A member's `train_now`, as a coroutine that pauses at each update, so that several members can go in step."""

    def __init__(self, member: Learner) -> None:
        self.member, self._coroutine = member, greenlet(member.train_now)
        self.request: Request = self._coroutine.switch()

    def answer(self, results: Iterable[Columns] | np.ndarray) -> None:
        """With the results of each update, or with an estimate."""
        self.request = self._coroutine.switch(results)

    def answer_alone(self) -> None:
        member, (method, columns, more, rows) = self.member, self.request
        if rows:
            self.answer(member.infer(method, columns))
        else:  # a step's results last only until it runs again
            each = (member.run_alone(method, own) for own in chain([columns], more))
            self.answer([{name: result.copy() for name, result in results.items()} for results in each])

    @property
    def done(self) -> bool:
        return self._coroutine.dead


def rounds(members: Sequence[Learner]) -> Iterator[list[Lesson]]:
    """Train these members. The caller answers each round's requests before it asks for the next."""
    lessons = [Lesson(member) for member in members]
    while lessons := [lesson for lesson in lessons if not lesson.done]:
        yield lessons
