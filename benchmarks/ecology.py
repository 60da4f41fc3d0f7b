"""The ecology's speed, memory, learning and selection.

python benchmarks/ecology.py [--part speed|memory|learning|selection] [--out DIR]

speed       `ecology` and `ecology_large` in their steady state, with logging, against one torch learner for each
            creature. It takes about 2 minutes once the steps are compiled.
memory      The process's size over 100,000 births, of short-lived creatures with small nets. About 5 minutes.
learning    The policy score of the three bandit specs, on 5 seeds. About 2 minutes.
selection   `ecology` and its control, on 5 seeds. About 6 minutes. Finished runs in --out are reused.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import torch
from ecology_baseline import Baseline
from lab import print_table

import slm_lab
from slm_lab.experiment.session.training import Training

SEEDS = range(5)
WARM_UP = 1200  # frames, after which the founders are dead and their heirs are out of step
NEWBORNS = 500  # the latest births that count as the last generations'
MAYFLIES = {
    "agent.net.hid_layers": [8],
    "agent.net.shared": True,
    "agent.algorithm.training_epoch": 1,
    "env.aging_rate": 0.002,
    "env.food_size_mean": 0.05,
    "env.initial_food_regen_prob": 1,
    "env.mating_cooldown_len": 2,
    "env.policy_score_mating_threshold": 100,
    "env.policy_score_frequency": 1,
    "env.width": 10,
    "env.height": 10,
    "env.num_agents": 50,
    "env.max_frame": 10**6,
    "meta.compile": False,
    "meta.checkpoint_frequency": 1000,
}


def spec_of(name: str, settings: dict[str, Any]) -> slm_lab.Spec:
    return slm_lab.load_spec("ecology.json", name, {"meta.seed": 0} | settings)


@contextmanager
def training(spec: slm_lab.Spec) -> Iterator[tuple[Any, Iterator[None], Path]]:
    """A session, the pauses of its training, and its folder."""
    with tempfile.TemporaryDirectory() as folder, closing(slm_lab.Session(spec)) as session:  # noqa: SIM117
        with closing(Training(session, Path(folder)).steps()) as pauses:
            yield session, pauses, Path(folder)


def lab_speed(name: str, frames: int) -> dict[str, Any]:
    end = WARM_UP + frames
    marks: dict[int, np.ndarray] = {}
    digests: dict[str, int] = {}  # the births so far, when each compiled step was first asked for
    with training(spec_of(name, {"meta.log_frequency": 100, "meta.checkpoint_frequency": 10**6})) as found:
        session, pauses, _ = found
        env, compiler, load, step = session.driver.habitat, session.compiler, session.compiler.load, session.loop.tick
        steps = 0

        def noting_load(title: str, digest: str, *rest: Any) -> Any:
            digests.setdefault(digest, env.world.lives - env.settings.num_agents)
            return load(title, digest, *rest)

        def counting_tick() -> None:
            nonlocal steps
            steps += len(env.world.living)
            step()

        with mock.patch.object(compiler, "load", noting_load), mock.patch.object(session.loop, "tick", counting_tick):
            for _ in pauses:
                marks[env.clock.frame] = np.array([steps, time.perf_counter(), time.process_time(), env.world.lives])
                if env.clock.frame >= end:
                    break
    steps, wall, cpu, births = marks[end] - marks[WARM_UP]
    late = sum(count > 0 for count in digests.values())
    return {"steps": steps, "wall": wall, "cpu": cpu, "frames": frames, "births": births, "late": late}


def baseline_speed(frames: int) -> dict[str, Any]:
    """From the founders on, so it is spared the cost of births."""
    torch.set_num_threads(1)
    baseline = Baseline(spec_of("ecology", {}))
    for _ in range(64):
        baseline.tick()
    started, steps = np.array([time.perf_counter(), time.process_time()]), 0
    for _ in range(frames):
        steps += len(baseline.world.living)
        baseline.tick()
    wall, cpu = np.array([time.perf_counter(), time.process_time()]) - started
    return {"steps": steps, "wall": wall, "cpu": cpu, "frames": frames, "births": 0, "late": "–"}


def speed() -> list[dict[str, str]]:
    cases = {
        "A learner for each creature": baseline_speed(192),
        "`ecology`": lab_speed("ecology", 2000),
        "`ecology_large`": lab_speed("ecology_large", 2000),
    }
    slowest = next(own["wall"] / own["steps"] for own in cases.values())
    return [
        {
            "Case": title,
            "Creatures": f"{own['steps'] / own['frames']:,.0f}",
            "Births": f"{own['births']:,.0f}",
            "Creature-steps/s": f"{own['steps'] / own['wall']:,.0f}",
            "µs each": f"{1e6 * own['wall'] / own['steps']:.1f}",
            "µs of CPU": f"{1e6 * own['cpu'] / own['steps']:.1f}",
            "Ratio": f"{slowest * own['steps'] / own['wall']:.1f}×",
            "Compiles after the first birth": str(own["late"]),
        }
        for title, own in cases.items()
    ]


def memory() -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    with training(spec_of("ecology", MAYFLIES)) as (session, pauses, _):
        for _ in pauses:
            world = session.driver.habitat.world
            if (births := world.lives - world.rules.num_agents) >= 10_000 * (len(rows) + 1):
                size = psutil.Process().memory_info().rss / 1e6
                rows.append({"Births": f"{births:,}", "Bodies": str(len(world.creatures)), "MB": f"{size:.0f}"})
            if births >= 100_000:
                break
    return rows


def finished(name: str, settings: dict[str, Any], out: Path) -> tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]:
    """A run's entry in the summary, its population and its lives."""
    if not (out / "summary.json").exists():
        slm_lab.Session(spec_of(name, settings), out).run()
    elif json.loads((out / "summary.json").read_text())["status"] != "finished":
        slm_lab.Trial.resume(out).run()
    population, lives = (pd.read_csv(out / "t0" / "s0" / f"{table}.csv") for table in ("population", "lives"))
    return json.loads((out / "summary.json").read_text())["sessions"][0], population, lives.sort_values("life")


