"""Train PPO with your own net, which has a spec key of its own.

The manual's page is docs/extending.md.
"""

import torch

import slm_lab


class ResidualSettings(slm_lab.NetSettings):
    width: int = 64  # the spec key agent.net.width


class ResidualNet(slm_lab.Net):
    """A net returns features. The algorithm adds its policy and value heads, and reads `width` for their size."""

    Settings = ResidualSettings

    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.width = settings.width
        self.first = torch.nn.Linear(states.width, self.width)
        self.block = torch.nn.Linear(self.width, self.width)

    def forward(self, batch):
        features = self.first(batch["state"]).tanh()
        return features + self.block(features).tanh()


run = slm_lab.train("CartPole-v1", frames=4000, seed=0, overrides={"agent.net": {"type": ResidualNet, "width": 32}})
print(run)
