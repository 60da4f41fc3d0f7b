"""Variation, selection, statistics and state."""

import copy
import sys

import numpy as np
import pytest
from gymnasium import spaces

from slm_lab.agent.evolution.tpg.graph import ATOMIC, Graph
from slm_lab.agent.evolution.tpg.instructions import ADD, DESTINATION, INPUT, MODE, OPERATION, SOURCE
from slm_lab.agent.evolution.tpg.selection import fitness, pick_champion, rank
from slm_lab.agent.evolution.tpg.statistics import describe, path_depths
from slm_lab.agent.evolution.tpg.variation import Breeder
from slm_lab.spec.errors import SpecError
from slm_lab.storage.state import capture, restore
from tests.evolution.tpg_support import FOUR, FREE, THREE_WAYS, bidder, drift, settings, tell, tpg

ONE, REAL = [(FOUR, THREE_WAYS)], [(FOUR, FREE)]
TWO = [*ONE, (spaces.Discrete(5), spaces.Box(-1, 1, (10,)))]


def identities(graph):
    """For each team, a hash of all that it reaches."""
    teams = []
    for team in range(graph.teams):
        learners = map(graph.learner, graph.team(team))
        content = [(a.tobytes(), b.tobytes(), action, to != ATOMIC and teams[to]) for a, b, action, to in learners]
        teams.append(hash(tuple(content)))
    return teams


def reported(algorithm):
    return algorithm.reports(algorithm.context.groups)[0]


def check_invariants(algorithm):
    graph, own, machine = algorithm.graph, algorithm.settings, algorithm.machine
    for team in range(graph.teams):
        members = graph.team(team)
        assert 2 <= len(members) == len(set(members)) <= (own.max_team_size or sys.maxsize)
        assert graph.targets[members].min() == ATOMIC
        assert graph.targets[members].max() < team  # so no pointer dangles or closes a cycle
    assert set(graph.members) == set(range(graph.learners))
    roots = set(range(graph.teams)) - set(graph.targets[graph.members])
    assert set(graph.is_root().nonzero()[0]) == roots <= set(algorithm.rivals) >= set(algorithm.candidates)
    assert (len(roots) if own.population_counts == "roots" else graph.teams) >= own.population
    sizes = np.diff(graph.program_starts).reshape(-1, 2)
    assert ((sizes > 0) == [True, machine.outputs > 0]).all()
    assert sizes.max() <= own.max_program_size
    assert set(graph.code[:, MODE]) <= {0, 1}
    assert set(graph.code[:, OPERATION]) <= set(machine.operations)
    assert (graph.code[:, DESTINATION] < np.array(machine.registers)[graph.program_of() % 2]).all()
    assert graph.code[:, [DESTINATION, SOURCE]].min() >= 0
    assert set(graph.actions) <= set(range(machine.choices))


@pytest.mark.parametrize(
    ("tasks", "keys"),
    [
        (ONE, {}),
        (ONE, {"population_counts": "teams", "elites": False, "p_atomic": 0.1, "gap": 0.9}),
        (ONE, {"population": 2, "population_counts": "teams", "p_atomic": 0, "p_add_learner": 1, "max_team_size": 9}),
        (ONE, {"population": 2, "elites": False, "p_delete_learner": 1, "p_mutate_learner": 1, "p_mutate_action": 1}),
        (ONE, {"rampancy_every": 2, "rampancy_rounds": [2, 4], "max_team_size": 5, "max_program_size": 12}),
        ([(FOUR, spaces.Discrete(1))], {"scorings": 1, "rescore_best": 0}),
        (REAL, {"memory_writes": "cauchy", "operations": "robo", "p_mutate_program": 0}),
        (TWO, {"selection": "lexicase_dynamic", "p_atomic": 0.2}),
        (TWO, {"selection": "pareto_non_dominated", "real_actions": True, "population": 3}),
    ],
)
def test_invariants_hold_over_many_generations(tasks, keys):
    algorithm, deepest = tpg(tasks, **keys), 0
    for generation in range(120):
        before, pointed_at = identities(algorithm.graph), ~algorithm.graph.is_root()
        drift(algorithm, 1, generation)
        check_invariants(algorithm)
        after = np.array(identities(algorithm.graph))[algorithm.scorings > 0]
        assert set(np.array(before)[pointed_at]) <= set(after) <= set(before)  # survivors are unaltered
        deepest = max(deepest, algorithm.report()["champion_depth_max"])
    assert deepest > 1


def test_the_first_teams():
    algorithm = tpg(population=200)
    check_invariants(algorithm)
    graph = algorithm.graph
    assert set(np.diff(graph.team_starts)) == {2, 3, 4, 5}
    assert set(np.diff(graph.program_starts)[::2]) == set(range(1, 13))
    assert (graph.actions[graph.team_starts[:-1]] != graph.actions[graph.team_starts[:-1] + 1]).all()


