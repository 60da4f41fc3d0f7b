"""What agents with several learners have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from greenlet import getcurrent, greenlet
from torch import nn

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.storage.state import restore

Request = tuple[Callable[[Batch], Batch], Columns]  # a learner's `update`, and a batch for it


class Composite(Algorithm):
    """Its `members` are ordinary learners, so any algorithm can be one. A member's weights carry its label."""

    def __init__(self, kind: type[Learner], context: Context) -> None:
        super().__init__(context.agent.algorithm, context)
        self.kind = kind
        self.members: Any = nn.ModuleDict()

    def enlist(self, label: str, context: Context) -> Learner:
        member = self.members[label] = self.kind(context.agent.algorithm, context)
        member.note_built()
        member.run_update = lambda update, columns: getcurrent().parent.switch((update, columns))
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


class Training:
    """A member's `train_now`, as a coroutine that pauses at each update, so that several members can go in step."""

    def __init__(self, member: Learner) -> None:
        self.member, self._coroutine = member, greenlet(member.train_now)
        self.request: Request = self._coroutine.switch()

    def answer(self, results: Columns) -> None:
        self.request = self._coroutine.switch(results)

    @property
    def done(self) -> bool:
        return self._coroutine.dead


def rounds(members: Sequence[Learner]) -> Iterator[list[Training]]:
    """Train these members. The caller answers each round's requests before it asks for the next."""
    trainings = [Training(member) for member in members]
    while trainings := [training for training in trainings if not training.done]:
        yield trainings
