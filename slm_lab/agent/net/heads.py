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


class ActionAfterCells(Net):
    """A recurrent critic. The action joins after the cells, so that any action can be valued with one history."""

    def __init__(self, net: Net, states: StateCodec) -> None:
        super().__init__(net.settings, states)
        self.net, self.width = net, net.width
        self.layers = nn.Sequential(
            self.initialized(nn.Linear(net.width + states.appended, net.width)), net.settings.activation()
        )

    def forward(self, batch: Batch) -> Tensor:
        frames, action = self.split(batch["state"])
        assert action is not None
        return self.layers(torch.cat([self.net(batch | {"state": frames.flatten(1)}), action], 1))


class Critics(nn.Module):
    """Several estimates of Q, by default two.

    Given continuous actions they have shape [count, N], or with `quantiles` [count, N, quantiles]. For discrete
    actions they have shape [count, N, choices].
    """

    def __init__(
        self, make_net: Callable[[int], Net], actions: ActionCodec, count: int = 2, quantiles: int = 0
    ) -> None:
        """`make_net(k)` makes a net whose states have k more features appended."""
        super().__init__()
        outputs = quantiles if actions.continuous else actions.branches[0]
        nets = (make_net(actions.continuous) for _ in range(count))
        self.critics = nn.ModuleList(QNet(net, outputs) if outputs else ValueNet(net) for net in nets)
        # Plain dense critics run as one batched product, which gives each of two threads a critic of its own.
        self._batched = type(self.critics[0].net) is MLPNet and not list(self.buffers())

    def forward(self, state: Tensor, action: Tensor | None = None, batch: Batch | None = None) -> Tensor:
        """Recurrent critics read their carries and histories from `batch`."""
        batch = (batch or {}) | {"state": state if action is None else torch.cat([state, action], 1)}
        if not self._batched:
            return torch.stack([critic(batch) for critic in self.critics])
        first, parameters = self.critics[0], [dict(critic.named_parameters()) for critic in self.critics]
        stacked = {name: torch.stack([of_critic[name] for of_critic in parameters]) for name in parameters[0]}
        return torch.vmap(lambda weights: torch.func.functional_call(first, weights, (batch,)))(stacked)

    def first(self, batch: Batch, action: Tensor) -> Tensor:
        return self.critics[0](batch | {"state": torch.cat([batch["state"], action], 1)})
