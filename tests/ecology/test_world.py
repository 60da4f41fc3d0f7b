"""The rules of the world: over generated worlds, and against answers worked out by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from slm_lab import SpecError
from slm_lab.env.ecology import genetics, kernels, pictures
from slm_lab.env.ecology.rules import ACTIONS, CREATURES, FOOD, Rules
from slm_lab.env.ecology.world import World

UNIFORM = np.full((256, 20), -math.log(20))
STEPS = {0: (0, 0), 1: (-1, 0), 2: (1, 0), 3: (0, 1), 4: (0, -1)}
FERTILE = {"mating_cooldown_len": 0, "policy_score_mating_threshold": 99, "policy_score_frequency": 1}
chances = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
seeds = st.integers(0, 2**32)


@st.composite
def rule_sets(draw):
    width, height = draw(st.integers(1, 9)), draw(st.integers(1, 9))
    keys = {
        "num_agents": st.just(width * height) | st.integers(1, width * height),
        "sight_len": st.integers(0, 4),
        "initial_food_density": chances,
        "initial_food_regen_prob": chances,
        "adaptive_food": st.booleans(),
        "food_size_mean": st.floats(-0.2, 1),
        "food_size_stddev": st.floats(0, 1),
        "aging_rate": st.sampled_from([0.0, 0.1, 0.3, 1.0]),
        "aging_type": st.sampled_from(["linear", "quadratic"]),
        "mating_cooldown_len": st.integers(0, 2),
        "reward_inputs": st.lists(st.sampled_from(["obs", "actions", "health"]), min_size=1, unique=True),
        "n_layers": st.integers(1, 3),
        "hidden_dim": st.integers(1, 4),
    }
    return Rules(width=width, height=height, **FERTILE | {key: draw(own) for key, own in keys.items()})


@st.composite
def worlds(draw):
    """One that has run for a few steps, and whose creatures have chosen their next actions."""
    world = World(draw(rule_sets()), draw(seeds), block=draw(st.integers(1, 8)))
    for _ in range(draw(st.integers(0, 4))):
        world.step(world.rng.integers(20, size=256), UNIFORM)
    world.creatures["action"] = world.rng.integers(20, size=len(world.creatures))
    return world


def arranged(cells, **rules):
    """A world with mature founders in these cells."""
    world = World(Rules(**{"num_agents": len(cells), **FERTILE, **rules}), rules.get("width", 0), block=2)
    world.occupant[:] = kernels.EMPTY
    world.place(CREATURES, *np.array(cells).T, world.living)
    world.creatures["mature"] = True
    return world


def act(world, *names):
    actions = np.zeros(len(world.creatures), int)
    actions[world.living] = [ACTIONS.index(name) for name in names]
    world.step(actions, UNIFORM)


def cells_of(world, slots=None):
    return world.creatures[world.living if slots is None else slots][["x", "y"]].tolist()


def assert_consistent(world):
    living = world.creatures[world.living]
    assert np.count_nonzero(world.occupant != kernels.EMPTY) == len(living)
    assert world.occupant[living["x"], living["y"]].tolist() == world.living.tolist()
    assert (np.diff(living["life"]) > 0).all() and (living["x"] >= 0).all() and (living["y"] >= 0).all()
    assert [world.slot_of(life) for life in living["life"]] == world.living.tolist()


def as_torch(layers):
    net = torch.nn.Sequential()
    for weights, biases in layers:
        net.extend([torch.nn.Linear(*weights.shape[::-1]), torch.nn.ReLU()])
        net[-2].weight.data, net[-2].bias.data = torch.tensor(weights), torch.tensor(biases)
    return net[:-1]


@given(rule_sets(), seeds)
@example(Rules(width=1, height=1, num_agents=1), 0)
@example(Rules(initial_food_density=0.29), 0)  # 0.29 × 100 is just under 29
def test_a_new_world_has_exact_counts(rules, seed):
    world = World(rules, seed)
    assert_consistent(world)
    assert len(world.living) == rules.num_agents
    assert -1e-6 < rules.initial_food_density * rules.cells - world.food.sum() < 1 - 1e-10
    founders = world.creatures[world.living]
    assert set(founders[["health", "age", "mature", "cooldown"]].tolist()) == {(1, 0, False, world._cooldown)}
    assert not any(biases.any() for _, biases in genetics.decode(world.genomes, rules.widths))


@given(worlds())
def test_observations_are_the_grid_around_each_creature_and_zero_beyond_it(world):
    assert_consistent(world)
    sight = world.rules.sight_len
    grid = np.pad(np.stack([world.occupant >= 0, world.food]), [(0, 0), (sight, sight), (sight, sight)])
    for slot, (x, y) in zip(world.living, cells_of(world), strict=True):
        assert world.windows[slot].tolist() == grid[:, x : x + 2 * sight + 1, y : y + 2 * sight + 1].tolist()


@given(worlds())
def test_a_move_goes_one_cell_as_asked_unless_it_is_blocked(world):
    before, food = cells_of(world), world.food.copy()
    world.move()
    assert_consistent(world)
    after = cells_of(world)
    for (x, y), now, action in zip(before, after, world.creatures["action"][world.living], strict=True):
        target = x + STEPS[action // 4][0], y + STEPS[action // 4][1]
        on_grid = 0 <= target[0] < world.rules.width and 0 <= target[1] < world.rules.height
        assert now == target or (now == (x, y) and (not on_grid or target in before + after))
    assert (world.food == food).all()


def test_a_contested_cell_goes_to_either_creature():
    world, winners = arranged([(0, 0), (2, 0)]), []
    for seed in range(200):
        own = copy.deepcopy(world)
        own.rng = np.random.default_rng(seed)
        act(own, "right", "left")
        winners.append(own.occupant[1, 0])
    assert set(winners) == {0, 1} and 70 < sum(winners) < 130


@given(worlds())
def test_eating_takes_exactly_the_eaten_food_and_never_lowers_health(world):
    living, expected = world.creatures[world.living], world.food.copy()
    fed = (living["action"] % 4 < 2) & world.food[living["x"], living["y"]]
    expected[living["x"][fed], living["y"][fed]] = False
    before, after = world.eat()
    assert (world.food == expected).all() and (before == living["health"]).all()
    assert (after >= before).all() and (after <= 1).all() and (after == before)[~fed].all()
    assert (after == world.creatures["health"][world.living]).all()


@given(worlds())
def test_each_child_is_new_registered_and_beside_a_parent_that_mated_once(world):
    before, lives = {own["life"]: own for own in world.creatures[world.living]}, world.lives
    world.mate()
    assert_consistent(world)
    children = world.creatures[world.born]
    assert world.creatures["life"][world.living].tolist() == [*before, *range(lives, lives + len(children))]
    assert len({*children["initiator"], *children["partner"]}) == 2 * len(children)
    for child in children:
        first, second = before[child["initiator"]], before[child["partner"]]
        apart = [
            abs(a["x"] - b["x"]) + abs(a["y"] - b["y"]) for a, b in [(first, second), (child, first), (child, second)]
        ]
        assert apart[0] == 1 == min(apart[1:])
        assert child["health"] == (first["health"] + second["health"]) / 2 and not child["mature"]
        assert child["generation"] == max(first["generation"], second["generation"]) + 1
        for parent in (first, second):
            assert parent["mature"] and parent["cooldown"] == 0 and parent["action"] % 2 == 0
            now = world.creatures[world.slot_of(parent["life"])]
            assert (now["health"], now["children"]) == (parent["health"], parent["children"] + 1)
            assert now["cooldown"] == child["cooldown"] == world.rules.mating_cooldown_len


@given(st.integers(2, 9), st.integers(1, 9), st.data())
def test_an_eligible_pair_has_one_child_if_there_is_room(width, height, data):
    x, y = data.draw(st.integers(0, width - 2)), data.draw(st.integers(0, height - 1))
    world = arranged([(x, y), (x + 1, y)], width=width, height=height)
    act(world, "stay_mate", "stay_mate")
    assert len(world.living) == min(3, width * height)
    assert not world.creatures["reward"][world.born].any()


@pytest.mark.parametrize(
    ("field", "value", "action"), [("mature", 0, "stay_mate"), ("cooldown", 1, "stay_mate"), ("age", 0, "stay")]
)
@pytest.mark.parametrize("who", [0, 1])
def test_both_must_be_mature_rested_and_willing(field, value, action, who):
    world = arranged([(4, 4), (4, 5)])
    world.creatures[field][who] = value
    act(world, *(action if slot == who else "stay_mate" for slot in range(2)))
    assert len(world.living) == 2


def test_a_child_may_take_any_free_cell_beside_either_parent():
    world, found = arranged([(0, 1), (1, 1), (2, 1)]), set()
    for seed in range(60):
        own = copy.deepcopy(world)
        own.rng = np.random.default_rng(seed)
        act(own, "stay_mate", "stay_mate", "stay")
        found |= set(cells_of(own, own.born))
    assert found == {(0, 0), (0, 2), (1, 0), (1, 2)}


@given(worlds())
def test_planting_never_removes_food(world):
    before, rules, growth = world.food.copy(), world.rules, world.growth
    world.plant()
    shortfall = rules.adaptive_food * (0.07 - len(world.living) / rules.cells)
    assert world.growth == pytest.approx(np.clip(growth + shortfall / 1000, 0, 1), abs=1e-12)
    assert world.food[before].all()
    assert world.growth > 0 or (world.food == before).all()
    assert world.growth < 1 or world.food.all()


def test_food_that_spoils_settles_at_growth_over_growth_and_decay():
    world = World(Rules(width=100, height=100, initial_food_regen_prob=0.05, food_decay_prob=0.2), 0)
    for _ in range(40):
        world.plant()
    assert world.food.mean() == pytest.approx(0.2, abs=0.015)


@given(worlds())
def test_a_step_removes_exactly_the_starved_and_never_reuses_an_id(world):
    before, lives = set(world.creatures["life"][world.living]), world.lives
    world.step(world.creatures["action"], UNIFORM)
    assert_consistent(world)
    born, died, living = (world.creatures[slots] for slots in (world.born, world.died, world.living))
    assert born["life"].tolist() == list(range(lives, world.lives))
    assert set(living["life"]) == (before | set(born["life"])) - set(died["life"])
    assert (living["health"] > 0).all() and (died["health"] <= 0).all()
    assert set(cells_of(world, world.died)) <= {(-1, -1)}


@pytest.mark.parametrize(("kind", "health"), [("linear", [0.75, 0.5, 0.25, 0]), ("quadratic", [1, 0.75, 0.25, -0.5])])
def test_ageing_and_the_mean_lifetime(kind, health):
    world = arranged([(0, 0), (5, 5)], aging_rate=0.25, aging_type=kind, food_size_mean=0.5)
    for expected in health:
        assert math.isnan(world.lifetime)
        act(world, "stay", "stay_eat")
        assert world.creatures["health"][0] == expected
    assert (world.died.tolist(), world.lifetime) == ([0], 3)
    while len(world.living):
        act(world, "stay")
    assert world.lifetime == pytest.approx(0.9 * 3 + 0.1 * (world.frame - 1))
    assert math.isnan(world.policy_score)


def test_what_cannot_be_placed_or_found_is_an_error():
    world, slot = arranged([(1, 1)], initial_food_density=0), np.array([0])
    world.place(FOOD, np.array([1]), np.array([1]))
    for layer in (CREATURES, FOOD):
        for x, y, problem in [
            ([-1], [0], "off"),
            ([0], [10], "off"),
            ([1], [1], "at most"),
            ([2, 2], [3, 3], "at most"),
        ]:
            with pytest.raises(ValueError, match=problem):
                world.place(layer, np.array(x), np.array(y), slot)
    with pytest.raises(ValueError, match="layers"):
        world.place(2, slot, slot)
    with pytest.raises(ValueError, match="needs a slot"):
        world.place(CREATURES, slot, slot)
    with pytest.raises(KeyError, match="no living creature"):
        world.slot_of(1)
    with pytest.raises(SpecError, match="num_agents: 7 creatures do not fit on 2×3"):
        Rules.parse({"width": 2, "height": 3, "num_agents": 7})


def test_actions_decode_one_to_one():
    decoded = [kernels.decode_action(action) for action in range(20)]
    assert [4 * move + 2 * (not eats) + (not mates) for move, eats, mates in decoded] == list(range(20))
    assert [("eat" in name, "mate" in name) for name in ACTIONS] == [own[1:] for own in decoded]


@given(rule_sets(), seeds)
def test_a_genome_decodes_to_the_network_it_came_from(rules, seed):
    rng, shapes = np.random.default_rng(seed), zip(rules.widths[1:], rules.widths, strict=False)
    layers = [(rng.normal(size=shape), rng.normal(size=shape[0])) for shape in shapes]
    genome = genetics.encode(layers)
    assert genome.shape == (rules.genes,)
    assert genome[: rules.widths[0] + 1].tolist() == [*layers[0][0][0], layers[0][1][0]]
    np.testing.assert_equal(genetics.decode(genome, rules.widths), layers)


@given(worlds())
def test_the_reward_is_the_networks_for_the_earlier_view_and_the_action_asked_for(world):
    world.genomes[:] = world.rng.normal(size=world.genomes.shape)  # biases too
    acting, before, rules = world.living, copy.deepcopy(world), world.rules
    world.step(world.creatures["action"], UNIFORM)
    for slot in acting[:3]:
        old, new = before.creatures[slot], world.creatures[slot]
        fed = new["health"] + rules.aging_rate * (old["age"] if rules.aging_type == "quadratic" else 1)
        parts = {
            "obs": before.windows[slot].ravel(),
            "actions": np.eye(20)[old["action"]],
            "health": [old["health"], fed],
        }
        inputs = np.concatenate([part for name, part in parts.items() if name in rules.reward_inputs], dtype=float)
        net = as_torch(genetics.decode(before.genomes[slot], rules.widths))
        assert new["reward"] == pytest.approx(net(torch.tensor(inputs)).item())
        assert new["total_reward"] == old["total_reward"] + new["reward"]  # scoring adds nothing to it


def test_a_child_has_the_initiators_head_the_partners_tail_and_some_mutations():
    rng, heads, tails = np.random.default_rng(0), np.ones((2000, 21)), np.zeros((2000, 21))
    crossed = genetics.offspring(Rules(mut_p=0), heads, tails, rng)
    assert (np.diff(crossed) <= 0).all() and set(crossed.sum(1)) == set(range(1, 21))
    mutated = genetics.offspring(Rules(), tails, tails, rng)
    assert (np.mean(mutated != 0), mutated[mutated != 0].std()) == pytest.approx((0.05, 0.3), rel=0.1)
    unrelated = genetics.offspring(Rules(inherit=False), heads, heads, rng)[:, :20]
    assert (unrelated.mean(), unrelated.std()) == pytest.approx((0, 0.4), abs=0.01)
    world = arranged([(0, 0), (0, 1)], mut_p=0)
    world.genomes[:] = [[1], [2]]
    act(world, "stay_mate", "stay_mate")
    assert world.genomes[world.born[0], [0, -1]].tolist() == [1, 2]


def test_the_policy_score_is_a_smoothed_divergence_and_maturity_can_lapse():
    world = World(Rules(num_agents=2, ema_alpha=0.5, policy_score_frequency=2), 0)
    sure = np.where(world.genomes[:, :20] == world.genomes[:, :20].max(1, keepdims=True), 0.0, -50.0)
    scores, mature = [], []
    for policy in [UNIFORM, *[sure] * 4, UNIFORM]:
        world.step(np.zeros(64, int), policy)
        world.step(np.zeros(64, int), None)
        scores.append(world.policy_score / math.log(20))
        mature.append(world.creatures["mature"][0])
    assert scores == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 17 / 32])
    assert mature == [False] * 4 + [True, False] and world.creatures["matured"][0] == 9
    world.creatures["age"][:2], world.creatures["policy_score"][:2] = [1, 3], [4, 0]
    assert world.policy_score == 1


def test_the_divergence_at_any_temperature():
    rewards, logits = torch.randn(2, 5, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    best, policy = (torch.distributions.Categorical(logits=own) for own in (rewards / 0.7, logits))
    found = kernels.divergences(rewards.numpy(), policy.logits.numpy(), 0.7)
    assert found == pytest.approx(torch.distributions.kl_divergence(best, policy).numpy())


def test_up_is_drawn_upward():
    world = arranged([(0, 0)], width=3, height=2, initial_food_density=0, initial_food_regen_prob=0)
    world.place(FOOD, np.array([2]), np.array([0]))
    act(world, "up")
    assert pictures.as_text(world).splitlines()[:2] == ["B _ _", "_ _ *"]
    centres = pictures.as_picture(world)[80::160, 80::160]
    assert centres.shape == (2, 3, 3)
    assert (centres != centres[1, 0]).any(2).tolist() == [[True, False, False], [False, False, True]]
