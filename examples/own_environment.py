"""Train on your own Gymnasium environment, log a metric from `info`, and score on held-out data.

The manual's page is docs/environments.md.
"""

import gymnasium
import numpy as np

import slm_lab


class Inventory(gymnasium.Env):
    """Order 0 to 4 units each day for 20 days. A sale earns 1, and each unit left overnight costs 0.3."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(self, demand):
        self.demand = demand

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first_day = self.day = int(self.np_random.integers(len(self.demand) - 20))
        self.stock = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        wanted = self.demand[self.day]
        sold = min(self.stock + action, wanted)
        self.stock += action - sold
        self.day += 1
        truncated = self.day == self.first_day + 20
        return np.array([self.stock], np.float32), sold - 0.3 * self.stock, False, truncated, {"lost": wanted - sold}


demand = np.random.default_rng(0).poisson(2, 1000)
run = slm_lab.train(
    lambda: Inventory(demand[:800]),
    frames=4000,
    seed=0,
    eval_env=lambda: Inventory(demand[800:]),
    overrides={"env.info_keys": [{"key": "lost", "reduce": "sum"}]},
)

episodes = run.evaluate(episodes=20)
print(episodes[["total_reward", "lost"]].mean())
orders = {stock: run.policy.act([stock]) for stock in (0, 2, 6)}
print("Order, by stock:", orders)
