"""Train Stable-Baselines3 or SBX on a resolved spec, and print its steady-state speed. Runs in the peers' venv.

python peer.py sb3|sbx THREADS < spec.json
"""

import json
import os
import sys
import time
from typing import Any


def ppo_arguments(agent: dict[str, Any]) -> dict[str, Any]:
    algorithm = agent["algorithm"]
    return {
        "n_steps": algorithm["time_horizon"],
        "batch_size": algorithm["minibatch_size"],
        "n_epochs": algorithm["training_epoch"],
        "gae_lambda": algorithm["lam"],
        "clip_range": algorithm["clip_eps_spec"]["start_val"],
        "ent_coef": algorithm["entropy_coef_spec"]["start_val"],
        "vf_coef": algorithm["val_loss_coef"],
        "max_grad_norm": agent["net"]["clip_grad_val"],
    }


def replay_arguments(agent: dict[str, Any]) -> dict[str, Any]:
    algorithm, memory = agent["algorithm"], agent["memory"]
    return {
        "buffer_size": memory["max_size"],
        "batch_size": memory["batch_size"],
        "learning_starts": algorithm["training_start_step"],
        "train_freq": algorithm["training_frequency"],
        "gradient_steps": algorithm["training_iter"] or 1,
    }


def dqn_arguments(agent: dict[str, Any]) -> dict[str, Any]:
    epsilon = agent["algorithm"]["explore_var_spec"]
    return replay_arguments(agent) | {
        "target_update_interval": agent["net"]["update_frequency"],
        "exploration_fraction": epsilon["end_fraction"],
        "exploration_final_eps": epsilon["end_val"],
    }


def sac_arguments(agent: dict[str, Any]) -> dict[str, Any]:
    return replay_arguments(agent) | {"tau": agent["net"]["polyak_coef"]}


ALGORITHMS = {"PPO": ("PPO", ppo_arguments), "DQN": ("DQN", dqn_arguments), "SoftActorCritic": ("SAC", sac_arguments)}


def build(library: str, spec: dict[str, Any]) -> Any:
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    agent, env = spec["agent"], spec["env"]
    net = agent["net"]
    name, arguments = ALGORITHMS[agent["algorithm"]["name"]]
    if library == "sbx":
        import flax.linen
        import sbx as peer

        activation = getattr(flax.linen, net["hid_layers_activation"])
    else:
        import stable_baselines3 as peer

        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[net["hid_layers_activation"]]
    if net["type"] == "ConvNet":
        vector = SubprocVecEnv if torch.get_num_threads() > 1 else None
        games = make_atari_env(f"ale_py:{env['name']}", env["num_envs"], vec_env_cls=vector)
        policy, copies, layers = "CnnPolicy", VecFrameStack(games, env["frame_op_len"]), {}
    else:
        layers = {"net_arch": net["hid_layers"], "activation_fn": activation}
        policy, copies = "MlpPolicy", make_vec_env(env["name"], env["num_envs"])
    return getattr(peer, name)(
        policy,
        copies,
        policy_kwargs=layers,
        learning_rate=net["optim_spec"]["lr"],
        gamma=agent["algorithm"]["gamma"],
        seed=spec["meta"]["seed"],
        device="cpu",
        **arguments(agent),
    )


def main() -> None:
    library, threads, spec = sys.argv[1], int(sys.argv[2]), json.load(sys.stdin)
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its thread pool by this alone
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import torch
    from stable_baselines3.common.callbacks import BaseCallback

    torch.set_num_threads(threads)
    algorithm, env = spec["agent"]["algorithm"], spec["env"]
    # The clock starts once the first updates are over, which leaves out SBX's compiling.
    warm_up = algorithm.get("time_horizon", 0) * env["num_envs"] + algorithm.get("training_start_step", -100) + 100

    class Stopwatch(BaseCallback):
        start: tuple[int, float] | None = None

        def _on_rollout_start(self) -> None:
            if self.start is None and self.model.num_timesteps >= warm_up:
                self.start = self.model.num_timesteps, time.perf_counter()

        def _on_step(self) -> bool:
            return True

    watch = Stopwatch()
    model = build(library, spec).learn(env["max_frame"], callback=watch)
    frame, started = watch.start
    print(json.dumps({"fps": (model.num_timesteps - frame) / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main()
