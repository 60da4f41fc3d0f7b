"""Train a peer on one of the timed cases of methods.py, and print its frames a second of CPU time. Runs in their venv.

python methods_peer.py sb3|sbx CASE WARM_UP FRAMES
"""

import json
import os
import sys
import time
from typing import Any


def build(library: str, case: str) -> Any:
    from tasks import BitFlipping

    shared: dict[str, Any] = {"learning_starts": 500, "batch_size": 64, "seed": 0, "device": "cpu"}
    layers = {"net_arch": [64, 64]}
    if library == "sbx":
        import sbx

        return sbx.TQC("MlpPolicy", "Pendulum-v1", policy_kwargs=layers, **shared)
    from sb3_contrib import QRDQN, TQC
    from stable_baselines3 import DQN, HerReplayBuffer

    if case == "hindsight":
        return DQN(
            "MultiInputPolicy",
            BitFlipping(),
            replay_buffer_class=HerReplayBuffer,
            buffer_size=10_000,
            policy_kwargs=layers,
            **shared,
        )
    if case == "quantiles":
        return QRDQN("MlpPolicy", "CartPole-v1", policy_kwargs=layers | {"n_quantiles": 16}, **shared)
    return TQC("MlpPolicy", "Pendulum-v1", policy_kwargs=layers, **shared)


def main() -> None:
    library, case, warm_up, frames = *sys.argv[1:3], int(sys.argv[3]), int(sys.argv[4])
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its thread pool by this alone
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    import torch

    torch.set_num_threads(1)
    model = build(library, case).learn(warm_up)
    since = time.process_time()
    model.learn(frames - warm_up, reset_num_timesteps=False)
    print(json.dumps({"fps": (frames - warm_up) / (time.process_time() - since)}))


if __name__ == "__main__":
    main()
