"""Agents that learn the stand-in's scenes, for the tests and the benchmark."""

import gymnasium
import numpy as np

from tests.unity.scenes import Platforms, Teams

_NET = {"hid_layers": [64, 64], "optim_spec": {"name": "Adam", "lr": 0.003}}
PPO = {
    "algorithm": {"name": "PPO", "gamma": 0.95, "time_horizon": 64, "minibatch_size": 256, "training_epoch": 8},
    "net": _NET,
}
SAC = {
    "algorithm": {
        "name": "SoftActorCritic",
        "gamma": 0.95,
        "training_start_step": 50,
        "training_iter": 1,
        "alpha_init": 0.05,
    },
    "memory": {"batch_size": 128},
    "net": _NET | {"polyak_coef": 0.05},
}
TEAMS = [
    {
        "seats": [name],
        "algorithm": PPO["algorithm"] | {"gamma": 0.5, "time_horizon": 32, "minibatch_size": 96},
        "net": _NET,
    }
    for name in Teams.NAMES
]

# The agents, the scene and the frames.
TASKS = {
    "ppo_balance": (PPO, "Balance", 1500),
    "sac_balance": (SAC, "Balance", 1000),
    "ppo_teams": (TEAMS, "Teams", 600),
}


class Platform(gymnasium.Env):
    """One of the Balance scene's platforms, as a Gymnasium environment."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (8,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.platforms = Platforms(self.np_random, 1)
        self.platforms.restart(slice(None))
        return self._seen(), {}

    def step(self, action):
        reward, fell, late = (part.item() for part in self.platforms.advance(action))
        return self._seen(), reward, fell, late, {}

    def _seen(self):
        return self.platforms.observe()[0].astype(np.float32)
