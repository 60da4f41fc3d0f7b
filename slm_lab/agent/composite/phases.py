"""Training phases that pause at each update, so that an agent's learners can go in step."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent, greenlet

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.training.steps import Estimate, Steps, Update
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns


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


class StepsInTurn(Steps):
    """Pauses its phase at each update."""

    def update(self, method: Update, columns: Columns) -> Columns:
        return getcurrent().parent.switch(Request(method, columns))[0]


class StepsTogether(StepsInTurn):
    """Pauses its phase once for a series of updates, and at each estimate too."""

    def update_each(self, method: Update, batches: Iterator[Columns]) -> Iterable[Columns]:
        first = next(batches, None)
        return () if first is None else getcurrent().parent.switch(Request(method, first, batches))

    def estimate(self, method: Estimate, columns: Columns, most_rows: int) -> np.ndarray:
        return getcurrent().parent.switch(Request(method, columns, rows=most_rows))


class Phase:
    """A learner's training phase, as a coroutine."""

    def __init__(self, member: Learner) -> None:
        self.member, self.steps, self._coroutine = member, member.trainer.steps, greenlet(member.trainer.train)
        self.request: Request = self._coroutine.switch()

    def answer(self, results: Iterable[Columns] | np.ndarray) -> None:
        """With the results of each update, or with an estimate."""
        self.request = self._coroutine.switch(results)

    def answer_alone(self) -> None:
        method, columns, more, rows = self.request
        if rows:
            self.answer(self.steps.infer(method, columns))
        else:  # a step's results last only until it runs again
            each = (self.steps.update_alone(method, batch) for batch in chain([columns], more))
            self.answer([{name: result.copy() for name, result in results.items()} for results in each])

    @property
    def done(self) -> bool:
        return self._coroutine.dead


def rounds(members: Sequence[Learner]) -> Iterator[list[Phase]]:
    """Train these members. The caller answers each round's requests before it asks for the next."""
    phases = [Phase(member) for member in members]
    while phases := [phase for phase in phases if not phase.done]:
        yield phases
