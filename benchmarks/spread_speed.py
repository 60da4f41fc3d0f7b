"""The frames a second of MAPPO on simple_spread: the lab's, BenchMARL's on equal work, and the bare environment's.

python benchmarks/spread_speed.py                       # by the wall clock, on all usable cores
taskset -c 0 python benchmarks/spread_speed.py --cpu    # by CPU time, on one core

Both learners do what `mappo_spread` says. Each figure leaves out the start, and there is no evaluation.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from lab import ROOT, print_table, timed
from mpe2 import simple_spread_v4

COPIES, ROLLOUT, SEATS = 16, 800, 3  # a rollout is in frames
MINIBATCH, EPOCHS, LAYERS = 400, 8, [128, 128]  # a minibatch is in transitions, of which a frame has one for each seat
Clock = Callable[[], float]


def rate(marks: list[tuple[int, float]]) -> float:
    """From frames and times, over their last two thirds."""
    (first, started), (last, ended) = marks[len(marks) // 3], marks[-1]
    return (last - first) / (ended - started)


def bare_process(clock: Clock, frames: int = 15_000) -> float:
    """Random actions, and the `state()` that a centralised critic needs."""
    env, marks = simple_spread_v4.parallel_env(), []
    env.reset(seed=0)
    for frame, actions in enumerate(np.random.default_rng(0).integers(5, size=(frames, SEATS)).tolist()):
        env.step(dict(zip(env.agents, actions, strict=True)))
        env.state()
        if not env.agents:
            env.reset()
            marks.append((frame, clock()))
    return rate(marks)


def bare(clock: Clock) -> float:
    cores = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(cores) as pool:
        return sum(pool.map(bare_process, [clock] * cores))


def lab(clock: Clock) -> float:
    import slm_lab

    marks, frames = [], 60 * ROLLOUT

    class Timing(slm_lab.Callback):
        def on_log(self, session: Any, rows: Any) -> None:
            marks.append((session.frame, clock()))

    spec = slm_lab.load_spec("multi.json", "mappo_spread")
    keys = {"meta.log_frequency": 5 * ROLLOUT, "meta.eval_frequency": frames, "meta.eval_episodes": 1}
    keys |= {"meta.compile_from": 0}  # a whole run is compiled for nearly all of its frames
    keys |= {"meta.defaults": spec.meta.defaults, "agent": spec.agent[0].as_written}
    with tempfile.TemporaryDirectory() as out:
        slm_lab.train(spec.env[0].to_plain(), frames=frames, seed=0, callbacks=[Timing()], out=out, overrides=keys)
    return rate(marks)


def benchmarl(clock: Clock) -> float:
    sys.path.append(peer_folder())
    from benchmarl_peer import train

    return rate(train(COPIES, ROLLOUT, -(-MINIBATCH // SEATS), EPOCHS, LAYERS, clock))


def peer_folder() -> str:
    """With what `benchmarl.txt` lists, set up on first use."""
    listing = ROOT / "benchmarks" / "benchmarl.txt"
    folder = listing.with_name(".benchmarl")
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", str(folder), "-r", str(listing)], check=True)
    return str(folder)


def main() -> None:
    runners = {"The lab": lab, "BenchMARL": benchmarl, "The bare environment": bare}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, which needs a single usable core")
    parser.add_argument("--only", choices=runners, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.cpu and len(os.sched_getaffinity(0)) > 1:
        parser.error("--cpu counts the time of one process. Run it under taskset -c 0.")
    if arguments.only:
        print(json.dumps({"rate": runners[arguments.only](time.process_time if arguments.cpu else time.perf_counter)}))
        return
    rates = {name: timed([sys.executable, *sys.argv, "--only", name])[0]["rate"] for name in runners}
    print_table(
        [
            {"Runner": name, "Frames a second": f"{speed:,.0f}", "The lab's is": f"{rates['The lab'] / speed:.2f}×"}
            for name, speed in rates.items()
        ]
    )


if __name__ == "__main__":
    main()
