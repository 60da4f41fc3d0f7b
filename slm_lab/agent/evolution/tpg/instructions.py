"""What an instruction is, and which instructions can change a program's result.

A program is int32 [instruction, field]. An operation takes x from the destination register and y from the source, and
its result replaces x.
"""

import numba
import numpy as np

MODE, OPERATION, DESTINATION, SOURCE = range(4)
REGISTER, INPUT = range(2)  # the modes
SOURCES = 2**31 - 1  # taken modulo the count of registers, inputs or cells, so that every one of them is in reach

NAMES = ("add", "subtract", "double", "halve", "negate", "multiply", "divide", "cos", "log", "exp", "read", "write")
ADD, SUBTRACT, DOUBLE, HALVE, NEGATE, MULTIPLY, DIVIDE, COS, LOG, EXP, READ, WRITE = range(len(NAMES))
_SETS = {
    "basic": (ADD, SUBTRACT, DOUBLE, HALVE, NEGATE),
    "full": (ADD, SUBTRACT, DOUBLE, HALVE, NEGATE, COS, LOG, EXP),
    "robo": (ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE, COS),
}


def operation_set(name: str, memory: bool) -> tuple[int, ...]:
    return _SETS[name] + (READ, WRITE) * memory


@numba.njit(cache=True)
def find_live(
    code: np.ndarray, starts: np.ndarray, registers: np.ndarray, outputs: np.ndarray, kept: bool
) -> np.ndarray:
    """Whether each instruction can reach a memory write, or one of its program's leading `outputs` registers.

    Bid and action programs alternate, and `registers` and `outputs` have an entry for each kind. Where registers are
    `kept`, what a run needs at its start is needed at the end of the run before: hence the fixed point.
    """
    live = np.zeros(len(code), np.bool_)
    at_end, needed = np.zeros(registers[1], np.bool_), np.zeros(registers[1], np.bool_)
    for program in range(len(starts) - 1):
        count = registers[program % 2]
        for register in range(count):
            at_end[register] = register < outputs[program % 2]
        growing = True
        while growing:
            for register in range(count):
                needed[register] = at_end[register]
            for at in range(starts[program + 1] - 1, starts[program] - 1, -1):
                operation, destination = code[at, OPERATION], code[at, DESTINATION]
                if operation == WRITE:
                    live[at] = True
                    for register in range(registers[0]):
                        needed[register] = True
                elif needed[destination]:
                    live[at] = True
                    needed[destination] = operation not in (COS, EXP, READ)  # a failed LOG leaves x
                    if code[at, MODE] == REGISTER and operation not in (DOUBLE, HALVE, READ):
                        needed[code[at, SOURCE] % count] = True
            growing = False
            for register in range(count):
                if kept and needed[register] and not at_end[register]:
                    at_end[register] = growing = True
    return live
