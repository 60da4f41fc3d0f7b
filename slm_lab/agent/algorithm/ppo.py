"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from slm_lab.agent.algorithm.learner import LearnerSettings
from slm_lab.agent.algorithm.on_policy import OnPolicy
from slm_lab.agent.context import Context
from slm_lab.agent.net.heads import ActorCriticNet
from slm_lab.agent.returns import generalized_advantage
from slm_lab.agent.schedules import Schedule
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, Fraction, NonNegative


class PPOSettings(LearnerSettings):
    lam: Fraction = 0.95
    """GAE's lambda."""
    time_horizon: Count = 2048
    """Steps of each copy of the environment in a rollout."""
    minibatch_size: Count = 64
    """Transitions in an update."""
    training_epoch: Count = 10
    """Passes over each rollout."""
    clip_eps_spec: Schedule = Schedule.constant(0.2)
    """How far the probability ratio may move from 1 and still be rewarded."""
    entropy_coef_spec: Schedule = Schedule.constant(0.0)
    """The weight of the entropy bonus."""
    val_loss_coef: NonNegative = 0.5
    """The weight of the value loss."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""

    @property
    def horizon(self) -> int:
        return self.time_horizon

    def updates_per_frame(self, rows: int) -> float:
        rollout = self.time_horizon * rows
        return self.training_epoch * math.ceil(rollout / self.minibatch_size) / rollout


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_eps: Tensor) -> Tensor:
    """The objective of equation 7, for each transition. All have shape [N]."""
    return torch.minimum(ratio * advantage, (1 + (ratio - 1).clamp(-clip_eps, clip_eps)) * advantage)


class PPO(OnPolicy):
    Settings = PPOSettings
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "OnPolicyBatchReplay"},
        "net": {
            "type": "MLPNet",
            "hid_layers_activation": "tanh",
            "init_fn": "orthogonal_",
            "clip_grad_val": 0.5,
            "optim_spec": {"name": "Adam", "lr": 3e-4, "eps": 1e-5},
        },
    }

    def __init__(self, settings: PPOSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.net = ActorCriticNet(
            self.make_net(), None if self.net_settings.shared else self.make_net(), context.actions
        )
        self.optimizer = self.make_optimizer(self.net)
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size = self.net.policy_head.outputs

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        policy = self.net.policy(batch)
        action = policy.sample(noise)
        return {"action": action} if noise is None else {"action": action, "log_prob": policy.log_prob(action)}

    def learn(self) -> None:
        settings, rollout = self.settings, self.sample()
        value, next_value = self.values(self.net.value, rollout)
        advantage = generalized_advantage(
            rollout["reward"], value, next_value, rollout["terminated"], rollout["cut"], settings.gamma, settings.lam
        )
        columns = self.percepts(rollout) | {name: rollout[name] for name in ("action", "log_prob")}
        columns |= {"advantage": advantage, "value_target": advantage + value}
        for _ in range(settings.training_epoch):
            for minibatch in self.minibatches(columns, settings.minibatch_size):
                self.optimize(minibatch)

    def update(self, batch: Batch) -> Batch:
        hyper, advantage = self.hyper, batch["advantage"]
        if self.settings.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy, value = self.net(batch)
        log_ratio = policy.log_prob(batch["action"]) - batch["log_prob"]
        ratio = log_ratio.exp()

        policy_loss = -clipped_surrogate(ratio, advantage, hyper.clip_eps).mean()
        value_loss = self.value_loss(value, batch["value_target"]).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + hyper.val_loss_coef * value_loss - hyper.entropy_coef * entropy
        return {
            "loss": loss,
            "grad_norm": self.optimizer.minimize(loss),
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (ratio - 1 - log_ratio).mean(),
        }
