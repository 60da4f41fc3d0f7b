"""Time training beside other work, on copies that wait, and while they step. Run it on an idle machine.

python benchmarks/waiting.py [busy] [sleepy] [overlap]
"""

import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from lab import ROOT, print_table, run_lab

BUSY_LOOP = "while True: pass"
OTHER_TRAINING = "import torch\nx = torch.randn(256, 256)\nwhile True: (x @ x).relu().sum()"


class Sleepy(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return super().step(action)


class Laborious(PendulumEnv):
    def step(self, action: Any) -> Any:
        until = time.process_time() + 0.0005
        while time.process_time() < until:
            pass
        return super().step(action)


def frames_a_second(file: str, name: str, settings: dict[str, Any]) -> float:
    quiet = {"meta.seed": 0, "meta.eval_frequency": None, "meta.eval_episodes": 1, "meta.compile": "auto"}
    [session] = run_lab(file, name, "train", quiet | settings, cwd=ROOT / "benchmarks")[0]["sessions"]
    return session["frames"] / session["train_seconds"]


def beside(title: str, code: str | None) -> dict[str, str]:
    """SAC with 256×256 nets, on its default threads and on one."""
    short = {"env.max_frame": 500, "agent.algorithm.training_start_step": 100}
    with ExitStack() as stack:
        if code:
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", code])).kill)
        default, one = (
            frames_a_second("benchmark.json", "bench_sac_pendulum", short | {"meta.threads": threads})
            for threads in (None, 1)
        )
    return {
        "Beside": title,
        "Default threads": f"{default:,.0f}",
        "One": f"{one:,.0f}",
        "Cost": f"{one / default:.2f}×",
    }


def busy() -> list[dict[str, str]]:
    others = {"Nothing": None, "A busy loop": BUSY_LOOP, "Torch on both cores": OTHER_TRAINING}
    return [beside(title, code) for title, code in others.items()]


def sleepy() -> list[dict[str, str]]:
    """48,000 frames is the least budget that gets 16 copies by default."""
    settings = {"env.name": "waiting:Sleepy", "env.max_frame": 48_000, "env.max_t": 50}
    return [{"16 copies that sleep 10 ms a step": f"{frames_a_second('demo.json', 'ppo_cartpole', settings):,.0f}"}]


def overlap() -> list[dict[str, str]]:
    """SAC with its defaults, but for an early start, and compiled from the first frame."""
    rows = []
    for name in ("Hopper-v5", "waiting:Laborious"):
        settings = {"agent.algorithm.name": "SAC", "agent.algorithm.training_start_step": 200, "meta.compile": True}
        settings |= {"env.name": name, "env.max_frame": 12_000, "env.max_t": 200}
        turns, both = (
            frames_a_second("demo.json", "ppo_cartpole", settings | {"meta.overlap": on}) for on in (False, True)
        )
        cells = name, f"{turns:,.0f}", f"{both:,.0f}", f"{both / turns:.2f}×"
        rows.append(dict(zip(("Environment", "Taking turns", "Overlapped", "Gain"), cells, strict=True)))
    return rows


if __name__ == "__main__":
    for part in (busy, sleepy, overlap):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print_table(part())
