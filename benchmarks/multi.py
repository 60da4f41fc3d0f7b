"""Train the multi-agent specs on several seeds, and set their scores beside their goals.

python benchmarks/multi.py [SPEC ...] [--jobs 2]

Each run takes one core. Finished runs in --out are reused, so the suite can be run in parts.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pettingzoo
from lab import ROOT, print_table, train_once

import slm_lab

# Each spec's goal, and its number of seeds.
CASES = {
    "ppo_multitask": ("475 and −100, on 4 seeds of 5", 5),
    "mappo_spread": ("−14", 2),
    "ppo_speaker_listener": ("−20", 3),
    "ppo_tictactoe": ("under 5% lost, and no illegal move", 1),
}
GAMES = 2000


def against_random(run: Path) -> str:
    """The last policy plays a random player in plain PettingZoo, and moves first in half of the games."""
    policy, env = slm_lab.load_policy(run, checkpoint="last"), pettingzoo.make("aec", "classic/tictactoe-v3")
    rng, lost, illegal = np.random.default_rng(0), 0, 0
    for game in range(GAMES):
        env.reset()
        for seat in env.agent_iter():
            observation, reward, over, _, _ = env.last()
            ours, action = seat == env.possible_agents[game % 2], None
            if not over:
                legal = np.flatnonzero(observation["action_mask"])
                action = policy.act(observation) if ours else rng.choice(legal)
                illegal += action not in legal
            lost += over and ours and reward < 0
            env.step(action)
    return f"{lost / GAMES:.1%} lost, {illegal} illegal"


def score(name: str, seed: int, root: Path) -> str:
    run = root / name / str(seed)
    settings: dict[str, Any] = {"meta.seed": seed, "meta.final_eval_episodes": 100 if name == "ppo_multitask" else 400}
    bodies = train_once("spec/multi.json", name, settings, run)["bodies"]
    if name == "ppo_tictactoe":
        return against_random(run)
    envs = dict.fromkeys(body["aeb"][1] for body in bodies)
    means = (np.mean([body["eval_return"] for body in bodies if body["aeb"][1] == e]) for e in envs)
    return " and ".join(f"{mean:.1f}".replace("-", "−") for mean in means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="SPEC", help=", ".join(CASES))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "multi")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            name: [pool.submit(score, name, seed, arguments.out.resolve()) for seed in range(CASES[name][1])]
            for name in arguments.names or CASES
        }
        rows = [
            {"Spec": f"`{name}`", "Goal": CASES[name][0], "Each seed": "; ".join(run.result() for run in seeds)}
            for name, seeds in runs.items()
        ]
    print_table(rows)


if __name__ == "__main__":
    main()
