"""What programs compute, and what graphs decide."""

import math
import sys

import numpy as np
import pytest
from gymnasium import spaces

from slm_lab.agent.evolution.tpg import instructions as op
from slm_lab.agent.evolution.tpg.controller import write_chances
from slm_lab.agent.evolution.tpg.graph import Bidder, Graph
from slm_lab.agent.evolution.tpg.instructions import ADD, INPUT, READ, REGISTER, WRITE
from slm_lab.agent.evolution.tpg.machine import Machine
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from tests.evolution.tpg_support import (
    FOUR,
    THREE_WAYS,
    Player,
    actions_of,
    bidder,
    calculator,
    drift,
    program,
    settings,
    tpg,
)


@pytest.mark.parametrize(
    ("operation", "x", "y", "result"),
    [
        (op.ADD, 3, 2, 5),
        (op.SUBTRACT, 3, 2, 1),
        (op.DOUBLE, 3, 2, 6),
        (op.HALVE, 3, 2, 1.5),
        (op.NEGATE, 1, 2, -1),
        (op.NEGATE, 2, 2, 2),
        (op.MULTIPLY, 3, 2, 6),
        (op.DIVIDE, 3, 2, 1.5),
        (op.DIVIDE, 3, 0, 3),
        (op.COS, 3, 2, math.cos(2)),
        (op.LOG, 3, 2, math.log(2)),
        (op.LOG, 3, 0, 3),
        (op.EXP, 3, 2, math.exp(2)),
    ],
)
def test_operations(operation, x, y, result):
    assert calculator((INPUT, ADD, 0, 0), (INPUT, operation, 0, 1)).act([x, y, 0, 0]) == pytest.approx([result])


@pytest.mark.parametrize(("operation", "sign"), [(ADD, 1), (op.SUBTRACT, -1)])
def test_an_overflow_becomes_the_largest_number(operation, sign):
    player = calculator((INPUT, op.EXP, 1, 0), (REGISTER, operation, 0, 1), (INPUT, op.DOUBLE, 0, 0))
    assert player.act([1000, 0, 0, 0]) == [sign * np.finfo(np.float32).max]
    assert player.controller.registers[0, 8] == sign * sys.float_info.max


def test_registers_last_for_an_episode():
    kept, cleared = calculator((INPUT, ADD, 0, 1)), calculator((INPUT, ADD, 0, 1), keep_registers=False)
    assert [[player.act([0, 2, 0, 0]) for _ in range(2)] for player in (kept, cleared)] == [[[2], [4]], [[2], [2]]]
    kept.begin()
    assert kept.act([0, 2, 0, 0]) == [2]


def test_the_highest_bid_leads_to_an_action_and_the_earliest_wins_a_tie():
    learners = [bidder(0, 0), bidder(1, 1), bidder(2, 2), bidder(3, target=0)]
    player = Player([[0, 1], [2, 3]], learners)
    for state, action in [([9, 0, 2, 1], 2), ([0, 1, 0, 1], 1), ([1, 0, 0, 1], 0), ([0, 0, 0, 1], 0), ([0] * 4, 2)]:
        player.begin()  # which must clear the registers of the lower team too
        assert player.act(state) == [action]


def test_a_learner_in_two_teams_runs_once_a_step():
    player = Player([[0, 1], [0, 2]], [bidder(0, 0), bidder(1, 1), bidder(2, target=0)])
    assert player.act([2, 3, 9, 0]) == [1]  # twice would bid 4


@pytest.mark.parametrize(("traversal", "action"), [("team", 1), ("learner", 0)])
def test_the_traversals_differ_on_a_cycle(traversal, action):
    learners = [bidder(0, 0), bidder(1, target=1), bidder(0, 1), bidder(1, target=0)]
    assert Player([[0, 1], [2, 3]], learners, root=0, traversal=traversal).act([0, 1, 0, 0]) == [action]


