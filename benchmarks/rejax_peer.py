"""Train Rejax's PPO on its own CartPole with a resolved spec's settings, and print its speed. Runs in its own venv.

python rejax_peer.py < spec.json
"""

import json
import sys
import time

import jax
from rejax import PPO

spec = json.load(sys.stdin)
algorithm, net, env = spec["agent"]["algorithm"], spec["agent"]["net"], spec["env"]
ppo = PPO.create(
    env=env["name"],
    agent_kwargs={"hidden_layer_sizes": net["hid_layers"], "activation": net["hid_layers_activation"]},
    num_envs=env["num_envs"],
    num_steps=algorithm["time_horizon"],
    num_minibatches=env["num_envs"] * algorithm["time_horizon"] // algorithm["minibatch_size"],
    num_epochs=algorithm["training_epoch"],
    learning_rate=net["optim_spec"]["lr"],
    max_grad_norm=net["clip_grad_val"],
    total_timesteps=env["max_frame"],
    eval_freq=env["max_frame"],
    skip_initial_evaluation=True,
).replace(eval_callback=lambda _, state, __: state.global_step)
key = jax.random.PRNGKey(0)
train = jax.jit(ppo.train).lower(key).compile()
started = time.perf_counter()
_, frames = jax.block_until_ready(train(key))
print(json.dumps({"fps": int(frames[-1]) / (time.perf_counter() - started)}))
