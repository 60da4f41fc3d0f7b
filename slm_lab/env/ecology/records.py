"""The tables that a world leaves: of its population, its lives and their genomes, and if asked of every step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slm_lab.env.ecology.rules import ACTIONS
from slm_lab.env.ecology.world import NEVER, World
from slm_lab.space.rows import Columns, join
from slm_lab.spec.errors import RunError

_EATS = np.array(["eat" in name for name in ACTIONS])
_MATES = np.array(["mate" in name for name in ACTIONS])
_QUANTILES = {"min": 0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1}
_TRACED = ("life", "x", "y", "health", "reward", "age", "action")


class Records:
    """Rows wait here until they are taken."""

    def __init__(self, world: World, trace: bool) -> None:
        self._trace = trace
        nobody = world.living[:0]
        self.columns: dict[str, Sequence[str]] = {
            "population": list(census(world, np.zeros(len(world.living)))),
            "lives": list(_lives(world, nobody)),
            "genomes": ["life", *(f"gene_{index}" for index in range(world.rules.genes))],
        } | ({"trace": ["frame", *_TRACED]} if trace else {})
        self._waiting: dict[str, list[Columns]] = {name: [] for name in self.columns}

    def note_step(self, world: World) -> None:
        """Call it for a new world too."""
        creatures, born, died = world.creatures, world.born, world.died
        if len(born):
            self._waiting["genomes"].append({"life": creatures["life"][born], "genes": world.genomes[born]})
        if len(died):
            self._waiting["lives"].append(_lives(world, died))
        if self._trace:
            present = creatures[np.concatenate([world.living, died])]
            self._waiting["trace"].append(
                {"frame": np.full(len(present), world.frame)} | {name: present[name] for name in _TRACED}
            )

    def note_census(self, world: World, loss: np.ndarray) -> None:
        row = census(world, loss)
        if odd := sorted(row.keys() ^ set(self.columns["population"])):
            raise RunError(
                f"a rule gives the figure {odd[0]} only at times. Give it always, as NaN where it is unknown."
            )
        self._waiting["population"].append({name: np.array([value]) for name, value in row.items()})

    def note_survivors(self, world: World) -> None:
        self._waiting["lives"].append(_lives(world, world.living))

    def take(self) -> dict[str, Columns]:
        taken = {name: join(blocks) for name, blocks in self._waiting.items() if blocks}
        self._waiting = {name: [] for name in self.columns}
        if genomes := taken.get("genomes"):
            genomes |= zip(self.columns["genomes"][1:], genomes.pop("genes").T, strict=True)
        return taken


def census(world: World, loss: np.ndarray) -> dict[str, Any]:
    """A row of `population.csv`. `loss` is that of each of the living, or NaN. A mean over nobody is NaN."""
    living, rewards = world.creatures[world.living], world.action_rewards(world.living)
    scores = living["policy_score"][~np.isnan(living["policy_score"])]
    quantiles = np.quantile(scores if len(scores) else [np.nan], list(_QUANTILES.values()))
    averaged = {name: living[name] for name in ("generation", "age", "health")} | _preferences(rewards)
    averaged |= {f"reward_{name}": column for name, column in zip(ACTIONS, rewards.T, strict=True)}
    row = {
        "frame": world.frame,
        "population": len(living),
        "food": np.count_nonzero(world.food),
        "policy_score": world.policy_score,
        **{f"policy_score_{name}": column for name, column in zip(_QUANTILES, quantiles, strict=True)},
        "loss": world.by_age(loss),
        "mature": np.count_nonzero(living["mature"]),
        "births": world.lives - world.rules.num_agents,
        "deaths": world.lives - len(living),
        "lifetime": world.lifetime,
        "food_regen_prob": world.growth,
        **{name: column.mean() if len(column) else np.nan for name, column in averaged.items()},
    }
    return row | world.own_rules.figures(world, taken=row)


def _preferences(rewards: np.ndarray) -> Columns:
    """Each one's mean reward for the actions that eat, less that for the others; and the same for mating."""
    return {
        f"{name}_preference": rewards[:, chosen].mean(1) - rewards[:, ~chosen].mean(1)
        for name, chosen in (("eat", _EATS), ("mate", _MATES))
    }


def _lives(world: World, slots: np.ndarray) -> Columns:
    creatures = world.creatures[slots]
    parents = [f"{first} {second}" * (first != NEVER) for first, second in creatures[["initiator", "partner"]].tolist()]
    death, matured = (
        np.where(creatures[name] == NEVER, "", creatures[name].astype(str)) for name in ("death", "matured")
    )
    return {
        "life": creatures["life"],
        "generation": creatures["generation"],
        "parents": np.array(parents, str),
        "birth": creatures["birth"],
        "death": death,
        "children": creatures["children"],
        "b": slots,
        "matured": matured,
        **{name: creatures[name] for name in ("age", "meals", "initial_health", "total_reward", "policy_score")},
        **_preferences(world.action_rewards(slots)),
    }