def test_actions_of_every_kind():
    lines = [(INPUT, ADD, register, register) for register in range(3)]
    state = [-3.5, 0.25, 7, 0]
    assert calculator(*lines, actions=spaces.Box(-2, 2, (3,))).act(state) == [-1, 0.25, 1]
    assert calculator(*lines, actions=spaces.MultiDiscrete([3, 4, 5]), real_actions=True).act(state) == [2, 0, 2]
    both = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,)), spaces.MultiDiscrete([3, 4])])
    assert Player([[0, 1]], [bidder(1, 7, acts=lines), bidder(0)], actions=both).act(state) == [1, 2, -3.5, 0.25]


def test_an_illegal_choice_gives_way_to_the_next():
    player = Player([[0, 1]], [bidder(0, 1), bidder(0, 0)])
    masks = np.array([[[1, 1, 1]], [[1, 0, 1]], [[1, 0, 0]]], bool)
    assert [player.act([0] * 4, mask=mask) for mask in masks] == [[1], [2], [0]]


def test_an_action_may_be_wider_than_the_registers():
    algorithm = tpg([(FOUR, spaces.Box(-1, 1, (12,)))], registers=2, initial_action_program_size=64)
    states = np.ones((3, 16, 4), np.float32)
    assert actions_of(algorithm, algorithm.pack(0, 16), range(16), states, [0] * 16).any((0, 1)).all()


def test_every_register_is_an_operand_however_few_the_inputs():
    assert calculator((INPUT, ADD, 7, 1), (REGISTER, ADD, 0, 15)).act([0, 5, 0, 0]) == [5]
    assert set(tpg().graph.code[:, op.SOURCE] % 8) == set(range(8))


def read_inputs(codec, state, count, **keys):
    lines = [(INPUT, ADD, source, source) for source in range(count)]
    return calculator(*lines, states=codec, actions=spaces.Box(-np.inf, np.inf, (count,)), **keys).act(state)


def test_pixels_are_packed():
    codec, image = StateCodec(spaces.Box(0, 255, (1, 2, 3), np.uint8)), [[[1, 2, 3], [255, 0, 7]]]
    assert read_inputs(codec, image, 3) == [0x010203, 0xFF0007, 0x010203]
    assert read_inputs(codec, image, 7, pack_rgb=False) == [1, 2, 3, 255, 0, 7, 1]


def test_mixed_and_stacked_states():
    image, ram = spaces.Box(0, 255, (1, 1, 3), np.uint8), spaces.Box(0, 255, (2,), np.uint8)
    codec = StateCodec(spaces.Dict(image=image, ram=ram, speed=spaces.Box(-9, 9, (2,))))
    frames = np.zeros((2, *codec.shape), codec.dtype)
    codec.write(frames, 0, {"image": [[[0, 1, 2]]], "ram": [3, 4], "speed": [0.5, -6]})
    codec.write(frames, 1, {"image": [[[1, 0, 0]]], "ram": [5, 6], "speed": [7, 8.5]})
    assert read_inputs(codec.widened(2), frames, 11) == [0.5, -6, 258, 3, 4, 7, 8.5, 65536, 5, 6, 0.5]


@pytest.mark.parametrize(("distribution", "cells"), [("quadratic", 135.3), ("cauchy", 10.5), ("cauchy_half", 13.8)])
def test_a_write_follows_its_distribution_and_every_cell_can_be_read(distribution, cells):
    chances = write_chances(distribution, 100)
    assert 8 * chances.sum() == pytest.approx(cells, abs=0.06)
    fill = [(INPUT, ADD, register, register) for register in range(8)]
    reads = [(INPUT, READ, cell, cell) for cell in range(800)]
    wide = spaces.Box(-np.inf, np.inf, (800,))
    player, seen = calculator(*fill, (INPUT, WRITE, 0, 0), *reads, actions=wide, memory_writes=distribution), []
    for seed in [*range(1000), 0]:
        player.begin(seed)
        seen.append(player.act([1, 2, 3, 4]))
    assert seen[-1] == seen[0] != seen[1]
    seen = np.reshape(seen[:-1], (1000, 100, 8))
    assert ((seen == 0) | (seen == [1, 2, 3, 4] * 2)).all()
    assert (abs((seen > 0).mean((0, 2)) - chances) < 5 * np.sqrt(chances / 8000)).all()


