"""What agents with several learners have in common."""

from typing import Any, cast

from torch import nn

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.space.rows import Columns
from slm_lab.storage.state import restore


class Composite(Algorithm):
    """Its `members` are ordinary learners, so any algorithm can be one. A member's weights carry its label."""

    def __init__(self, kind: type[Learner], context: Context) -> None:
        super().__init__(context.agent.algorithm, context)
        self.kind = kind
        self.members = cast(dict[str, Learner], nn.ModuleDict())

    def enlist(self, label: str, context: Context) -> Learner:
        member = self.members[label] = self.kind.of(context)
        member.note_built()
        return member

    def note_built(self) -> None:
        """Each member saves its own attributes."""

    @property
    def updates(self) -> int:
        return sum(member.updates for member in self.members.values())

    def weights(self) -> Columns:
        return {
            f"{label}.{name}": array
            for label, member in self.members.items()
            for name, array in member.weights().items()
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
        label, _, rest = name.partition(".")
        labelled.setdefault(label, {})[rest] = array
    return labelled
