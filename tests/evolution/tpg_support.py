"""Hand-built graphs, and TPG without an evaluator."""

import numpy as np
from gymnasium import spaces

from slm_lab.agent.agent import build_algorithm
from slm_lab.agent.context import Context
from slm_lab.agent.evolution.tpg.controller import GraphController
from slm_lab.agent.evolution.tpg.graph import ATOMIC, Bidder, Graph
from slm_lab.agent.evolution.tpg.instructions import ADD, INPUT
from slm_lab.agent.evolution.tpg.machine import Machine
from slm_lab.agent.evolution.tpg.settings import TPGSettings
from slm_lab.agent.settings import AgentSettings
from slm_lab.compute.compiler import Compiler
from slm_lab.space.actions import ActionCodec
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Rows

FOUR, THREE_WAYS, FREE = spaces.Box(-9, 9, (4,)), spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (1,))
SMALL = {"population": 16, "initial_program_size": 12, "initial_action_program_size": 8}


def settings(**keys):
    return TPGSettings.parse({"name": "TPG", **keys})


def program(*lines):
    """Each line is (mode, operation, destination, source)."""
    return np.array(lines, np.int32).reshape(-1, 4)


def bidder(source, action=0, target=ATOMIC, acts=()):
    """A learner that adds an input to its bid."""
    return Bidder(program((INPUT, ADD, 0, source)), program(*acts), action, target)


class Player:
    """One team of a graph, by default the last, in one row."""

    def __init__(self, teams, learners, states=FOUR, actions=THREE_WAYS, root=-1, seed=0, **keys):
        own, self.actions = settings(**keys), ActionCodec(actions)
        self.states = states if isinstance(states, StateCodec) else StateCodec(states)
        graph = Graph.empty().extended(teams, learners)
        genomes = Machine(own, [self.actions]).pack(graph, np.array([root % len(teams)]))
        self.controller = GraphController(own, self.states, self.actions, genomes, np.zeros(1, int))
        self.begin(seed)

    def begin(self, seed=0):
        self.controller.begin(np.arange(1), np.array([seed]))

    def act(self, state, **extras):
        action = np.zeros((1, self.actions.width), self.actions.dtype)
        self.controller.act({"state": np.array([state], self.states.dtype), **extras}, np.arange(1), action)
        return action[0].tolist()


def calculator(*lines, actions=FREE, **keys):
    """A player whose action is the result of these lines."""
    return Player([[0, 1]], [bidder(0, acts=lines), bidder(0)], actions=actions, **keys)


def tpg(tasks=((FOUR, THREE_WAYS),), seed=0, **keys):
    agent, groups = AgentSettings.parse({"algorithm": {"name": "TPG", **SMALL, **keys}}), []
    for e, (observations, choices) in enumerate(tasks):
        states, actions = StateCodec(observations), ActionCodec(choices)
        groups.append(Group(0, e, [0], Rows.allocate(1, states, actions), states, actions, f"task {e}", Clock(1)))
    return build_algorithm(
        Context(agent, agent, groups, dict.fromkeys(range(len(tasks))), [Clock(1)], seed, Compiler(False))
    )


def tell(algorithm, returns):
    """`returns` is [candidate] or [candidate, task]."""
    algorithm.take_generation(np.array(returns, float).reshape(algorithm.count_candidates(), -1, 1), {})


def drift(algorithm, generations, seed=0):
    """Generations with random returns."""
    rng = np.random.default_rng(seed)
    for _ in range(generations):
        tell(algorithm, rng.normal(size=(algorithm.count_candidates(), len(algorithm.context.groups))))
    return algorithm


def actions_of(algorithm, genomes, who, states, seeds):
    """[step, row, entry], for `states` [step, row, input] of the first task."""
    group, rows = algorithm.context.groups[0], np.arange(len(who))
    controller = GraphController(algorithm.settings, group.states, group.actions, genomes, np.array(who))
    controller.begin(rows, np.array(seeds))
    actions = np.zeros((len(states), len(who), group.actions.width), group.actions.dtype)
    for state, action in zip(states, actions, strict=True):
        controller.act({"state": state}, rows, action)
    return actions