def learning(out: Path) -> list[dict[str, str]]:
    rows = []
    for name in ("ecology_bandits", "ecology_bandits_a2c", "ecology_bandits_acktr"):
        curves = [finished(name, {"meta.seed": seed}, out / f"{name}_{seed}")[1] for seed in SEEDS]
        below = [own.frame[own.policy_score.iloc[::-1].cummax().iloc[::-1] < 0.2].min() for own in curves]
        rows.append(
            {
                "Spec": f"`{name}`",
                "First score": ", ".join(sorted({f"{own.policy_score.iloc[0]:.2f}" for own in curves})),
                "Last score": ", ".join(f"{own.policy_score.iloc[-1]:.3f}" for own in curves),
                "Under 0.2 from frame": ", ".join(f"{frame:.0f}" for frame in below),
            }
        )
    return rows


def selection(out: Path) -> list[dict[str, str]]:
    rows = []
    for title, inherit in (("inherited", True), ("random", False)):
        for seed in SEEDS:
            settings = {"meta.seed": seed, "env.inherit": inherit}
            entry, population, lives = finished("ecology", settings, out / f"ecology_{title}_{seed}")
            founders, latest = lives[lives.generation == 0].eat_preference, lives.eat_preference.iloc[-NEWBORNS:]
            births = lives.set_index("life").birth
            children = lives.dropna(subset="parents")
            parents = children.parents.str.split().explode().astype(int)
            gap = (children.birth[parents.index].to_numpy() - births[parents].to_numpy()).mean()
            rows.append(
                {
                    "Genomes": title,
                    "Seed": str(seed),
                    "Outcome": f"extinct at {entry['frames']:,}" if entry["extinct"] else "alive",
                    "Population": f"{population.population.mean():.0f}",
                    "Generation": f"{population.generation.dropna().iloc[-1]:.0f}",
                    "Frames ÷ parents' age": f"{entry['frames'] / gap:.0f}",
                    "Founders": f"{founders.mean():+.3f}",
                    "Last births": f"{latest.mean():+.3f}",
                    "Living": f"{population.eat_preference.dropna().iloc[-1]:+.3f}",
                }
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=["speed", "memory", "learning", "selection"], default="speed")
    parser.add_argument("--out", type=Path, default=Path("data/ecology_benchmark"), help="where runs are kept")
    arguments = parser.parse_args()
    if arguments.part in ("speed", "memory"):
        print_table(speed() if arguments.part == "speed" else memory())
    else:
        print_table((learning if arguments.part == "learning" else selection)(arguments.out))


if __name__ == "__main__":
    main()
