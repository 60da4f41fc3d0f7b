"""Compare learning in bfloat16 and in float32, on five seeds, wherever `precision: auto` would pick bfloat16.

python benchmarks/precision.py [--jobs 2]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
from lab import ROOT, print_table, train_once

CATCH = {
    "env": {"name": "precision:Catch", "num_envs": 8, "max_frame": 20_000},
    "meta.eval_episodes": 50,
    "agent.algorithm.time_horizon": 32,
    "agent.algorithm.minibatch_size": 64,
    "agent.algorithm.clip_eps_spec": 0.2,
    "agent.net.optim_spec.lr": 0.001,
}
CASES = {
    "`sac_pendulum`": ("classic.json", "sac_pendulum", {"meta.defaults": "classic", "agent.net.optim_spec.lr": 0.001}),
    "PPO with the Nature CNN, on Catch": ("atari.json", "ppo_pong", CATCH),
}


class Catch(gymnasium.Env):
    """A ball falls down a 7×7 grid, drawn at 42×42. Catching it pays 1, and missing it -1."""

    observation_space = gymnasium.spaces.Box(0, 255, (42, 42), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.height, (self.ball, self.paddle) = 0, self.np_random.integers(7, size=2)
        return self.screen(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.height, self.paddle = self.height + 1, min(max(self.paddle + action, 0), 6)
        landed = self.height == 6
        return self.screen(), landed * (1.0 if self.ball == self.paddle else -1.0), landed, False, {}

    def screen(self) -> np.ndarray:
        grid = np.zeros((7, 7), np.uint8)
        grid[self.height, self.ball] = grid[6, self.paddle] = 255
        return grid.repeat(6, 0).repeat(6, 1)


def curve(file: str, name: str, settings: dict[str, Any], root: Path) -> pd.Series:
    out = root / name / settings["agent.net.precision"] / str(settings["meta.seed"])
    train_once(file, name, settings, out, cwd=ROOT / "benchmarks")
    return pd.read_csv(out / "curves.csv").total_reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "precision")
    arguments, rows = parser.parse_args(), []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for title, (file, name, settings) in CASES.items():
            for precision in ("float32", "bfloat16"):
                own = settings | {"agent.net.precision": precision}
                runs = [
                    pool.submit(curve, file, name, own | {"meta.seed": seed}, arguments.out.resolve())
                    for seed in range(5)
                ]
                curves = pd.concat([run.result() for run in runs], axis=1)
                scores = {"Final return": curves.iloc[-1], "Mean over the curve": curves.mean()}
                cells = {key: f"{own.mean():.3g} ± {own.sem():.2g}" for key, own in scores.items()}
                rows.append({"Task": title, "Precision": precision} | cells)
    print_table(rows)


if __name__ == "__main__":
    main()