def breeder(tasks=ONE, **keys):
    algorithm = tpg(tasks, **keys)
    return Breeder(algorithm.settings, algorithm.machine, algorithm.graph, algorithm.rng)


@pytest.mark.parametrize(("key", "sign"), [("p_delete_learner", -1), ("p_add_learner", 1)])
def test_each_further_deletion_or_addition_is_less_likely(key, sign):
    own = breeder(**{"p_delete_learner": 0, "p_add_learner": 0, "p_mutate_learner": 0, key: 0.7})
    teams = [list(range(12)) for _ in range(4000)]
    for team in teams:
        own.mutate_team(team)
    changes = np.array([sign * (len(team) - 12) for team in teams])
    assert [(changes >= k).mean() for k in (1, 2, 3)] == pytest.approx([0.7, 0.7**3, 0.7**6], abs=0.03)


def test_a_copy_changes_its_program_or_its_action():
    own = breeder()
    parent = own.graph.learner(0)
    copies = [own.mutate_learner(parent, False) for _ in range(3000)]
    program = np.array([not np.array_equal(new.program, parent.program) for new in copies])
    action = np.array([new[2:] != parent[2:] for new in copies])
    assert (program | action).all()
    assert [program.mean(), action.mean()] == pytest.approx(np.array([0.66, 0.33]) / (1 - 0.34 * 0.67), abs=0.03)
    assert np.mean([new.target != ATOMIC for new in copies]) == pytest.approx(action.mean() / 2, abs=0.03)


def test_a_program_mutates_until_it_differs():
    own = breeder(p_delete_instruction=0, p_add_instruction=0, p_mutate_instruction=0.1)
    parent = bidder(0).program
    assert all((own.mutate_program(parent, 8) != parent).sum() == 1 for _ in range(200))


def test_an_action_program_can_mutate_alone():
    own = breeder([(FOUR, spaces.Tuple([THREE_WAYS, FREE]))])
    parent = own.graph.learner(0)
    copies = [own.mutate_action(parent, False) for _ in range(400)]
    alone = [new[2:] == parent[2:] and not np.array_equal(new.action_program, parent.action_program) for new in copies]
    assert np.mean(alone) == pytest.approx(0.5, abs=0.1)


def test_rampant_generations():
    keys = {"p_delete_learner": 0, "p_add_learner": 1, "p_mutate_learner": 0, "rampancy_every": 3}
    rounds = []
    for generation in range(10):
        own = breeder(**keys, rampancy_rounds=[4, 4])
        calls = []
        own.mutate_team = calls.append
        own.breed(np.arange(16), generation)  # the population is full, so there is one child
        rounds.append(len(calls))
    assert rounds == [1, 1, 1, 1, 1, 1, 4, 1, 1, 4]


SCORES = np.array([[0, 100], [10, 0], [6, 60], [5, 60], [2, 20]], float)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("min", [0, 0, 0.6, 0.5, 0.2]),
        ("max", [1, 1, 0.6, 0.6, 0.2]),
        ("average", [0.5, 0.5, 0.6, 0.55, 0.2]),
        ("pareto_dominate", [0, 0, 2, 1, 0]),
        ("pareto_non_dominated", [0, 0, 0, 0, -2]),
    ],
)
def test_fitness_on_several_tasks(selection, expected):
    assert fitness(SCORES, selection) == pytest.approx(expected)
    assert rank(np.ones((4, 2)), selection, None).tolist() == [0, 1, 2, 3]


def test_a_task_on_which_all_tie_hides_no_other():
    for selection in ("min", "max", "average"):
        assert rank(np.array([[1.0, 7], [3, 7], [2, 7]]), selection, None).tolist() == [1, 2, 0]


def test_lexicase():
    rng = np.random.default_rng(0)
    static = {tuple(rank(SCORES, "lexicase_static", rng)) for _ in range(30)}
    assert static == {(1, 2, 3, 4, 0), (0, 2, 3, 4, 1)}
    dynamic = [tuple(rank(SCORES, "lexicase_dynamic", rng)) for _ in range(1000)]
    assert {ranking[:2] for ranking in dynamic} == {(0, 1), (1, 0), (0, 2), (1, 2)}
    assert dynamic.count((1, 2, 3, 4, 0)) / 1000 == pytest.approx(1 / 16, abs=0.025)  # the first task led four times


def test_the_worst_roots_go_and_older_teams_win_ties():
    algorithm = tpg(population=6, scorings=1, rescore_best=0)
    before = identities(algorithm.graph)
    tell(algorithm, [1, 0, 1, 5, 1, 1])
    assert identities(algorithm.graph)[:3] == [before[0], before[2], before[3]]
    assert algorithm.candidates.tolist() == list(range(3, algorithm.graph.teams))  # the survivors are skipped
    assert [reported(algorithm)[f"fitness_{name}"] for name in ("min", "mean", "max")] == [0, 1.5, 5]


