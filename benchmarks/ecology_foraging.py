"""Whether the creatures of `ecology_foraging` come to look for food, beside a control with random genomes.

python benchmarks/ecology_foraging.py [--seeds 5] [--first-seed 0] [--set PATH=JSON ...]

Meals are a mean over the last 50 creatures to die, and all else is over the last quarter of the run.
Finished runs in --out are reused.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lab import ROOT, print_table

import slm_lab

LATE_LIVES = 50
MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, 1), (0, -1)])


class Watching(slm_lab.WorldRule):
    """Counts how often a creature that sees food in another cell steps towards the nearest."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(("sightings", "approaches", "by_chance"), 0.0)

    def before_step(self, world: Any) -> None:
        if world.frame % 10:
            return
        sight, creatures = world.rules.sight_len, world.creatures[world.living]
        offsets = np.argwhere(np.ones((2 * sight + 1,) * 2)) - sight
        seen = np.pad(world.food, sight)[
            creatures["x"][:, None] + sight + offsets[:, 0], creatures["y"][:, None] + sight + offsets[:, 1]
        ]
        after_move = np.abs(offsets - MOVES[:, None]).sum(2)  # [move, cell]
        nearest = np.where(seen[:, None], after_move, np.inf).min(2)  # [creature, move]
        counted = np.isfinite(nearest[:, 0]) & (nearest[:, 0] > 0)
        closer = (nearest < nearest[:, :1])[counted]
        self.totals["sightings"] += len(closer)
        self.totals["approaches"] += closer[np.arange(len(closer)), creatures["action"][counted] // 4].sum()
        self.totals["by_chance"] += closer.mean(1).sum()

    def figures(self, world: Any) -> dict[str, float]:
        return self.totals


def measure(settings: dict[str, Any], out: Path) -> dict[str, str]:
    if not (out / "summary.json").exists():
        spec = slm_lab.load_spec(
            "ecology.json", "ecology_foraging", {"env.rules": ["ecology_foraging:Watching"]} | settings
        )
        slm_lab.Session(spec, out).run()
    census = pd.read_csv(out / "t0/s0/population.csv")
    late = census[census.frame >= 0.75 * census.frame.iloc[-1]]
    gained = late.iloc[-1] - late.iloc[0]
    lives = pd.read_csv(out / "t0/s0/lives.csv").dropna(subset="death").tail(LATE_LIVES)
    is_alive = census.population.iloc[-1] > 0
    return {
        "Creatures": f"{late.population.mean():.0f}" if is_alive else f"Extinct at {census.frame.iloc[-1]:,}",
        "Cells with food": f"{late.food.mean():.0f}",
        "Generation": f"{late.generation.mean():.0f}",
        "Steps towards food": f"{gained.approaches / gained.sightings:.0%}",
        "By chance": f"{gained.by_chance / gained.sightings:.0%}",
        "Meals a step": f"{(lives.meals / lives.age).mean():.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "ecology_foraging")
    arguments = parser.parse_args()
    changes = {path: json.loads(value) for path, value in (change.split("=", 1) for change in arguments.set)}
    print_table(
        [
            {"Genomes": title, "Seed": str(seed)}
            | measure(changes | {"meta.seed": seed, "env.inherit": inherit}, arguments.out / f"{title}_{seed}")
            for title, inherit in (("Inherited", True), ("Random", False))
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        ]
    )


if __name__ == "__main__":
    main()
