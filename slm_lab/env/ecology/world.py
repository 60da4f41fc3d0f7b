"""The world: a grid, and arrays with a slot for each creature."""

import math
from typing import Any

import numpy as np

from slm_lab.env.ecology import genetics, kernels
from slm_lab.env.ecology.kernels import CREATURE, EMPTY, HEAVEN
from slm_lab.env.ecology.own_rules import OwnRules
from slm_lab.env.ecology.rules import ACTIONS, CREATURES, FOOD, LAYERS, Rules

NEVER = -1  # in place of a founder's parents, and of a frame that has not come
_NOBODY = np.zeros(0, np.int64)
_FOOD_GAIN = 1e-3
_LIFETIME_KEPT = 0.9
_NUMBERS = ("frame", "lives", "growth", "lifetime")


class World:
    """A creature has a slot for life, and a `life` id for ever. Slots are added a `block` at a time.

    After a step, `born` and `died` are the slots of those that did so in it. A child may be in both. The records of
    the dead stay until the next step.
    """

    def __init__(
        self, rules: Rules, seed: int | np.random.Generator | None, block: int = 64, founders: np.ndarray | None = None
    ) -> None:
        self.rules, self.rng, self.block = rules, np.random.default_rng(seed), block
        self.own_rules = OwnRules(rules.rules)
        self.frame = self.lives = 0  # steps so far, and ids given out
        self.growth = rules.initial_food_regen_prob  # the chance that a bare cell grows food
        self.lifetime = math.nan  # a moving average of the age at death
        self.occupant = np.full((rules.width, rules.height), EMPTY)
        self.food = np.zeros((rules.width, rules.height), bool)
        self.creatures = np.zeros(0, CREATURE)
        self.genomes = np.zeros((0, rules.genes))
        self.windows = np.zeros((0, *rules.window), np.uint8)
        self.living = self.born = self.died = _NOBODY  # the living are in order of id
        self._shape = np.array(rules.input_sizes), np.array(rules.widths)
        self._cooldown = 2**63 - 1 if rules.mating_cooldown_len is None else rules.mating_cooldown_len

        self.place(FOOD, *self._scatter(math.floor(round(rules.initial_food_density * rules.cells, 9))))
        genomes = genetics.random_genomes(rules, rules.num_agents, self.rng) if founders is None else founders
        self.born = self._add(*self._scatter(rules.num_agents), genomes, health=1.0)
        self._look(self.living)

    @property
    def scoring(self) -> bool:
        """Whether the next step scores policies."""
        return self.frame % self.rules.policy_score_frequency == 0

    def step(self, actions: np.ndarray, log_policy: np.ndarray | None) -> None:
        """Both have a row for each slot. Those of the living are read, and `log_policy` only when `scoring`."""
        acting, scoring = self.living, self.scoring
        self.frame += 1
        self.creatures["action"][acting] = actions[acting]
        for rule in self.own_rules.each:
            rule.before_step(self)
        self.move()
        health = self.eat()
        self.mate()
        self.plant()
        self.reward(acting, health)
        if scoring:
            assert log_policy is not None
            self.score(acting, health, log_policy[acting])
        for rule in self.own_rules.each:
            rule.before_ageing(self)
        self.age()

    def move(self) -> None:
        kernels.move(self.rng.permutation(self.living), self.creatures, self.occupant)

    def eat(self) -> np.ndarray:
        """Returns the health [2, N] of the living, before and after."""
        sizes = self.rng.normal(self.rules.food_size_mean, self.rules.food_size_stddev, len(self.living))
        return kernels.eat(self.living, self.creatures, self.food, sizes)

    def mate(self) -> None:
        draws, self.born = self.rng.random((len(self.living), 2)), _NOBODY
        births = kernels.mate(self.living, self.creatures, self.occupant, draws, self._cooldown)
        if len(births):
            initiators, partners, x, y = births.T
            first, second = self.creatures[initiators], self.creatures[partners]
            genomes = genetics.offspring(self.rules, self.genomes[initiators], self.genomes[partners], self.rng)
            heritage = {
                "health": (first["health"] + second["health"]) / 2,
                "generation": np.maximum(first["generation"], second["generation"]) + 1,
            }
            self.born = self._add(x, y, genomes, initiator=first["life"], partner=second["life"], **heritage)
            for rule in self.own_rules.each:
                rule.on_birth(self, self.born, births[:, :2])

    def plant(self) -> None:
        rules = self.rules
        if rules.adaptive_food:
            shortfall = rules.target_agent_density - len(self.living) / rules.cells
            self.growth = min(max(self.growth + _FOOD_GAIN * shortfall, 0.0), 1.0)
        draws = self.rng.random(self.food.shape, np.float32)
        self.food[...] = np.where(self.food, draws >= rules.food_decay_prob, draws < self.growth)

    def reward(self, slots: np.ndarray, health: np.ndarray) -> None:
        """For the action that each asked for, and what it saw then."""
        rewards = self._rewards(self.creatures["action"][slots, None], slots, health)[:, 0]
        self.creatures["reward"][slots] = rewards
        self.creatures["total_reward"][slots] += rewards

    def score(self, slots: np.ndarray, health: np.ndarray, log_policy: np.ndarray) -> None:
        rules, creatures = self.rules, self.creatures
        scores = kernels.divergences(self.action_rewards(slots, health), log_policy, rules.greedy_temperature)
        before = creatures["policy_score"][slots]
        scores = np.where(np.isnan(before), scores, rules.ema_alpha * before + (1 - rules.ema_alpha) * scores)
        mature = scores < rules.policy_score_mating_threshold
        creatures["policy_score"][slots], creatures["mature"][slots] = scores, mature
        creatures["matured"][slots[mature & (creatures["matured"][slots] == NEVER)]] = self.frame

    def age(self) -> None:
        """All the dead go before anyone looks, so that what a creature sees does not depend on its id."""
        rules, creatures, everyone = self.rules, self.creatures, self.living
        dying = kernels.age(everyone, creatures, rules.aging_rate, rules.aging_type == "quadratic")
        died = self.died = everyone[dying]
        if len(died):
            self.living = everyone[~dying]
            self.occupant[creatures["x"][died], creatures["y"][died]] = EMPTY
        self._look(everyone)
        if len(died):
            creatures["x"][died], creatures["y"][died], creatures["death"][died] = HEAVEN, HEAVEN, self.frame
            for age in creatures["age"][died].tolist():
                before = age if math.isnan(self.lifetime) else self.lifetime
                self.lifetime = _LIFETIME_KEPT * before + (1 - _LIFETIME_KEPT) * age

    def action_rewards(self, slots: np.ndarray, health: np.ndarray | None = None) -> np.ndarray:
        """What each would get for each action [N, actions], with all else fixed. By default, health does not change."""
        health = np.tile(self.creatures["health"][slots], (2, 1)) if health is None else health
        return self._rewards(np.tile(np.arange(len(ACTIONS)), (len(slots), 1)), slots, health)

    def by_age(self, values: np.ndarray) -> float:
        """The age-weighted mean of a value for each of the living, leaving out NaN. It is NaN if nobody has one."""
        known = ~np.isnan(values)
        ages = self.creatures["age"][self.living][known]
        return float(ages @ values[known] / ages.sum()) if ages.any() else math.nan

    @property
    def policy_score(self) -> float:
        return self.by_age(self.creatures["policy_score"][self.living])

    def slot_of(self, life: int) -> int:
        found = self.living[self.creatures["life"][self.living] == life]
        if not len(found):
            raise KeyError(f"no living creature has the id {life}")
        return int(found[0])

    def place(self, layer: int, x: np.ndarray, y: np.ndarray, slots: np.ndarray | None = None) -> None:
        """Put food, or the creatures in some slots, into cells that have none."""
        if layer not in LAYERS:
            raise ValueError(f"the layers are {CREATURES} for creatures and {FOOD} for food, not {layer}")
        width, height = self.food.shape
        if ((x < 0) | (x >= width) | (y < 0) | (y >= height)).any():
            raise ValueError(f"a cell is off the {width}×{height} grid")
        taken = self.food[x, y] if layer == FOOD else self.occupant[x, y] != EMPTY
        if taken.any() or len(set((x * height + y).tolist())) < len(x):
            raise ValueError("a cell holds at most one creature and one food")
        if layer == FOOD:
            self.food[x, y] = True
        elif slots is None:
            raise ValueError("a creature needs a slot")
        else:
            self.occupant[x, y], self.creatures["x"][slots], self.creatures["y"][slots] = slots, x, y

    def get_state(self) -> dict[str, Any]:
        creatures = {name: self.creatures[name] for name in CREATURE.names or ()}
        arrays = {name: getattr(self, name) for name in ("occupant", "food", "genomes", "windows", "living")}
        numbers = {name: np.array(getattr(self, name)) for name in _NUMBERS}  # JSON has no NaN
        return {"rng": self.rng, "creatures": creatures, "arrays": arrays, "numbers": numbers, "rules": self.own_rules}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.own_rules.set_state(state.get("rules", []))  # format 1 had none
        vars(self).update({name: np.array(array) for name, array in state["arrays"].items()})
        vars(self).update({name: array.item() for name, array in state["numbers"].items()})
        self.creatures, self.born, self.died = np.zeros(len(self.genomes), CREATURE), _NOBODY, _NOBODY
        for name, column in state["creatures"].items():
            self.creatures[name] = column

    def _scatter(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self.rng.choice(self.rules.cells, count, replace=False), self.rules.height)

    def _add(self, x: np.ndarray, y: np.ndarray, genomes: np.ndarray, **given: Any) -> np.ndarray:
        """Begin some lives, and return their slots."""
        slots, records = self._free_slots(len(x)), np.zeros(len(x), CREATURE)
        fields = dict.fromkeys(("initiator", "partner", "death", "matured", "action"), NEVER) | {
            "life": self.lives + np.arange(len(x)),
            "birth": self.frame,
            "cooldown": self._cooldown,
            "policy_score": np.nan,
            "initial_health": given["health"],
        }
        for name, value in (fields | given).items():
            records[name] = value
        self.creatures[slots], self.genomes[slots] = records, genomes
        self.place(CREATURES, x, y, slots)
        self.living, self.lives = np.concatenate([self.living, slots]), self.lives + len(x)
        return slots

    def _free_slots(self, count: int) -> np.ndarray:
        """From the first blocks, so that later ones can fall idle; and within a block, the longest vacant first."""
        if (lacking := len(self.living) + count - len(self.creatures)) > 0:
            added = math.ceil(lacking / self.block) * self.block
            for name in ("creatures", "genomes", "windows"):
                array = getattr(self, name)
                setattr(self, name, np.concatenate([array, np.zeros((added, *array.shape[1:]), array.dtype)]))
        free = np.flatnonzero(self.creatures["death"] != NEVER)
        return free[np.lexsort((self.creatures["death"][free], free // self.block))[:count]]

    def _rewards(self, actions: np.ndarray, slots: np.ndarray, health: np.ndarray) -> np.ndarray:
        windows = self.windows.reshape(len(self.windows), -1)
        return genetics.rewards_for(actions, slots, self.genomes, windows, health, *self._shape)

    def _look(self, slots: np.ndarray) -> None:
        kernels.look(slots, self.creatures, self.occupant, self.food, self.windows)
