"""A few updates of each algorithm and layout give the stored figures, within rounding.

After a change that is meant to alter them, run `python -m tests.agent.test_snapshots`, and review the difference.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from slm_lab.spec.settings import with_defaults
from tests.compute.test_compiled_agrees import CASES, RNN
from tests.support import LEARNERS, OFFLINE, blocks, game, play, record

STORED = Path(__file__).with_name("snapshots.json")
# Adam turns a gradient that is only rounding noise into a whole step, unless eps is well above that noise.
CALM = {"agent": {"net": {"optim_spec": {"eps": 1e-3, "lr": 0.003}}}}
SCALED = {"normalize_obs": True, "normalize_reward": True}
UNSHARED = {"agent": {"share_weights": False}, "body": {"num": 3}}


def calm(name, *keys):
    merged = {"env": "CartPole-v1", "frames": 192, "num_envs": 4} | ({} if name == "ACKTR" else CALM)
    for more in keys:
        merged = with_defaults(merged, more)
    return blocks(name, **merged)


def algorithm(**keys):
    return {"agent": {"algorithm": keys}}


def net(**keys):
    return {"agent": {"net": keys}}


def two_tasks(name):
    spec = calm(name)
    return spec | {"env": [spec["env"], spec["env"] | {"name": "Acrobot-v1"}]}


def offline(name, folder):
    dataset = record(folder, "Pendulum-v1", episodes=1)
    return calm(name, {"env": "Pendulum-v1", "frames": 32, "agent": {"memory": {"dataset": dataset}}})


def tuned(name, env, frames=400):
    spec = blocks(name, env, frames, num_envs=4, meta={"defaults": "tuned", "format": 2})
    return spec | {"agent": with_defaults({"algorithm": {"name": name}}, CALM["agent"])}


SPECS = {name: calm(name, CASES[name]) for name in LEARNERS} | {
    "PPO, scaled and clipped": calm("PPO", SCALED, algorithm(clip_vloss=True, normalize_v_targets=True)),
    "PPO, one net with batch norm": calm("PPO", net(shared=True, batch_norm=True)),
    "PPO, a critic's own optimiser": calm("PPO", {"env": "Pendulum-v1", "agent": {"critic_net": {"hid_layers": [8]}}}),
    "PPO, whole episodes": calm("PPO", algorithm(time_horizon=2), {"agent": {"memory": {"name": "OnPolicyReplay"}}}),
    "PPO, annealed": calm("PPO", net(lr_scheduler_spec={"name": "LinearToZero"}), algorithm(target_kl=1e-4)),
    "ActorCritic, n steps": calm(
        "ActorCritic", algorithm(num_step_returns=3, training_frequency=3, normalize_advantages=True)
    ),
    "SARSA, recurrent": calm("SARSA", net(**RNN), algorithm(lam=0.5, training_frequency=4)),
    "DQN, n steps and repeats": calm("DQN", SCALED, algorithm(num_step_returns=3, training_batch_iter=2)),
    "SoftActorCritic, masked": calm("SoftActorCritic", {"env": "MaskedBandit"}, algorithm(alpha_lr=0.01)),
    "TD3, delayed": calm("TD3", {"env": "Pendulum-v1"}),
    "PPO, two tasks": two_tasks("PPO"),
    "DQN, two tasks": two_tasks("DQN"),
    "PPO, weights for each body": calm("PPO", SCALED, UNSHARED, {"frames": 480}),
    "DQN, weights for each body": calm("DQN", UNSHARED),
    "PPO, lives": game(
        "PPO", "Mayflies", 12, agent=CALM["agent"] | {"share_weights": False, "algorithm": {"time_horizon": 1}}
    ),
    "MAPPO": game("MAPPO", "mpe/simple_spread-v4", 64, **CALM),
    "PPO, tuned": tuned("PPO", "Pendulum-v1"),
    "DQN, tuned": tuned("DQN", "CartPole-v1"),
    "SoftActorCritic, tuned": tuned("SoftActorCritic", "Pendulum-v1", 80),
}


def figures(name, folder):
    """The count of updates, and the weights' product with three fixed patterns."""
    session = play(offline(name, folder) if name in OFFLINE else SPECS[name])
    weights = np.concatenate([array.ravel() for key, array in sorted(session.weights().items()) if "count" not in key])
    patterns = np.sin(np.outer([1, 2, 3], np.arange(len(weights))))
    return [session.algorithms[0].updates, *np.round(patterns @ weights, 5).tolist()]


@pytest.mark.parametrize("name", [*SPECS, *OFFLINE])
def test_the_stored_figures_hold(name, tmp_path):
    updates, *products = json.loads(STORED.read_text())[name]
    assert updates > 0
    assert figures(name, tmp_path) == pytest.approx([updates, *products], abs=2e-3)


if __name__ == "__main__":
    lines = []
    for name in (*SPECS, *OFFLINE):
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"  {json.dumps(name)}: {json.dumps(figures(name, folder))}")
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
