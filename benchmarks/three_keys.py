"""What specs of three keys score, and how soon beside tuned peers.

python benchmarks/three_keys.py scores [ALGORITHM:TASK ...] [--units 1000] [--jobs 2]
python benchmarks/three_keys.py time [TASK ...]
python benchmarks/three_keys.py sac [TASK ...]

`scores` trains each seed on one core, and reuses the finished runs in --out. The other two need an idle machine.
`time` sets PPO's whole process, from an empty cache, beside Stable-Baselines3 with RL Zoo's settings.
`sac` sets SAC's whole process beside the steady pace of SBX's, both with their defaults.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from lab import ROOT, peers_python, print_table, run_lab, timed, train_once

from slm_lab.analysis.metrics import interquartile_mean


class Goal(NamedTuple):
    frames: int
    score: float
    seeds: int = 5


SAC = "SoftActorCritic"
GOALS = {
    ("PPO", "CartPole-v1"): Goal(50_000, 495),
    ("PPO", "Acrobot-v1"): Goal(200_000, -85),
    ("PPO", "MountainCar-v0"): Goal(300_000, -115),
    ("PPO", "Pendulum-v1"): Goal(100_000, -190),
    ("PPO", "MountainCarContinuous-v0"): Goal(100_000, 88),
    ("PPO", "Taxi-v4"): Goal(300_000, 7.5),
    ("PPO", "minigrid:MiniGrid-DoorKey-5x5-v0"): Goal(100_000, 0.9),
    ("PPO", "LunarLander-v3"): Goal(400_000, 240),
    ("PPO", "BipedalWalker-v3"): Goal(1_000_000, 288, seeds=3),
    ("PPO", "Hopper-v5"): Goal(1_000_000, 2410, seeds=3),
    ("PPO", "Walker2d-v5"): Goal(1_000_000, 3480, seeds=3),
    ("PPO", "HalfCheetah-v5"): Goal(1_000_000, 5000, seeds=3),
    ("DQN", "CartPole-v1"): Goal(100_000, 490),
    ("DQN", "Acrobot-v1"): Goal(100_000, -85),
    ("DQN", "MountainCar-v0"): Goal(150_000, -115),
    ("DQN", "LunarLander-v3"): Goal(300_000, 240),
    (SAC, "Pendulum-v1"): Goal(10_000, -170),
    (SAC, "MountainCarContinuous-v0"): Goal(50_000, 88),
    (SAC, "BipedalWalker-v3"): Goal(200_000, 280, seeds=3),
    (SAC, "Hopper-v5"): Goal(300_000, 2400, seeds=3),
    (SAC, "Walker2d-v5"): Goal(300_000, 2500, seeds=3),
    (SAC, "HalfCheetah-v5"): Goal(300_000, 8000, seeds=3),
}
RACED_TO_THE_GOAL = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")
MUJOCO = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
TIMED = (*RACED_TO_THE_GOAL, "LunarLander-v3", "BipedalWalker-v3", *MUJOCO)


def write_spec(folder: Path, algorithm: str, task: str, units: float = 1) -> str:
    env: dict[str, Any] = {"name": task, "max_frame": GOALS[algorithm, task].frames}
    if task.startswith("minigrid"):
        env["wrappers"] = ["minigrid.wrappers.FlatObsWrapper"]
    if units != 1:
        env["wrappers"] = [{"name": "tests.envs:InUnits", "observations": units, "shift": 5 * units, "rewards": units}]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "three_keys.json").write_text(
        json.dumps({"run": {"agent": {"algorithm": {"name": algorithm}}, "env": env}})
    )
    return str(folder / "three_keys.json")


def scores(arguments: argparse.Namespace) -> None:
    def train(algorithm: str, task: str, seed: int) -> float:
        folder = arguments.out.resolve() / f"{algorithm} {task.rpartition(':')[2]} x{arguments.units:g}" / str(seed)
        file = write_spec(folder, algorithm, task, arguments.units)
        settings = {"meta.seed": seed, "meta.eval_frequency": None, "meta.compile": "auto"}
        return train_once(file, "run", settings, folder / "run")["score"] / arguments.units

    cases = [tuple(name.split(":", 1)) for name in arguments.names] or list(GOALS)
    rows = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {case: [pool.submit(train, *case, seed) for seed in range(GOALS[case].seeds)] for case in cases}
        for (algorithm, task), own in runs.items():
            goal, each = GOALS[algorithm, task], [run.result() for run in own]
            score = interquartile_mean(each)
            cells = (f"**{shown(score)}**" + " (a miss)" * (score < goal.score), shown(goal.score))
            row = (algorithm, task.rpartition(":")[2], f"{goal.frames:,}", *cells, "; ".join(map(shown, each)))
            rows.append(dict(zip(("Algorithm", "Task", "Frames", "Return", "Goal", "Each seed"), row, strict=True)))
    print_table(rows)


def shown(score: float) -> str:
    return f"{score:.2f}" if abs(score) < 10 else f"{score:,.0f}"


def whole_process(algorithm: str, task: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        file = write_spec(Path(folder), algorithm, task)
        return run_lab(file, "run", "train", {"meta.seed": seed}, cache=str(Path(folder) / "cache"))[1]


def peer(*arguments: Any) -> dict[str, Any]:
    return timed([peers_python(), str(ROOT / "benchmarks" / "zoo_peer.py"), *map(str, arguments)])[0]


def time_to_a_score(arguments: argparse.Namespace) -> None:
    seconds: dict[str, tuple[float, float]] = {}
    for task in arguments.names or TIMED:
        goal = [GOALS["PPO", task].score] if task in RACED_TO_THE_GOAL else []
        pairs = [
            (whole_process("PPO", task, seed), peer("ppo", task, seed, *goal)["seconds"])
            for seed in range(arguments.repeats)
        ]
        seconds[task] = median(own for own, _ in pairs), median(other for _, other in pairs)
    seconds["**Sum**"] = sum(own for own, _ in seconds.values()), sum(other for _, other in seconds.values())
    print_table(
        [
            {"Task": task, "Lab": f"{own:,.0f} s", "SB3, tuned": f"{other:,.0f} s", "Ratio": f"{other / own:.1f}×"}
            for task, (own, other) in seconds.items()
        ]
    )


def pace_of_sac(arguments: argparse.Namespace) -> None:
    rows = []
    for task in arguments.names or MUJOCO:
        pairs = [
            (GOALS[SAC, task].frames / whole_process(SAC, task, seed), peer("sac", task, seed)["fps"])
            for seed in range(arguments.repeats)
        ]
        own, other = map(median, zip(*pairs, strict=True))
        rows.append({"Task": task, "Lab": f"{own:,.0f}", "SBX": f"{other:,.0f}", "Ratio": f"{own / other:.1f}×"})
    print_table(rows)


def main() -> None:
    parts = {"scores": scores, "time": time_to_a_score, "sac": pace_of_sac}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--units", type=float, default=1, help="multiply observations and rewards by this, and shift them"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "three_keys")
    arguments = parser.parse_intermixed_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
