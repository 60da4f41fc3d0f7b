"""An agent: an algorithm, seated in an AEB space."""

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.volume import DataSpace


class Agent:
    """Evaluation seats the same algorithm in a space of its own, where it is `greedy` and learns nothing."""

    saved = ("algorithm", "rng")

    def __init__(
        self, algorithm: Algorithm, a: int, aeb_space: AEBSpace, rng: np.random.Generator, greedy: bool = False
    ) -> None:
        self.algorithm, self.a, self.rng, self.greedy = algorithm, a, rng, greedy
        self.body_a, self.action_a = aeb_space.body_space.for_agent(a), aeb_space.action.for_agent(a)
        self.loss_a, self.explore_var_a = aeb_space.loss.for_agent(a), aeb_space.explore_var.for_agent(a)
        self.groups = self.body_a.groups
        self._clocks = list({group.e: group.clock for group in self.groups}.values())
        for body in aeb_space.bodies:
            if body.group.a == a:
                body.memory = algorithm.memory

    def space_act(self, state_a: DataSpace) -> DataSpace:
        """Choose an action for every row. Only those of due rows take effect."""
        self.algorithm.space_act(state_a, self.action_a, self.rng, self.greedy)
        return self.action_a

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
