"""Program graphs at play."""

import numpy as np

from slm_lab.agent.evolution.base import Controller, Genomes
from slm_lab.agent.evolution.tpg.graph import Graph
from slm_lab.agent.evolution.tpg.inputs import Inputs
from slm_lab.agent.evolution.tpg.instructions import INPUT, MODE, OPERATION, READ, SOURCE
from slm_lab.agent.evolution.tpg.interpreter import SEED, decide
from slm_lab.agent.evolution.tpg.settings import TPGSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns


def write_chances(distribution: str | None, rows: int) -> np.ndarray:
    """The chance that a write reaches a cell, for each row of the memory."""
    distance = np.floor(abs(np.arange(rows) - (rows - 1) / 2))
    if distribution == "quadratic":
        return 0.25 - (distance / rows) ** 2
    scale = 0.5 if distribution == "cauchy_half" else 1.0
    return scale / (np.pi * (distance**2 + scale**2))


def numbered_choices(numbers: np.ndarray, branches: np.ndarray) -> np.ndarray:
    """The choice that each number stands for in each branch, as [number, branch]."""
    place_values = np.cumprod(branches) // branches
    return numbers[:, None] // place_values % branches


class GraphController(Controller):
    """Each row has its own memory, and its own registers for every learner that its individual can reach."""

    settings: TPGSettings
    saved = ("registers", "ran", "counters", "memory")

    def __init__(
        self, settings: TPGSettings, states: StateCodec, actions: ActionCodec, genomes: Genomes, who: np.ndarray
    ) -> None:
        super().__init__(settings, states, actions, genomes, who.astype(np.int64))
        graph, sizes = Graph.of(genomes), genomes["registers"]
        self._inputs = Inputs(states, settings.pack_rgb)
        self._graph = genomes["roots"], graph.team_starts, graph.members, graph.targets, graph.program_starts
        self._rules = int(sizes[0]), int(settings.keep_registers), int(settings.traversal == "team")
        self._branches = np.array(actions.branches, np.int64)
        self._outputs = actions.width if settings.real_actions else actions.continuous
        self._limits = np.where(actions.bounded, 1, np.finfo(np.float32).max)
        if not settings.real_actions:
            self._choices = numbered_choices(graph.actions, self._branches)

        reached = graph.reach(genomes["roots"])[1]
        self._slots = np.cumsum(reached, axis=1, dtype=np.int32) - 1
        self._first_slots = np.append(0, np.cumsum(self._slots[who, -1] + 1, dtype=np.int64))
        self.registers = np.zeros((self._first_slots[-1], sizes.sum() if self._outputs else sizes[0]))
        self.ran, self.counters = np.zeros(len(self.registers), np.int64), np.zeros((len(who), 3), np.int64)
        self.memory = np.zeros((len(who), settings.memory_rows if settings.memory_writes else 0, sizes[0]))

        program = graph.program_of()
        self._code = self._address(graph.code, sizes[program % 2])
        reads = (graph.code[:, OPERATION] == READ).nonzero()[0]
        self._writing = self._plan_writes(reached[:, program[reads] // 2], self._code[reads, SOURCE])

    def begin(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.counters[rows], self.memory[rows] = 0, 0  # the kernel clears a learner's registers as it first bids
        self.counters[rows, SEED] = seeds

    def act(self, percept: Columns, rows: np.ndarray, action: np.ndarray) -> None:
        winners, outputs = np.empty(len(rows), np.int64), np.empty((len(rows), self._outputs))
        floats, pixels = self._inputs.views(percept["state"])
        decide(
            *(np.ascontiguousarray(rows, np.int64), self.who, floats, pixels, self._graph, self._code),
            *(self._slots, self._first_slots, self.registers, self.ran, self.counters),
            *((self.memory, *self._writing), self._rules, winners, outputs),
        )
        if branches := len(self._branches):
            if self.settings.real_actions:
                choices = (np.floor(outputs[:, :branches]) % self._branches).astype(np.int64)
            else:
                choices = self._choices[winners]
            action[rows, :branches] = self._legal(choices, percept["mask"][rows]) if "mask" in percept else choices
        if continuous := self.actions.continuous:
            action[rows, branches:] = outputs[:, -continuous:].clip(-self._limits, self._limits)

    def _address(self, genes: np.ndarray, registers: np.ndarray) -> np.ndarray:
        """The code with each source made the address of a register, an input or a cell."""
        code, sources = genes.astype(np.uint32), genes[:, SOURCE]
        code[:, SOURCE] = sources % registers
        reading = (genes[:, MODE] == INPUT).nonzero()[0]
        code[reading, MODE], code[reading, SOURCE] = self._inputs.locate(sources[reading])
        reading = (genes[:, OPERATION] == READ).nonzero()[0]
        code[reading, SOURCE] = sources[reading] % self.memory[0].size
        return code

    def _plan_writes(self, reached: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, ...]:
        """From each read's cell, and whether each individual reaches it: the chances, and the cells worth writing."""
        readable = np.zeros((len(reached), *self.memory.shape[1:]), bool)
        individuals, reads = reached.nonzero()
        readable.reshape(len(reached), -1)[individuals, cells[reads]] = True
        places = np.argwhere(readable)
        starts = np.searchsorted(places[:, 0], np.arange(len(reached) + 1))
        return write_chances(self.settings.memory_writes, self.memory.shape[1]), places[:, 1:].copy(), starts

    def _legal(self, choices: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """An illegal choice gives way to the next legal one, round and round."""
        for branch, legal in enumerate(np.split(mask, np.cumsum(self._branches)[:-1], axis=1)):
            count = legal.shape[1]
            choices[:, branch] = np.where(legal, (np.arange(count) - choices[:, [branch]]) % count, count).argmin(1)
        return choices
