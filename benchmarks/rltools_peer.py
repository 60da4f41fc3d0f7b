"""Train RLtools on Gymnasium's Pendulum, and print its frames a second of CPU time. Runs in a venv of its own.

python rltools_peer.py sac|ppo WARM_UP FRAMES
"""

import json
import os
import sys
import time

import gymnasium
import numpy as np

ROLLOUT = {"N_ENVIRONMENTS": 16, "ON_POLICY_RUNNER_STEPS_PER_ENV": 128}


def pendulum() -> gymnasium.Env:
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))


def main() -> None:
    os.environ["MKL_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    import rltools

    name, warm_up, frames = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    shared = {"enable_evaluation": False, "EPISODE_STEP_LIMIT": 200}
    if name == "sac":  # by default its nets are 64×64 with ReLU, and it learns from a batch of 100 after each frame
        module, frames_in_a_step = rltools.SAC(pendulum, STEP_LIMIT=frames, **shared), 1
    else:
        module = rltools.PPO(pendulum, TOTAL_STEP_LIMIT=frames, BATCH_SIZE=256, N_EPOCHS=10, **ROLLOUT, **shared)
        frames_in_a_step = ROLLOUT["N_ENVIRONMENTS"] * ROLLOUT["ON_POLICY_RUNNER_STEPS_PER_ENV"]
    state = module.State(0)
    for _ in range(warm_up // frames_in_a_step):
        state.step()
    since = time.process_time()
    for _ in range((frames - warm_up) // frames_in_a_step):
        state.step()
    print(json.dumps({"fps": (frames - warm_up) / (time.process_time() - since)}))


if __name__ == "__main__":
    main()