@pytest.mark.parametrize("elites", [True, False])
def test_the_best_of_each_task_is_an_elite(elites):
    algorithm = tpg(TWO, population=5, gap=0.4, elites=elites)
    specialists = identities(algorithm.graph)[:2]
    tell(algorithm, SCORES)
    rivals = np.array(identities(algorithm.graph))[algorithm.rivals]
    assert np.isin(specialists, rivals).tolist() == [elites] * 2
    assert [own["fitness_max"] for own in algorithm.reports(algorithm.context.groups)] == [10, 100]


@pytest.mark.parametrize(("keys", "lasts"), [({}, False), ({"scorings": 1, "rescore_best": 0}, True)])
def test_a_lucky_score_neither_lasts_nor_makes_a_champion(keys, lasts):
    algorithm = tpg(**keys)
    for generation in range(30):
        returns = np.ones(algorithm.count_candidates())
        lucky = algorithm.scores[algorithm.candidates, 0] > 1
        returns[lucky], returns[-1] = -100, 50 if generation == 10 else 1
        tell(algorithm, returns)
        assert algorithm.report()["champion_fitness"] == (50 if lasts and generation >= 10 else 1)
    assert reported(algorithm)["fitness_max"] == (50 if lasts else 1)


def test_the_champion_is_not_displaced_by_noise():
    scores, scorings = np.array([[10.0], [10.5], [99]]), np.array([100, 5, 4])
    assert pick_champion(scores, np.array([[400.0], [0], [0]]), scorings, 5, "min") == 0
    assert pick_champion(scores, np.zeros((3, 1)), scorings, 5, "min") == 1


def test_statistics():
    learners = [bidder(0), bidder(1), bidder(0, target=0), bidder(0, target=1)]
    learners[1] = learners[1]._replace(program=np.array([[INPUT, ADD, 1, 0], [INPUT, 2, 0, 0], [0, 2, 0, 0]], np.int32))
    graph = Graph.empty().extended([[0, 1], [0, 2], [1, 2, 3]], learners)
    expected = {"teams": 3, "learners": 4, "paths": 4, "depth_max": 3, "depth_mean": 2, "live_instructions": 5}
    expected |= {"instructions_total": 6, "instructions_min": 1, "instructions_max": 3, "instructions_mean": 1.5}
    expected |= {"add_total": 4, "double_min": 0, "double_max": 2, "double_mean": 0.5, "negate_total": 0}
    for _ in range(2):  # nothing is remembered between calls
        assert describe(graph, tpg().machine).items() >= expected.items()


def test_paths_are_counted_without_being_listed():
    learners = [bidder(0), bidder(0), *(bidder(0, target=team) for team in range(60) for _ in range(2))]
    graph = Graph.empty().extended([[0, 1], *([0, 2 * team, 2 * team + 1] for team in range(1, 61))], learners)
    assert path_depths(graph) == pytest.approx({"paths": 2**61, "depth_max": 61, "depth_mean": 60})


def test_a_restored_population_goes_on_exactly_whatever_others_do():
    first = drift(tpg(TWO, selection="lexicase_static"), 8)
    state = copy.deepcopy(capture(first))
    second = restore(tpg(TWO, seed=1, selection="lexicase_static"), state)
    assert reported(second) == reported(first)
    drift(first, 8)
    drift(tpg(REAL, operations="robo", registers=2), 2)
    np.testing.assert_equal(capture(drift(second, 8)), capture(first))
    assert identities(tpg(seed=1).graph) != identities(tpg().graph)


def test_a_champion_loads_only_where_it_plays_as_it_did():
    champion = tpg(TWO).weights()
    tpg(ONE).load_weights(champion)
    with pytest.raises(SpecError, match=r"algorithm\.keep_registers = true"):
        tpg(ONE, keep_registers=False).load_weights(champion)
    with pytest.raises(SpecError, match="does not fit task 0"):
        tpg(REAL).load_weights(champion)


@pytest.mark.parametrize(
    "keys",
    [
        {"memory_writes": "None"},
        {"max_team_size": 3},
        {"max_program_size": 100},
        {"rampancy_rounds": [3, 2]},
        {"p_mutate_program": 0, "p_mutate_action": 0},
        {"gap": 1},
        {"population": 1},
    ],
)
def test_bad_settings_are_refused_by_name(keys):
    with pytest.raises(SpecError, match=f"^{next(iter(keys))}: "):
        settings(**keys)


def test_keys_without_effect_are_named(caplog):
    assert list(settings(memory_rows=4, rampancy_rounds=[1, 2]).idle_keys()) == ["memory_rows", "rampancy_rounds"]
    tpg(selection="max")
    assert "selection" in caplog.text


@pytest.mark.parametrize("key", ["population", "registers", "memory_rows"])
def test_what_cannot_fit_in_memory_is_refused(key):
    with pytest.raises(SpecError, match=rf"^algorithm\.{key}: .* GB"):
        tpg(memory_writes="cauchy", **{key: 10**12})
