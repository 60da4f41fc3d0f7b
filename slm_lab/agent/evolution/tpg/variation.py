"""The first teams, and the children of later ones."""

import math

import numpy as np

from slm_lab.agent.evolution.tpg.graph import ATOMIC, Bidder, Graph
from slm_lab.agent.evolution.tpg.instructions import OPERATION, SOURCES
from slm_lab.agent.evolution.tpg.machine import Machine
from slm_lab.agent.evolution.tpg.settings import TPGSettings


class Breeder:
    """Adds one generation's teams to a `graph` of survivors. They point only at those, so no cycle can form."""

    def __init__(self, settings: TPGSettings, machine: Machine, graph: Graph, rng: np.random.Generator) -> None:
        self.settings, self.machine, self.graph, self.rng = settings, machine, graph, rng
        self.born: list[Bidder] = []  # numbered after the graph's
        self.targets: list[int] = graph.targets.tolist()  # of both

    def found(self) -> Graph:
        """The first generation."""
        settings, machine, teams = self.settings, self.machine, []
        for _ in range(settings.population):
            actions = [self._below(machine.choices) for _ in range(self._between(2, settings.initial_team_size))]
            actions[1] = self._other(machine.choices, actions[0])
            teams.append([self._add(self._random_learner(action)) for action in actions])
        return self.graph.extended(teams, self.born)

    def breed(self, parents: np.ndarray, generation: int) -> Graph:
        """The graph with children enough to fill the population. There is always one, so that evolution goes on."""
        settings, graph = self.settings, self.graph
        every = settings.rampancy_every
        rampant = every and generation % every == 0 and generation > every
        counted = set(range(graph.teams) if settings.population_counts == "teams" else graph.is_root().nonzero()[0])
        children: list[list[int]] = []
        while not children or len(counted) + len(children) < settings.population:
            team = graph.team(parents[self._below(len(parents))])
            for _ in range(self._between(*settings.rampancy_rounds) if rampant else 1):
                self.mutate_team(team)
            children.append(team)
            if settings.population_counts == "roots":
                counted.difference_update(self.targets[member] for member in team)
        grown = graph.extended(children, self.born)
        return grown.only(np.ones(grown.teams, bool)) if rampant else grown  # a round may drop another's learners

    def mutate_team(self, team: list[int]) -> None:
        settings, survivors = self.settings, self.graph.learners
        barred = {member for member in team if member < survivors}
        attempt = 1
        while len(team) > 2 and self._chance(settings.p_delete_learner**attempt):
            del team[self._other(len(team), self._sole_atomic(team))]
            attempt += 1
        attempt = 1
        while (
            len(team) < (settings.max_team_size or math.inf)
            and len(barred) < survivors
            and self._chance(settings.p_add_learner**attempt)
        ):
            while (member := self._below(survivors)) in barred:
                pass
            barred.add(member)
            team.append(member)
            attempt += 1
        for place, member in enumerate(team):
            if self._chance(settings.p_mutate_learner):
                learner = self.graph.learner(member) if member < survivors else self.born[member - survivors]
                team[place] = self._add(self.mutate_learner(learner, place == self._sole_atomic(team)))

    def mutate_learner(self, learner: Bidder, stay_atomic: bool) -> Bidder:
        p_program, p_action = self.settings.p_mutate_program, self.settings.p_mutate_action
        if self._chance(p_program / (p_program + p_action - p_program * p_action)):
            learner = learner._replace(program=self.mutate_program(learner.program, self.machine.registers[0]))
            if not self._chance(p_action):
                return learner
        return self.mutate_action(learner, stay_atomic)

    def mutate_action(self, learner: Bidder, stay_atomic: bool) -> Bidder:
        settings, machine, atomic = self.settings, self.machine, learner.target == ATOMIC
        if not (atomic and machine.outputs and self._chance(settings.p_action_program)):
            can_point = not stay_atomic and self.graph.teams > (0 if atomic else 1)
            if can_point and not self._chance(settings.p_atomic):
                return learner._replace(target=self._other(self.graph.teams, None if atomic else learner.target))
            if not atomic or machine.choices > 1:
                action = self._other(machine.choices, learner.action if atomic else None)
                return learner._replace(action=action, target=ATOMIC)
        if not machine.outputs:  # the task has a single action
            return learner
        return learner._replace(action_program=self.mutate_program(learner.action_program, machine.registers[1]))

    def mutate_program(self, parent: np.ndarray, registers: int) -> np.ndarray:
        """A copy that differs."""
        settings, program = self.settings, parent.copy()
        while program.tobytes() == parent.tobytes():
            if len(program) > 1 and self._chance(settings.p_delete_instruction):
                at = self._below(len(program))
                program = np.concatenate([program[:at], program[at + 1 :]])
            if self._chance(settings.p_mutate_instruction):
                field = self._below(4)
                program[self._below(len(program)), field] = self._random_instruction(registers)[field]
            if len(program) > 1 and self._chance(settings.p_swap_instructions):
                one = self._below(len(program))
                other = self._other(len(program), one)
                program[one], program[other] = program[other], program[one].copy()
            if len(program) < settings.max_program_size and self._chance(settings.p_add_instruction):
                at, new = self._below(len(program) + 1), np.array([self._random_instruction(registers)], np.int32)
                program = np.concatenate([program[:at], new, program[at:]])
        return program

    def _random_learner(self, action: int) -> Bidder:
        settings, machine = self.settings, self.machine
        size = self._between(1, settings.initial_program_size)
        action_size = self._between(1, settings.initial_action_program_size) if machine.outputs else 0
        program = self._random_program(size, machine.registers[0])
        return Bidder(program, self._random_program(action_size, machine.registers[1]), action)

    def _random_program(self, size: int, registers: int) -> np.ndarray:
        operations = self.machine.operations
        program = (self.rng.random((size, 4)) * (2, len(operations), registers, SOURCES)).astype(np.int32)
        program[:, OPERATION] = np.array(operations)[program[:, OPERATION]]
        return program

    def _random_instruction(self, registers: int) -> list[int]:
        return self._random_program(1, registers)[0].tolist()

    def _add(self, learner: Bidder) -> int:
        self.born.append(learner)
        self.targets.append(learner.target)
        return len(self.targets) - 1

    def _sole_atomic(self, team: list[int]) -> int | None:
        """Its place in the team, if there is only one."""
        targets = [self.targets[member] for member in team]
        return targets.index(ATOMIC) if targets.count(ATOMIC) == 1 else None

    def _chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _below(self, count: int) -> int:
        return int(self.rng.random() * count)  # several times quicker than rng.integers

    def _between(self, fewest: int, most: int) -> int:
        return fewest + self._below(most - fewest + 1)

    def _other(self, count: int, but: int | None) -> int:
        """Uniform below `count`. It is not `but`, unless there is nothing else."""
        return self._below(count) if but is None else (but + 1 + self._below(count - 1)) % count
