"""Kill one run many times with SIGKILL, resume it each time, and compare it with a run that was never stopped.

python benchmarks/kills.py [CASE ...] [--kills 50]

One kill in ten falls while the process starts or restores, and the others at a random moment of training. Checkpoints
are frequent, so that many kills fall inside one.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
from lab import ROOT, print_table

PPO = {"algorithm": {"name": "PPO", "time_horizon": 128, "training_epoch": 4}}
SCALED = {"normalize_obs": True, "normalize_reward": True}
SMALL = {"algorithm": {"name": "DQN", "training_frequency": 16}, "memory": {"batch_size": 8, "max_size": 5000}}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "CartPole": (PPO, {"name": "CartPole-v1", "num_envs": 8, "max_frame": 100_000}),
    "HalfCheetah": (PPO, {"name": "HalfCheetah-v5", "max_frame": 20_000} | SCALED),
    "LunarLander": (
        {"algorithm": {"name": "DoubleDQN", "num_step_returns": 3}, "memory": {"name": "PrioritizedReplay"}},
        {"name": "LunarLander-v3", "num_envs": 2, "max_frame": 40_000},
    ),
    "Pong": (SMALL | {"net": {"fc_hid_layers": [32]}}, {"name": "ALE/Pong-v5", "max_frame": 9000}),
    "simple_spread": (
        {"algorithm": PPO["algorithm"] | {"name": "MAPPO"}},
        {"kind": "pettingzoo", "name": "mpe/simple_spread-v4", "num_envs": 2, "max_frame": 10_000} | SCALED,
    ),
}


def launch(*arguments: Any) -> "subprocess.Popen[str]":
    command = [sys.executable, str(ROOT / "run_lab.py"), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process: "subprocess.Popen[str]") -> None:
    _, errors = process.communicate()
    if process.returncode:
        sys.exit(errors)


def outcome(run: Path) -> tuple[str, list[str]]:
    """The final hash, and the three tables without their times."""
    tables = [pd.read_csv(path, dtype=str) for path in sorted((run / "t0" / "s0").glob("*.csv"))]
    rows = [table.drop(columns=["wall_t", "fps"], errors="ignore").to_csv() for table in tables]
    return json.loads((run / "summary.json").read_text())["sessions"][0]["weights_sha256"], rows


def checkpoints(run: Path) -> int:
    return max((int(path.stem) for path in run.glob("t0/s0/checkpoint/[0-9]*.json")), default=-1)


def kill_often(name: str, kills: int, folder: Path) -> dict[str, str]:
    agent, env = CASES[name]
    meta = {
        "seed": 0,
        "threads": 1,
        "workers": 1,
        "compile": False,
        "trace": True,
        "eval_episodes": 1,
        "eval_max_t": 50,
    }
    meta["checkpoint_frequency"] = env["max_frame"] // (8 * kills)
    (spec := folder / "spec.json").write_text(json.dumps({name: {"agent": agent, "env": env, "meta": meta}}))
    whole, run, rng = folder / "whole", folder / "killed", random.Random(name)
    finish(launch(spec, name, "train", "--out", whole))

    process, frame, done = launch(spec, name, "train", "--out", run), 0, 0
    while checkpoints(run) < 0:
        time.sleep(0.01)
    for done in range(1, kills + 1):
        assert process.stderr
        if done > 1 and rng.random() < 0.1:
            time.sleep(rng.uniform(0, 2))
        else:
            for line in process.stderr if done > 1 else ():
                if "resumes at frame" in line:
                    frame = int(line.split()[-1].strip(".").replace(",", ""))
                    break
            # On average, an even share of the checkpoints that are left.
            left = (env["max_frame"] - frame) / meta["checkpoint_frequency"]
            goal = checkpoints(run) + rng.uniform(0, 2) * left / (kills - done + 8)
            while checkpoints(run) < int(goal) and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.05))
        if process.poll() is not None:
            done -= 1
            break
        process.kill()
        process.communicate()
        process = launch(f"train@{run}")
    finish(process)
    (expected_hash, expected_rows), (found_hash, found_rows) = outcome(whole), outcome(run)
    return {
        "Environment": name,
        "Algorithm": agent["algorithm"]["name"],
        "Frames": f"{env['max_frame']:,}",
        "Kills": str(done),
        "Last resumed at": f"{frame:,}",
        "Same hash": "yes" if found_hash == expected_hash else "NO",
        "Same rows": "yes" if found_rows == expected_rows else "NO",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--kills", type=int, default=50)
    arguments, rows = parser.parse_args(), []
    for name in arguments.names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(kill_often(name, arguments.kills, Path(folder)))
        print(*rows[-1].values(), file=sys.stderr)
    print_table(rows)
    sys.exit(any("NO" in row.values() for row in rows))


if __name__ == "__main__":
    main()
