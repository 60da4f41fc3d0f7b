"""What the programs of one population have to work with, whichever task they play."""

import math
from collections.abc import Sequence

import numpy as np

from slm_lab.agent.evolution.base import Genomes
from slm_lab.agent.evolution.tpg.graph import Graph
from slm_lab.agent.evolution.tpg.instructions import HALVE, REGISTER, find_live, operation_set
from slm_lab.agent.evolution.tpg.settings import TPGSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.spec.errors import SpecError

MAX_CHOICES = 2**31


class Machine:
    """An atomic action is one of `choices`, with the leading `outputs` registers of an action program."""

    def __init__(self, settings: TPGSettings, tasks: Sequence[ActionCodec]) -> None:
        real = settings.real_actions
        self.choices = 1 if real else max(math.prod(actions.branches) for actions in tasks)
        if self.choices > MAX_CHOICES:
            raise SpecError(
                "there are too many discrete actions to number. Set this to true.", "algorithm", "real_actions"
            )
        self.outputs = max(actions.width if real else actions.continuous for actions in tasks)
        self.registers = settings.registers, max(settings.registers, self.outputs)  # of a bid and an action program
        self.operations = operation_set(settings.operations, bool(settings.memory_writes))
        self._keep_registers = settings.keep_registers

    def live(self, graph: Graph) -> np.ndarray:
        """Whether each instruction can change a decision."""
        registers, outputs = np.array(self.registers), np.array([1, self.outputs])
        return find_live(graph.code, graph.program_starts, registers, outputs, self._keep_registers)

    def pack(self, graph: Graph, roots: np.ndarray) -> Genomes:
        """These teams as individuals, without their dead instructions."""
        graph, roots = graph.below(roots)
        sizes = {"registers": np.array(self.registers), "choices": np.array([self.choices])}
        return graph.with_code(self.live(graph)).arrays() | sizes | {"roots": roots}

    def unpack(self, genomes: Genomes) -> Graph:
        """A graph to breed from. A program that was all dead gets one instruction, which halves a 0."""
        graph, idle = Graph.of(genomes), np.array([[REGISTER, HALVE, 0, 0]], np.int32)
        learners = [graph.learner(index) for index in range(graph.learners)]
        for index, learner in enumerate(learners):
            acting = learner.action_program if len(learner.action_program) or not self.outputs else idle
            bidding = learner.program if len(learner.program) else idle
            learners[index] = learner._replace(program=bidding, action_program=acting)
        return Graph.empty().extended([graph.team(team) for team in range(graph.teams)], learners)
