"""Time the lab beside a bare UnityEnvironment loop, on the stand-in player. Run it on an idle machine.

python benchmarks/unity.py                     the ratio of their times
python benchmarks/unity.py --learn [TASK ...]  greedy returns on the stand-in's tasks
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from typing import Any

from lab import ROOT, print_table

sys.path.insert(0, str(ROOT))

import slm_lab
from tests.unity.standin import build
from tests.unity.stock import StockEnvironment
from tests.unity.tasks import TASKS

STEPS, ROUNDS = 500, 11
RANDOM = {"algorithm": {"name": "Random"}}


def new_session(player: Path, agent: Any, scene: str, frames: int, seed: int, out: Any = None) -> slm_lab.Session:
    env = {"kind": "unity", "name": str(player), "args": ["--scene", scene], "max_frame": frames}
    meta = {"seed": seed, "eval_frequency": None, "compile": False, "threads": 1}
    return slm_lab.Session(slm_lab.Spec.parse({"agent": agent, "env": env, "meta": meta}), out)


def seconds(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
    return time.perf_counter() - started


def compare_speed(player: Path) -> None:
    """Both sides send random actions to the twelve agents of the Balance scene, in turns."""
    with (
        closing(StockEnvironment(str(player))) as env,
        closing(new_session(player, RANDOM, "Balance", 10**9, 0)) as lab,
    ):
        env.reset()
        lab.loop.reset(lab.seed)
        ((name, spec),) = env.behavior_specs.items()

        def bare_step() -> None:
            env.set_actions(name, spec.action_spec.random_action(len(env.get_steps(name)[0])))
            env.step()

        _warm_up, *rounds = [(seconds(bare_step), seconds(lab.loop.tick)) for _ in range(1 + ROUNDS)]
    ratios = [own / bare for bare, own in rounds]
    bare, own = (STEPS / median(side) for side in zip(*rounds, strict=True))
    ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print_table([{"Bare, steps/s": f"{bare:,.0f}", "Lab, steps/s": f"{own:,.0f}", "Lab's time / bare": ratio}])


def learn(player: Path, task: str, seeds: int) -> dict[str, str]:
    agent, scene, frames = TASKS[task]

    def returns(agent: Any, frames: int, seed: int) -> list[float]:
        with tempfile.TemporaryDirectory() as out:
            summary = new_session(player, agent, scene, frames, seed, out).run()
        return [body["eval_return"] for body in summary["sessions"][0]["bodies"]]

    runs = [returns(agent, frames, seed) for seed in range(seeds)]
    return {
        "Task": task,
        "Frames": f"{frames:,}",
        "Random": f"{mean(returns(RANDOM, 10, 0)):.2f}",
        "Mean of the bodies, by seed": ", ".join(f"{mean(run):.2f}" for run in runs),
        "Worst body": f"{min(map(min, runs)):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--learn", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.learn or ()) - set(TASKS):
        parser.error(f"unknown task {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        player = build(folder)
        if options.learn is None:
            compare_speed(player)
        else:
            print_table([learn(player, task, options.seeds) for task in options.learn or TASKS])


if __name__ == "__main__":
    main()
