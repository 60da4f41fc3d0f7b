"""SAC and PPO beside RLtools, which is written in C++, on equal work in Gymnasium's Pendulum.

python benchmarks/native.py [sac] [ppo] [--repeats 3]

Times are the CPU time of one thread, after a warm-up that leaves out compiling.
"""

import argparse
import time
from statistics import median
from typing import Any, NamedTuple

from lab import ROOT, peers_python, print_table, timed

import slm_lab


class Case(NamedTuple):
    agent: dict[str, Any]
    copies: int
    warm_up: int
    frames: int


_NET = {"hid_layers": [64, 64], "hid_layers_activation": "relu", "optim_spec": {"name": "Adam", "lr": 1e-3}}
_SAC = {"algorithm": {"name": "SoftActorCritic", "training_start_step": 100}, "memory": {"batch_size": 100}}
_PPO = {"algorithm": {"name": "PPO", "time_horizon": 128, "minibatch_size": 256, "training_epoch": 10}}
CASES = {
    "sac": Case(_SAC | {"net": _NET}, 1, 500, 8000),
    "ppo": Case(_PPO | {"net": _NET | {"clip_grad_val": None}}, 16, 2 * 2048, 50 * 2048),
}


def lab_pace(case: Case) -> float:
    env = {"name": "Pendulum-v1", "num_envs": case.copies, "max_frame": case.frames}
    meta = {"seed": 0, "threads": 1, "workers": 1, "compile": True, "defaults": "classic"}
    session = slm_lab.Session(slm_lab.Spec.parse({"agent": case.agent, "env": env, "meta": meta}))
    session.begin()
    with session.computing():
        session.driver.advance({0: case.warm_up})
        since = time.process_time()
        session.driver.advance({0: case.frames})
        seconds = time.process_time() - since
    session.close()
    return (case.frames - case.warm_up) / seconds


def peer_pace(name: str, case: Case) -> float:
    script = str(ROOT / "benchmarks" / "rltools_peer.py")
    return timed([peers_python("rltools"), script, name, str(case.warm_up), str(case.frames)])[0]["fps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for name in arguments.names or CASES:
        pairs = [(lab_pace(CASES[name]), peer_pace(name, CASES[name])) for _ in range(arguments.repeats)]
        own, peer = map(median, zip(*pairs, strict=True))
        rows.append({"Case": name, "Lab": f"{own:,.0f}", "RLtools": f"{peer:,.0f}", "Ratio": f"**{own / peer:.2f}×**"})
    print_table(rows)


if __name__ == "__main__":
    main()
