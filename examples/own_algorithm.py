"""Turn DQN into soft Q-learning by overriding one method.

The manual's page is docs/extending.md, which also writes algorithms from scratch.
"""

import slm_lab
from slm_lab.agent.algorithm.dqn import DQN, DQNSettings


class SoftSettings(DQNSettings):
    temperature: float = 0.1  # the spec key agent.algorithm.temperature


class SoftDQN(DQN):
    Settings = SoftSettings

    def next_value(self, after):
        """The value [N] of each next state: a soft maximum, where DQN takes the maximum."""
        temperature = self.hyper.temperature
        return temperature * (self.target(after) / temperature).logsumexp(1)


run = slm_lab.train("CartPole-v1", {"name": SoftDQN, "temperature": 0.05}, frames=3000, seed=0)
print(run)
