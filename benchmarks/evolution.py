"""Speed and learning of the specs in spec/evolution.json. Time them on an idle machine.

python benchmarks/evolution.py speed | seeds [SPEC ...] | champion RUN [RUN ...] | plot RUN [RUN ...]
"""

import argparse
import math
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from lab import ROOT, print_table, run_lab
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import slm_lab
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.experiment.assembly.spec import load_run_spec
from slm_lab.experiment.runs.playback import Playback
from slm_lab.storage.saved_run import SavedRun
from slm_lab.workers.process import usable_cores

FILE = "spec/evolution.json"
SMALL = (
    "tpg_cartpole",
    "tpg_acrobot",
    "tpg_pendulum",
    "tpg_multitask",
    "xnes_cartpole",
    "snes_acrobot",
    "bdnes_pendulum",
)
QUIET = {"meta.eval_frequency": None, "meta.eval_episodes": 1}
# The first generation, in which workers start and the dictionary fills, is not timed.
ATARI = {
    "tpg_boxing": {"env.max_generation": 2},
    "six_neurons_demon_attack": {
        "env.max_generation": 3,
        "agent.algorithm.compressor": {"novelty": 1e-6, "tolerance": 0, "max_centroids": 50},
    },
}


def bare_rate(name: str, seconds: float) -> float:
    """Steps a second of the spec's environment, played at random with unseeded resets, and nothing else."""
    with closing(Factory(slm_lab.load_spec(FILE, name).env[0])()) as env:
        env.reset(seed=0)
        actions, steps, started = (
            np.random.default_rng(0).integers(env.action_space.n, size=1000),
            0,
            time.perf_counter(),
        )
        while time.perf_counter() - started < seconds:
            steps += 1
            if any(env.step(actions[steps % len(actions)])[2:4]):
                env.reset()
        return steps / (time.perf_counter() - started)


def speed() -> None:
    runs = [run_lab(FILE, "tpg_cartpole", "train", QUIET | {"meta.seed": seed})[0]["sessions"][0] for seed in range(3)]
    rate = median(run["frames"] / run["train_seconds"] for run in runs)
    rows = [{"Spec": "`tpg_cartpole`", "Frames/s": f"{rate:,.0f}", "Bare emulators": "", "Share": ""}]
    cores = usable_cores()
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        for name, settings in ATARI.items():
            before = sum(pool.map(bare_rate, [name] * cores, [8] * cores))
            with tempfile.TemporaryDirectory() as out:
                run_lab(FILE, name, "train", QUIET | settings | {"meta.seed": 0}, out=Path(out))
                log = pd.read_csv(Path(out) / "t0/s0/train.csv")
            bare = (before + sum(pool.map(bare_rate, [name] * cores, [8] * cores))) / 2
            assert "centroids" not in log or log["centroids"].iloc[1] == 50
            rate = log["frame"].diff().sum() / log["wall_t"].diff().sum()
            cells = f"`{name}`", f"{rate:,.0f}", f"{bare:,.0f}", f"**{rate / bare:.0%}**"
            rows.append(dict(zip(rows[0], cells, strict=True)))
    print_table(rows)


def seeds(names: list[str]) -> None:
    """The last champion on 100 fresh episodes."""
    rows = []
    for name in names or SMALL:
        runs = [run_lab(FILE, name, "train", {"meta.seed": seed, "meta.final_eval_episodes": 100}) for seed in range(5)]
        sessions = [summary["sessions"][0] for summary, _ in runs]
        scores = [" and ".join(f"{body['eval_return']:.0f}" for body in own["bodies"]) for own in sessions]
        frames, slowest = median(own["frames"] for own in sessions), max(seconds for _, seconds in runs)
        cells = f"`{name}`", f"{frames:,.0f}", "; ".join(scores), f"{slowest:.0f} s"
        rows.append(dict(zip(("Spec", "Frames", "Each seed", "Slowest run"), cells, strict=True)))
    print_table(rows)


def champion(runs: list[str], episodes: int = 30) -> None:
    """Each run's last champion, and a random player, on fresh episodes under the same cap."""
    rows = []
    for path in runs:
        run = SavedRun(path)
        spec, entry = load_run_spec(run.spec_file()), run.best_session()
        played = Playback(run, spec, [entry], "last").evaluate(episodes, None)["sessions"][0]["bodies"][0]
        own = played["eval_return"], played["eval_return_std"] / math.sqrt(episodes - 1)
        random = random_play(spec, episodes)
        log = pd.read_csv(run.path / "t0/s0/train.csv")
        rows.append(
            {
                "Spec": f"`{spec.name}`",
                "Generations": f"{entry['updates']}",
                "Frames": f"{entry['frames']:,}",
                "Mean fitness": f"{log['fitness_mean'].iloc[0]:,.1f} to {log['fitness_mean'].iloc[-1]:,.1f}",
                "Best fitness": f"{log['fitness_max'].max():,.0f}",
                "Champion": "{:,.1f} ± {:.1f}".format(*own),
                "Random": "{:,.1f} ± {:.1f}".format(*random),
                "Standard errors apart": f"{(own[0] - random[0]) / math.hypot(own[1], random[1]):.1f}",
            }
        )
    print_table(rows)


def plot(runs: list[str]) -> None:
    """Each run's fitness, into docs/evolution.png."""
    figure = Figure(figsize=(3.3 * len(runs), 2.8), layout="constrained")
    for position, path in enumerate(runs, start=1):
        run = SavedRun(path)
        log = pd.read_csv(run.path / "t0/s0/train.csv")
        axes = figure.add_subplot(1, len(runs), position, title=load_run_spec(run.spec_file()).name)
        axes.plot(log["generation"], log["fitness_max"], color="C1", label="best")
        axes.plot(log["generation"], log["fitness_mean"], color="C0", label="mean")
        axes.set_xlabel(f"generation ({log['frame'].iloc[-1]:,} frames in all)")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("fitness")
    figure.axes[0].legend(frameon=False)
    figure.savefig(ROOT / "docs" / "evolution.png", dpi=90)


def random_play(spec: Any, episodes: int) -> tuple[float, float]:
    env = spec.to_json()["env"] | {"max_frame": 1, "max_generation": None}
    blocks = {"agent": {"algorithm": {"name": "Random"}}, "env": env, "meta": {"seed": 0, "eval_episodes": episodes}}
    with closing(slm_lab.Session(slm_lab.Spec.parse(blocks))) as session:
        returns = session.evaluators[0].run(0)["total_reward"]
    return returns.mean(), returns.std(ddof=1) / math.sqrt(episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"speed": lambda _: speed(), "seeds": seeds, "champion": champion, "plot": plot}
    parser.add_argument("what", choices=parts)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    parts[arguments.what](arguments.names)
