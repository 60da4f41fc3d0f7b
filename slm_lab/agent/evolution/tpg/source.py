"""A champion as the text of a Python module that needs only numpy."""

from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np
from gymnasium import spaces

from slm_lab.agent.evolution.base import Genomes
from slm_lab.agent.evolution.tpg import instructions as op
from slm_lab.agent.evolution.tpg.controller import numbered_choices, write_chances
from slm_lab.agent.evolution.tpg.graph import ATOMIC, Graph
from slm_lab.agent.evolution.tpg.inputs import Inputs, is_rgb
from slm_lab.agent.evolution.tpg.settings import TPGSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.group import Group
from slm_lab.space.leaves import choices, leaves, nest
from slm_lab.space.observations import Part
from slm_lab.space.seat_ids import SEAT, bare_path

# What each operation makes of its destination register, x, and its source, y.
_FORMULAS = {
    op.ADD: "{x} = finite({x} + {y})",
    op.SUBTRACT: "{x} = finite({x} - {y})",
    op.DOUBLE: "{x} = finite({x} * 2)",
    op.HALVE: "{x} = {x} / 2",
    op.NEGATE: "{x} = -{x} if {x} < {y} else {x}",
    op.MULTIPLY: "{x} = finite({x} * {y})",
    op.DIVIDE: "{x} = finite({x} / {y}) if {y} else {x}",
    op.COS: "{x} = math.cos({y})",
    op.LOG: "{x} = math.log({y}) if {y} > 0 else {x}",
    op.EXP: "{x} = exp({y})",
    op.READ: "{x} = {y}",
    op.WRITE: "memory.write(r)",
}


class _Code(str):
    """An expression, which stays one inside the `repr` of a dict or a tuple."""

    def __repr__(self) -> str:
        return str(self)


def to_python(settings: TPGSettings, champion: Genomes, group: Group, seat_index: int | None, seed: int) -> str:
    """For the spaces of `group`. `seed` is that of the memory's writes, in every episode."""
    graph, actions = Graph.of(champion), group.actions
    registers, inputs = champion["registers"].tolist(), Inputs(group.states, settings.pack_rgb).count
    outputs = actions.width if settings.real_actions else actions.continuous
    chosen = numbered_choices(graph.actions, np.array(actions.branches, np.int64)).tolist()

    def program(name: str, code: np.ndarray, own_registers: int) -> dict[str, Any]:
        sizes = own_registers, inputs, (settings.memory_rows, registers[0])
        return {"name": name, "lines": [_statement(instruction, *sizes) for instruction in code.tolist()]}

    programs, bidders = [], []
    for index in range(graph.learners):
        bidder, fields = graph.learner(index), [f"bid_{index}"]
        programs.append(program(f"bid_{index}", bidder.program, registers[0]))
        if bidder.target != ATOMIC:
            fields.append(f"team={bidder.target}")
        elif actions.branches and not settings.real_actions:
            fields.append(f"choices={tuple(chosen[index])}")
        if bidder.target == ATOMIC and outputs:
            programs.append(program(f"outputs_{index}", bidder.action_program, registers[1]))
            fields.append(f"outputs=outputs_{index}")
        bidders.append(f"Bidder({', '.join(fields)})")

    loader = jinja2.PackageLoader(__package__, "")
    templates = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    return templates.get_template("champion.py.jinja").render(
        settings=settings,
        by_team=settings.traversal == "team",
        programs=programs,
        bidders=bidders,
        teams=[graph.team(team) for team in range(graph.teams)],
        root=int(champion["roots"][0]),
        registers=registers,
        outputs=outputs,
        inputs=[_reading(part, settings.pack_rgb, seat_index) for part in group.states.parts],
        frames=int(group.states.frames),
        branches=list(actions.branches),
        decoding=list(_decoding(actions)),
        masked="mask" in group.rows.percept,
        mask_in_observation=group.states.has_mask,
        chances=settings.memory_writes and write_chances(settings.memory_writes, settings.memory_rows).tolist(),
        seed=seed,
    )


def _statement(instruction: list[int], registers: int, inputs: int, memory: tuple[int, int]) -> str:
    operation, source = instruction[op.OPERATION], instruction[op.SOURCE]
    if operation == op.READ:
        row, column = divmod(source % (memory[0] * memory[1]), memory[1])
        value = f"memory.cells[{row}][{column}]"
    else:
        value = f"x[{source % inputs}]" if instruction[op.MODE] == op.INPUT else f"r[{source % registers}]"
    return _FORMULAS[operation].format(x=f"r[{instruction[op.DESTINATION]}]", y=value)


def _reading(part: Part, pack_rgb: bool, seat_index: int | None) -> str:
    """An expression for the inputs that one part of the observation gives."""
    keys = "".join(f"[{key!r}]" for key in bare_path(part.path))
    value = str(seat_index) if seat_index is not None and part.path == (SEAT,) else f"observation{keys}"
    if part.one_hot:
        counts, starts = choices(part.space)
        return f"one_hot({value}, {counts.tolist()}, {starts.tolist()})"
    if pack_rgb and is_rgb(part):
        return f"np.reshape({value}, (-1, 3)) @ [65536, 256, 1]"
    return f"np.ravel({value}).astype(np.float32)"


def _decoding(actions: ActionCodec) -> Iterator[str]:
    """The statements that turn `choices` and `outputs` into an action of the environment."""
    if actions.branches:
        yield f"choices = np.add(choices, {actions.first.tolist()})"
    if actions.continuous:
        yield f"limits = np.array({np.where(actions.bounded, 1, np.finfo(np.float32).max).tolist()})"
        scaled = (
            f"np.float32(np.clip(outputs, -limits, limits)) * {actions.radius.tolist()} + {actions.middle.tolist()}"
        )
        yield f"values = np.clip({scaled}, {actions.low.tolist()}, {actions.high.tolist()})"
    parts, taken = [], {"choices": 0, "values": 0}
    for _, leaf in leaves(actions.space, "action"):
        source = "values" if isinstance(leaf, spaces.Box) else "choices"
        start, taken[source] = taken[source], taken[source] + int(np.prod(leaf.shape))
        rounding = ".round()" * (source == "values" and leaf.dtype.kind != "f")
        array = f"{source}[{start}:{taken[source]}]{rounding}.astype({leaf.dtype.name!r}).reshape({leaf.shape})"
        parts.append(_Code(f"int(choices[{start}])" if isinstance(leaf, spaces.Discrete) else array))
    yield f"return {nest(actions.space, iter(parts))!r}"
