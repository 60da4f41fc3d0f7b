"""The cost of a tick against the number of bodies, and 64 bodies with their own weights against 64 agents.

python benchmarks/bodies.py [--part ticks|agents] [--traced]

All play CartPole with one copy each, and learn with PPO on two 64×64 nets. Learning is included, compiling is not.
Each has its default number of threads, which is 1 but for many bodies with their own weights.
"""

import argparse
import statistics
import time
from typing import Any

from lab import print_table

import slm_lab

HORIZON = 128
PPO = {"algorithm": {"name": "PPO", "time_horizon": HORIZON, "minibatch_size": HORIZON, "training_epoch": 4}}


def start(agents: list[dict[str, Any]], bodies: int, compiled: bool) -> slm_lab.Session:
    """A session that has been through one rollout, so that its steps are built."""
    env = {"name": "CartPole-v1", "max_frame": 10**9}
    meta = {"seed": 0, "compile": compiled, "trace": True, "workers": 1, "defaults": "classic"}
    session = slm_lab.Session(slm_lab.Spec.parse({"agent": agents, "env": env, "body": {"num": bodies}, "meta": meta}))
    session.loop.reset(0)
    seconds_a_tick(session, 2 * HORIZON)
    return session


def seconds_a_tick(session: slm_lab.Session, ticks: int) -> float:
    with session.computing():
        started = time.perf_counter()
        for _ in range(ticks):
            session.loop.tick()
        return (time.perf_counter() - started) / ticks


def tick_rows(compiled: bool) -> list[dict[str, str]]:
    rows = []
    for bodies in (1, 10, 100, 1000):
        row = {"Bodies": f"{bodies:,}"}
        for title, shared in (("Shared", True), ("Own weights", False)):
            session = start([PPO | {"share_weights": shared}], bodies, compiled)
            ticks = HORIZON * max(1, 10 // bodies)
            cost = 1e6 * statistics.median(seconds_a_tick(session, ticks) for _ in range(3))
            row |= {f"{title}: µs a tick": f"{cost:,.0f}", f"{title}: µs a body": f"{cost / bodies:.1f}"}
        rows.append(row)
    return rows


def agents_row(compiled: bool) -> dict[str, str]:
    sessions = start([PPO | {"share_weights": False}], 64, compiled), start([PPO] * 64, 1, compiled)
    pairs = [[seconds_a_tick(session, 4 * HORIZON) for session in sessions] for _ in range(3)]
    together, apart = (64 / statistics.median(side) for side in zip(*pairs, strict=True))
    return {
        "Mode": "compiled" if compiled else "traced",
        "64 bodies, frames/s": f"{together:,.0f}",
        "64 agents, frames/s": f"{apart:,.0f}",
        "Ratio": f"**{together / apart:.1f}×**",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=["ticks", "agents"])
    parser.add_argument("--traced", action="store_true", help="time the ticks without compiling")
    arguments = parser.parse_args()
    if arguments.part != "agents":
        print_table(tick_rows(not arguments.traced))
    if arguments.part != "ticks":
        print_table([agents_row(compiled) for compiled in (False, True)])


if __name__ == "__main__":
    main()
