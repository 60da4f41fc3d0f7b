"""PPO against what bounds it: Rejax, bare environments, and the loop with nothing to do. Run it on an idle machine.

python benchmarks/ceilings.py
"""

import json
import time
from statistics import median
from typing import Any

import gymnasium
from lab import ROOT, peers_python, print_table, run_lab, timed

import slm_lab

FILE, CASE = "spec/benchmark.json", "bench_ppo_cartpole"
QUIET = {"meta.seed": 0, "meta.eval_frequency": None, "meta.eval_episodes": 1}


def lab_rate(settings: dict[str, Any]) -> float:
    session = run_lab(FILE, CASE, "train", QUIET | settings)[0]["sessions"][0]
    return session["frames"] / session["train_seconds"]


def beside_rejax(copies: int) -> dict[str, str]:
    settings = {"env.num_envs": copies, "env.max_frame": 2**19}
    spec = json.dumps(run_lab(FILE, CASE, "check", settings)[0]["spec"])
    peer = timed([peers_python("rejax"), str(ROOT / "benchmarks" / "rejax_peer.py")], input=spec)[0]["fps"]
    own = lab_rate(settings)
    return {"Copies": str(copies), "Lab": f"{own:,.0f}", "Rejax": f"{peer:,.0f}", "Ratio": f"{own / peer:.2f}×"}


def on_two_cores(name: str) -> dict[str, str]:
    env, frames = gymnasium.make(name), 20_000
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(frames)]
    started = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    bare = frames / (time.perf_counter() - started)
    settings = {"env.name": name, "env.num_envs": 16, "env.max_frame": 200_000}
    one, default = lab_rate(settings | {"meta.workers": 1}), lab_rate(settings)
    cells = name, f"{bare:,.0f}", f"{one:,.0f}", f"{default:,.0f}", f"{default / one:.2f}×"
    return dict(zip(("Environment", "Bare, one core", "Lab, one core", "Lab, default", "Gain"), cells, strict=True))


class Idle(slm_lab.Algorithm):
    def space_act(self, *_: Any) -> None:
        """Every action stays 0."""


def overhead(bodies: int, ticks: int = 20_000) -> dict[str, str]:
    env = {"name": "Acrobot-v1", "max_frame": 1, "stepping": "process"}
    blocks = {"agent": {"algorithm": {"name": "__main__:Idle"}}, "env": env, "body": {"num": bodies}}
    session = slm_lab.Session(slm_lab.Spec.parse(blocks))
    session.begin()
    session.envs[0]._stepper.step = lambda: bodies  # the environment does nothing either
    times = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(ticks):
            session.loop.tick()
        times.append((time.perf_counter() - started) / ticks)
    return {"Bodies": f"{bodies:,}", "µs a tick": f"{median(times) * 1e6:.1f}"}


if __name__ == "__main__":
    print_table([overhead(bodies) for bodies in (1, 10, 100, 1000)])
    print_table([on_two_cores(name) for name in ("LunarLander-v3", "HalfCheetah-v5")])
    print_table([beside_rejax(copies) for copies in (8, 256)])
