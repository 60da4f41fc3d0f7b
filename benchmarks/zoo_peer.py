"""Time Stable-Baselines3's PPO with RL Zoo's tuned settings, or SBX's default SAC. Runs in the peers' venv.

python zoo_peer.py ppo TASK SEED [GOAL]
python zoo_peer.py sac TASK SEED

With a goal, the time is that of training until 20 greedy episodes first reach it, or the Zoo's budget is spent.
Without one, it is the Zoo's whole budget at the pace of a short run. Starting up and evaluating never count.
"""

import json
import sys
import time
from typing import Any, NamedTuple

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

SHORT_RUN_SECONDS, FRAMES_BETWEEN_EVALUATIONS = 10, 4096


class Tuned(NamedTuple):
    budget: int
    copies: int
    normalize: bool
    arguments: dict[str, Any]


def wide(lr: float, **arguments: Any) -> Tuned:
    nets = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "log_std_init": -2, "ortho_init": False}
    return Tuned(10**6, 1, True, {"n_steps": 512, "learning_rate": lr, "policy_kwargs": nets, **arguments})


ZOO = {
    "CartPole-v1": Tuned(
        10**5,
        8,
        False,
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3, "gamma": 0.98, "gae_lambda": 0.8},
    ),
    "Acrobot-v1": Tuned(10**6, 16, True, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}),
    "MountainCar-v0": Tuned(10**6, 16, True, {"n_steps": 16, "n_epochs": 4, "gae_lambda": 0.98}),
    "Pendulum-v1": Tuned(
        10**5, 4, False, {"n_steps": 1024, "learning_rate": 1e-3, "gamma": 0.9, "use_sde": True, "sde_sample_freq": 4}
    ),
    "LunarLander-v3": Tuned(
        10**6, 16, False, {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
    ),
    "BipedalWalker-v3": Tuned(5 * 10**6, 32, True, {"gamma": 0.999, "clip_range": 0.18}),
    "Hopper-v5": wide(9.80828e-5, batch_size=32, n_epochs=5, gamma=0.999, gae_lambda=0.99, ent_coef=0.00229519),
    "Walker2d-v5": wide(5.05e-5, batch_size=32, n_epochs=20, clip_range=0.1),
    "HalfCheetah-v5": wide(2.0633e-5, n_epochs=20, gamma=0.98, gae_lambda=0.92, clip_range=0.1, ent_coef=0.000401762),
}


def copies_of(task: str, count: int, seed: int, training: bool) -> Any:
    copies = make_vec_env(task, count, seed=seed)
    gamma = ZOO[task].arguments.get("gamma", 0.99)
    return VecNormalize(copies, training=training, gamma=gamma) if ZOO[task].normalize else copies


def seconds_of(model: Any, frames: int) -> float:
    started = time.perf_counter()
    model.learn(frames, reset_num_timesteps=False)
    return time.perf_counter() - started


def time_ppo(task: str, seed: int, goal: float | None) -> float:
    tuned, seconds = ZOO[task], 0.0
    torch.set_num_threads(2 if "policy_kwargs" in tuned.arguments else 1)  # whichever is quicker for its nets
    model = PPO("MlpPolicy", copies_of(task, tuned.copies, seed, True), seed=seed, device="cpu", **tuned.arguments)
    held_out = copies_of(task, 20, seed + 1000, False)
    while model.num_timesteps < tuned.budget:
        seconds += seconds_of(model, FRAMES_BETWEEN_EVALUATIONS)
        if goal is None:
            if seconds > SHORT_RUN_SECONDS:
                return seconds * tuned.budget / model.num_timesteps
            continue
        sync_envs_normalization(model.env, held_out)
        if evaluate_policy(model, held_out, 20)[0] >= goal:
            break
    return seconds


def pace_of_sac(task: str, seed: int) -> float:
    from sbx import SAC

    model = SAC("MlpPolicy", task, seed=seed).learn(300)  # which compiles it
    return 3000 / seconds_of(model, 3000)


if __name__ == "__main__":
    part, task, seed, *goal = sys.argv[1:]
    if part == "sac":
        print(json.dumps({"fps": pace_of_sac(task, int(seed))}))
    else:
        print(json.dumps({"seconds": time_ppo(task, int(seed), float(goal[0]) if goal else None)}))
