"""Nets with a head on: policies, values and Q-values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from slm_lab.agent.distributions import Distribution, action_distribution
from slm_lab.agent.net.base import Net
from slm_lab.agent.net.mlp import MLPNet
from slm_lab.compute.step import Batch
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec


class PolicyNet(nn.Module):
    """A distribution over any action space. Deviations are learned, and the same in every state."""

    def __init__(self, net: Net, actions: ActionCodec) -> None:
        super().__init__()
        self.net, self.branches = net, actions.branches
        self.outputs = sum(actions.branches) + actions.continuous
        self.head = net.head(self.outputs, net.settings.actor_init_std)
        log_std = torch.full((actions.continuous,), float(net.settings.log_std_init))
        self.log_std = nn.Parameter(log_std) if actions.continuous else None

    def forward(self, batch: Batch, features: Tensor | None = None) -> Distribution:
        outputs = self.head(self.net(batch) if features is None else features)
        return action_distribution(outputs, self.branches, self.log_std, batch.get("mask"))


class ValueNet(nn.Module):
    """The value of a state, with shape [N]."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net, self.head = net, net.head(1, net.settings.critic_init_std)

    def forward(self, batch: Batch, features: Tensor | None = None) -> Tensor:
        return self.head(self.net(batch) if features is None else features).squeeze(1)


def policy_and_value(actor: PolicyNet, critic: ValueNet, batch: Batch) -> tuple[Distribution, Tensor]:
    """Where the two share their net, it runs once."""
    features = actor.net(batch) if actor.net is critic.net else None
    return actor(batch, features), critic(batch, features)


class Centralized(Net):
    """A net that reads the global state too, after the body's own."""

    def __init__(self, net: Net, states: StateCodec) -> None:
        super().__init__(net.settings, states)
        self.net, self.width = net, net.width
        self.carry_size, self.carry_key = net.carry_size, net.carry_key

    def forward(self, batch: Batch) -> Tensor:
        widened = batch | {"state": torch.cat([batch["state"], batch["global_state"]], 1)}
        features = self.net(widened)
        if self.carry_size:
            batch[f"next_{self.carry_key}"] = widened[f"next_{self.carry_key}"]
        return features

    def shareable(self) -> nn.Module:
        return self.net.shareable()


class QNet(nn.Module):
    """The value of each discrete action, with shape [N, choices].

    A dueling net gives it as a state's value plus a centred advantage (Wang et al. 2016, arXiv:1511.06581).
    """

    def __init__(self, net: Net, choices: int) -> None:
        super().__init__()
        self.net, self.head = net, net.head(choices + net.dueling, net.settings.critic_init_std)

    def forward(self, batch: Batch) -> Tensor:
        outputs = self.head(self.net(batch))
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdim=True) if self.net.dueling else outputs


class TwinCritics(nn.Module):
    """Two estimates of Q. Given continuous actions they have shape [2, N]; for discrete ones, [2, N, choices]."""

    def __init__(self, make_net: Callable[[int], Net], actions: ActionCodec) -> None:
        """`make_net(k)` makes a net whose states have k more features appended."""
        super().__init__()
        self.critics = nn.ModuleList(
            ValueNet(make_net(actions.continuous)) if actions.continuous else QNet(make_net(0), actions.branches[0])
            for _ in range(2)
        )
        # Plain dense twins run as one batched product, which gives each of two threads a critic of its own.
        self._batched = type(self.critics[0].net) is MLPNet and not list(self.buffers())

    def forward(self, state: Tensor, action: Tensor | None = None) -> Tensor:
        batch = {"state": state if action is None else torch.cat([state, action], 1)}
        if not self._batched:
            return torch.stack([critic(batch) for critic in self.critics])
        first, second = self.critics
        pairs = zip(first.named_parameters(), second.parameters(), strict=True)
        stacked = {name: torch.stack([parameter, other]) for (name, parameter), other in pairs}
        return torch.vmap(lambda weights: torch.func.functional_call(first, weights, (batch,)))(stacked)

    def first(self, state: Tensor, action: Tensor) -> Tensor:
        return self.critics[0]({"state": torch.cat([state, action], 1)})
