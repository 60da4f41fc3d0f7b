"""An agent: an algorithm, seated in an AEB space."""

import numpy as np

from slm_lab.agent.algorithm.base import ALGORITHMS, Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.composite.hydra import Hydra
from slm_lab.agent.composite.population import Population
from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory
from slm_lab.agent.placement import place
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.group import Group
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError


def build_algorithm(context: Context) -> Algorithm:
    """The agent's algorithm: as it is, once for each task, or once for each body."""
    algorithm = _build(context)
    algorithm.note_built()
    return algorithm


def _build(context: Context) -> Algorithm:
    agent = context.agent
    kind = ALGORITHMS.find(agent.algorithm.name)
    if not issubclass(kind, Learner):
        if not agent.share_weights and kind.learns():
            raise SpecError(f"{agent.algorithm.name} decides for itself what its bodies share", "share_weights")
        return kind(agent.algorithm, context)
    if (tasks := len(context.tasks())) > 1 or not agent.share_weights:
        place(agent, tasks, None)
        return Hydra(kind, context) if agent.share_weights else Population(kind, context)
    agent.for_task(0, 1)  # refuses heads for tasks that it does not have
    learner = kind.of(context)
    place(agent, tasks, learner)
    return learner


class Agent:
    """A `greedy` agent explores nothing and learns nothing: a frozen one, or any in an evaluation's own space.

    If it `samples` too, it draws from a policy that has probabilities, and does not take the likeliest action.
    """

    saved = ("algorithm", "rng")

    def __init__(
        self,
        algorithm: Algorithm,
        a: int,
        aeb_space: AEBSpace,
        rng: np.random.Generator,
        greedy: bool = False,
        samples: bool = False,
    ) -> None:
        self.algorithm, self.a, self.rng, self.greedy = algorithm, a, rng, greedy
        self.body_a, self.action_a = aeb_space.body_space.for_agent(a), aeb_space.action.for_agent(a)
        self.loss_a, self.explore_var_a = aeb_space.loss.for_agent(a), aeb_space.explore_var.for_agent(a)
        self.groups, self._clocks = self.body_a.groups, algorithm.context.clocks
        self._samples, self._name = samples, algorithm.settings.name
        self._may_cheat = ":" in self._name  # the built-in algorithms are known to follow masks
        aeb_space.on_add.append(self._add_group)
        for group in self.groups:
            self._seat(group)

    def space_act(self, state_a: DataSpace) -> DataSpace:
        """Choose an action for every row. Only those of due rows take effect."""
        self.algorithm.space_act(state_a, self.action_a, self.rng, self.greedy)
        for group in self.groups if self._may_cheat else ():
            if group.seats and group.active:  # a game takes an illegal move as a loss, or does worse
                group.require_legal(np.flatnonzero(group.rows.due), self._name)
        return self.action_a

    def while_stepping(self) -> None:
        if not self.greedy:
            self.algorithm.while_stepping()

    def space_update(self) -> tuple[DataSpace, DataSpace]:
        """Learn from the latest tick's transitions. Returns each body's latest loss and explore_var."""
        if not self.greedy:
            frame = 0
            for clock in self._clocks:
                frame += clock.frame
            loss = self.algorithm.space_update(self.body_a, frame)
            if loss is not None:
                for group in self.groups:
                    group.loss.fill(loss)
                    group.explore_var.fill(self.algorithm.explore_var or 0.0)
        return self.loss_a, self.explore_var_a

    def memory_of(self, group: Group, index: int) -> Memory | None:
        """That from which a body learns, if it does."""
        return None if self.greedy else self.algorithm.learner_of(group, index)[1].memory

    def _add_group(self, group: Group) -> None:
        if group.a == self.a:
            if not self.greedy:
                self.algorithm.add_group(group)
            self._seat(group)

    def _seat(self, group: Group) -> None:
        group.agent, group.samples = self, self._samples