def test_each_write_of_an_episode_draws_anew():
    lines = (INPUT, ADD, 1, 0), (INPUT, WRITE, 0, 0), (INPUT, READ, 0, 8 * 50 + 1)
    player = calculator(*lines, memory_writes="quadratic")
    assert len({player.act([1, 0, 0, 0])[0] for _ in range(400)}) == pytest.approx(100, abs=30)


@pytest.mark.parametrize(
    ("lines", "kept", "cleared"),
    [
        ([(INPUT, ADD, 1, 0), (INPUT, ADD, 0, 0)], [0, 1], [0, 1]),
        (
            [(REGISTER, ADD, 0, 1), (REGISTER, ADD, 1, 2), (INPUT, ADD, 2, 0), (INPUT, ADD, 3, 0)],
            [1, 1, 1, 0],
            [1, 0, 0, 0],
        ),
        ([(INPUT, ADD, 0, 0), (INPUT, op.COS, 0, 0)], [0, 1], [0, 1]),
        ([(INPUT, ADD, 0, 0), (INPUT, op.LOG, 0, 0)], [1, 1], [1, 1]),
        ([(INPUT, ADD, 1, 0), (REGISTER, op.DOUBLE, 0, 1)], [0, 1], [0, 1]),
        ([(INPUT, ADD, 5, 0), (INPUT, WRITE, 3, 0), (INPUT, ADD, 6, 0)], [1, 1, 1], [1, 1, 0]),
    ],
)
def test_live_instructions(lines, kept, cleared):
    graph = Graph.empty().extended([[0]], [Bidder(program(*lines), program(), 0)])
    machines = [Machine(settings(keep_registers=keep), [ActionCodec(THREE_WAYS)]) for keep in (True, False)]
    assert [machine.live(graph).tolist() for machine in machines] == [kept, cleared]


VARIANTS = [
    (THREE_WAYS, {}),
    (THREE_WAYS, {"operations": "full", "keep_registers": False, "real_actions": True}),
    (THREE_WAYS, {"operations": "robo", "memory_writes": "quadratic", "memory_rows": 4, "registers": 3}),
    (spaces.Box(-np.inf, np.inf, (2,)), {"operations": "full", "initial_program_size": 40}),
    (spaces.Box(-np.inf, np.inf, (5,)), {"operations": "full", "memory_writes": "cauchy_half", "registers": 4}),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("actions", "keys"), VARIANTS)
def test_removing_dead_instructions_never_changes_an_action(actions, keys, seed):
    algorithm = drift(tpg([(FOUR, actions)], seed, population=40, **keys), 12, seed)
    roots = algorithm.candidates
    lean = algorithm.pack(0, len(roots))
    whole = lean | algorithm.graph.arrays() | {"roots": roots}
    assert len(lean["code"]) < len(algorithm.graph.below(roots)[0].code)
    who = np.arange(len(roots))
    states = np.random.default_rng(seed).normal(size=(40, len(who), 4)).astype(np.float32)
    played = [actions_of(algorithm, genomes, who, states, who) for genomes in (lean, whole)]
    assert np.array_equal(*played)
    assert len(np.unique(played[0])) > 2


@pytest.mark.parametrize(("actions", "keys"), VARIANTS)
def test_a_row_plays_as_it_would_alone(actions, keys):
    algorithm = drift(tpg([(FOUR, actions)], **keys), 12)
    who = np.tile(np.arange(algorithm.count_candidates()), 2)
    states = np.random.default_rng(0).normal(size=(20, len(who), 4)).astype(np.float32)
    together = actions_of(algorithm, algorithm.pack(0, len(who) // 2), who, states, range(len(who)))
    for row, individual in enumerate(who):
        alone = actions_of(algorithm, algorithm.pack(individual, individual + 1), [0], states[:, [row]], [row])
        assert np.array_equal(alone[:, 0], together[:, row])
