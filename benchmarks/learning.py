"""Train the shipped specs that `three_keys.py` does not cover, and set their scores beside reference scores.

python benchmarks/learning.py [SPEC ...] [--jobs 2] [--set PATH=JSON] [--plot FILE]

Each run takes one core. Finished runs in --out are reused, so the suite can be run in parts.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from lab import ROOT, print_table, train_once
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from slm_lab.analysis.metrics import interquartile_mean


class Case(NamedTuple):
    file: str
    goal: float
    reference: str  # RL Baselines3 Zoo's single run, at its own budget
    seeds: int = 5


CASES = {
    "a2c_cartpole": Case("classic", 450, "500 (500k)"),
    "acktr_cartpole": Case("classic", 450, ""),
    "reinforce_cartpole": Case("classic", 450, ""),
    "sarsa_cartpole": Case("classic", 450, ""),
    "recurrent_ppo_cartpole": Case("classic", 400, ""),
    "ppo_pendulum": Case("classic", -200, "-172 (100k, gSDE)"),
    "sac_pendulum": Case("classic", -170, "-157 (20k)"),
    "td3_pendulum": Case("classic", -170, "-152 (20k)"),
    "crossq_pendulum": Case("classic", -170, ""),
    "ddqn_per_lunar": Case("box2d", 245, "154 (DQN, 100k, v2)"),
    "ppo_pong": Case("atari", 10, "21.0 (10M)", seeds=1),
}


def train(name: str, seed: int, root: Path, settings: dict[str, Any]) -> dict[str, Any]:
    return train_once(f"spec/{CASES[name].file}.json", name, settings | {"meta.seed": seed}, root / name / str(seed))


def table_row(name: str, sessions: list[dict[str, Any]]) -> dict[str, str]:
    case, scores = CASES[name], [session["bodies"][0]["eval_return"] for session in sessions]
    score = interquartile_mean(scores)
    return {
        "Spec": f"`{name}`",
        "Frames": EngFormatter(sep="")(round(sessions[0]["frames"], -4)),
        "Return": f"**{score:,.1f}**" + ("" if score >= case.goal else " (a miss)"),
        "Goal": f"{case.goal:,}",
        "Each seed": "; ".join(f"{score:,.0f}" for score in scores),
        "Zoo": case.reference,
    }


def plot(names: list[str], root: Path, path: Path) -> None:
    rows = -(-len(names) // 4)
    figure = Figure(figsize=(13, 2.4 * rows), layout="constrained")
    for position, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, 4, position, title=name)
        curves = pd.concat(pd.read_csv(root / name / str(seed) / "curves.csv") for seed in range(CASES[name].seeds))
        scores = curves.pivot(index="frame", columns="seed", values="total_reward")
        axes.plot(scores, color="C0", alpha=0.25, linewidth=1)
        axes.plot(scores.apply(lambda row: interquartile_mean(list(row)), axis=1), color="C0", linewidth=2)
        axes.axhline(CASES[name].goal, color="gray", linestyle="--", linewidth=1)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="SPEC", help=", ".join(CASES))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "learning")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=JSON", help="use with an --out of its own")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    names, root = arguments.names or list(CASES), arguments.out.resolve()
    settings = {path: json.loads(value) for path, value in (pair.split("=", 1) for pair in arguments.set)}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            name: [pool.submit(train, name, seed, root, settings) for seed in range(CASES[name].seeds)]
            for name in names
        }
        print_table([table_row(name, [run.result() for run in runs[name]]) for name in names])
    if arguments.plot:
        plot(names, root, arguments.plot)


if __name__ == "__main__":
    main()
