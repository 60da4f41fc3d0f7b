"""The kernels that run programs and follow bids through a graph. Their code has had its sources made addresses."""

import math
import sys

import numba
import numpy as np

from slm_lab.agent.evolution import splitmix
from slm_lab.agent.evolution.tpg import instructions as op
from slm_lab.agent.evolution.tpg.graph import ATOMIC
from slm_lab.agent.evolution.tpg.inputs import BYTE, FLOAT

LARGEST = sys.float_info.max
STEPS, SEED, WRITES = range(3)  # the columns of `counters`


@numba.njit(cache=True, error_model="numpy")
def decide(
    rows: np.ndarray,
    who: np.ndarray,
    floats: np.ndarray,
    pixels: np.ndarray,
    graph: tuple[np.ndarray, ...],
    code: np.ndarray,
    slots: np.ndarray,
    first_slots: np.ndarray,
    registers: np.ndarray,
    ran: np.ndarray,
    counters: np.ndarray,
    memory: tuple[np.ndarray, ...],
    rules: tuple[int, ...],
    winners: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Find the atomic learner that wins in each of `rows`, and the leading registers of its action program.

    A learner's bid registers, and then its action registers, are `registers[first_slots[row] + slots[who[row], it]]`.
    `ran` has the step on which each of those slots last bid.
    """
    roots, team_starts, members, targets, program_starts = graph
    bid_registers, keep_registers, by_team = rules
    passed = np.empty(len(targets) + 1, np.int64)  # the teams, or the learners, of this decision so far
    for index in range(len(rows)):
        row = rows[index]
        individual, step = who[row], counters[row, STEPS] + 1
        counters[row, STEPS] = step
        if step == 1:
            for slot in range(first_slots[row], first_slots[row + 1]):
                ran[slot] = 0
        team, depth, winner = roots[individual], 0, ATOMIC
        while team != ATOMIC:
            passed[depth] = team if by_team else winner
            depth += 1
            highest = -math.inf
            for place in range(team_starts[team], team_starts[team + 1]):
                learner = members[place]
                eligible = True
                for earlier in range(depth):
                    eligible &= passed[earlier] != (targets[learner] if by_team else learner)
                if not eligible:
                    continue
                slot = first_slots[row] + slots[individual, learner]
                if ran[slot] != step:
                    if not (ran[slot] and keep_registers):
                        for register in range(registers.shape[1]):
                            registers[slot, register] = 0.0
                    ran[slot] = step
                    lines = program_starts[2 * learner], program_starts[2 * learner + 1]
                    _run(code, lines, registers[slot], floats, pixels, row, individual, counters, memory)
                if registers[slot, 0] > highest:
                    highest, winner = registers[slot, 0], learner
            team = targets[winner]
        winners[index] = winner
        if outputs.shape[1]:
            written = registers[first_slots[row] + slots[individual, winner]][bid_registers:]
            lines = program_starts[2 * winner + 1], program_starts[2 * winner + 2]
            _run(code, lines, written, floats, pixels, row, individual, counters, memory)
            for register in range(outputs.shape[1]):
                outputs[index, register] = written[register]


@numba.njit(cache=True, error_model="numpy")
def _run(
    code: np.ndarray,
    lines: tuple[int, int],
    registers: np.ndarray,
    floats: np.ndarray,
    pixels: np.ndarray,
    row: int,
    individual: int,
    counters: np.ndarray,
    memory: tuple[np.ndarray, ...],
) -> None:
    cells, chances, readable, readable_starts = memory
    for at in range(np.uint64(lines[0]), np.uint64(lines[1])):  # unsigned, to save numba's test for a negative index
        mode, operation = code[at, op.MODE], code[at, op.OPERATION]
        destination, source = code[at, op.DESTINATION], code[at, op.SOURCE]
        x = registers[destination]
        if operation >= op.READ:
            y = 0.0
        elif mode == op.REGISTER:
            y = registers[source]
        elif mode == FLOAT:
            y = float(floats[row, source])
        elif mode == BYTE:
            y = float(pixels[row, source])
        else:
            y = 65536.0 * pixels[row, source] + 256.0 * pixels[row, source + 1] + pixels[row, source + 2]
        if operation == op.ADD:
            x += y
        elif operation == op.SUBTRACT:
            x -= y
        elif operation == op.DOUBLE:
            x *= 2
        elif operation == op.HALVE:
            x /= 2
        elif operation == op.NEGATE:
            x = -x if x < y else x
        elif operation == op.MULTIPLY:
            x *= y
        elif operation == op.DIVIDE:
            x = x / y if y != 0 else x
        elif operation == op.COS:
            x = math.cos(y)
        elif operation == op.LOG:
            x = math.log(y) if y > 0 else x
        elif operation == op.EXP:
            x = math.exp(y)
        elif operation == op.READ:
            x = cells[row, source // cells.shape[2], source % cells.shape[2]]
        else:
            # Each cell has a draw of its own, so leaving out those that the individual never reads changes nothing.
            counters[row, WRITES] += 1
            key = _mix(_mix(np.uint64(counters[row, SEED])) + np.uint64(counters[row, WRITES]))
            for place in range(readable_starts[individual], readable_starts[individual + 1]):
                line, column = readable[place, 0], readable[place, 1]
                if _mix(key + np.uint64(line * cells.shape[2] + column)) / 2.0**64 < chances[line]:
                    cells[row, line, column] = registers[column]
        if not abs(x) <= LARGEST:
            x = 0.0 if math.isnan(x) else math.copysign(LARGEST, x)
        registers[destination] = x


@numba.njit(cache=True)
def _mix(count: np.uint64) -> np.uint64:
    return splitmix.output(count * splitmix.INCREMENT)
