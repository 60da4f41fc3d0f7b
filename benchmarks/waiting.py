"""Time training beside other work, and on copies that wait. Run it on an idle machine.

python benchmarks/waiting.py
"""

import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv
from lab import ROOT, print_table, run_lab

BUSY_LOOP = "while True: pass"
OTHER_TRAINING = "import torch\nx = torch.randn(256, 256)\nwhile True: (x @ x).relu().sum()"


class Sleepy(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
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


def main() -> None:
    others = {"Nothing": None, "A busy loop": BUSY_LOOP, "Torch on both cores": OTHER_TRAINING}
    print_table([beside(title, code) for title, code in others.items()])
    sleepy = {"env.name": "waiting:Sleepy", "env.num_envs": 16, "env.max_frame": 16_000, "env.max_t": 50}
    print(f"16 copies that sleep 10 ms a step: {frames_a_second('demo.json', 'ppo_cartpole', sleepy):,.0f} frames/s")


if __name__ == "__main__":
    main()
