"""Nets with a head on: policies, values and Q-values."""

import torch
from torch import Tensor, nn

from slm_lab.agent.distributions import Distribution, action_distribution
from slm_lab.agent.net.base import Net
from slm_lab.compute.step import Batch
from slm_lab.space.actions import ActionCodec


class PolicyHead(nn.Module):
    """From features to a distribution over any action space. Deviations are learned, and the same in every state."""

    def __init__(self, net: Net, actions: ActionCodec) -> None:
        super().__init__()
        self.branches = actions.branches
        self.outputs = sum(actions.branches) + actions.continuous
        self.layer = net.head(self.outputs, gain=0.01)
        log_std = torch.full((actions.continuous,), float(net.settings.log_std_init))
        self.log_std = nn.Parameter(log_std) if actions.continuous else None

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        return action_distribution(self.layer(features), self.branches, self.log_std, mask)


class ActorCriticNet(nn.Module):
    """A policy and a state value, each on a net of its own, or both on the actor's."""

    def __init__(self, actor: Net, critic: Net | None, actions: ActionCodec) -> None:
        super().__init__()
        self.actor, self.critic = actor, critic
        self.policy_head, self.value_head = PolicyHead(actor, actions), (critic or actor).head(1)

    def policy(self, batch: Batch) -> Distribution:
        return self.policy_head(self.actor(batch), batch.get("mask"))

    def value(self, batch: Batch) -> Tensor:
        return self.value_head((self.critic or self.actor)(batch)).squeeze(1)

    def forward(self, batch: Batch) -> tuple[Distribution, Tensor]:
        features = self.actor(batch)
        value = self.value_head(self.critic(batch) if self.critic else features).squeeze(1)
        return self.policy_head(features, batch.get("mask")), value


class QNet(nn.Module):
    """The value of each discrete action, with shape [N, choices]."""

    def __init__(self, net: Net, choices: int) -> None:
        super().__init__()
        self.net, self.head = net, net.head(choices)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.net(batch))
