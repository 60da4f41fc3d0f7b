"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from slm_lab.agent.algorithm.advantage import AdvantageLearner, AdvantageSettings
from slm_lab.agent.schedules import Schedule
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, Fraction, Positive, with_defaults


class PPOSettings(AdvantageSettings):
    lam: Fraction = 0.95
    """GAE's lambda."""
    time_horizon: Count = 2048
    """Steps of each copy of the environment in a rollout. With OnPolicyReplay, episodes in a rollout."""
    minibatch_size: Count = 64
    """Transitions in an update."""
    training_epoch: Count = 10
    """Passes over each rollout."""
    clip_eps_spec: Schedule = Schedule.constant(0.2)
    """How far the probability ratio may move from 1 and still be rewarded."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""
    clip_vloss: bool = False
    """Give the critic no credit for moving further than `clip_eps` from its old value."""
    target_kl: Positive | None = None
    """Leave a rollout's remaining minibatches once `approx_kl` passes 1.5 times this."""

    @property
    def horizon(self) -> int:
        return self.time_horizon

    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        rollout = self.time_horizon * rows
        return self.training_epoch * (
            1 / self.minibatch_size if episodic else math.ceil(rollout / self.minibatch_size) / rollout
        )


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_eps: Tensor) -> Tensor:
    """The objective of equation 7, for each transition. All have shape [N]."""
    return torch.minimum(ratio * advantage, (1 + (ratio - 1).clamp(-clip_eps, clip_eps)) * advantage)


class PPO(AdvantageLearner):
    Settings: ClassVar[Any] = PPOSettings
    defaults = with_defaults(
        AdvantageLearner.defaults, {"net": {"optim_spec": {"name": "Adam", "lr": 3e-4, "eps": 1e-5}}}
    )

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        policy = self.actor(batch)
        decision = self.choose(policy, noise)
        return decision if noise is None else decision | {"log_prob": policy.log_prob(decision["action"])}

    def learn(self) -> None:
        settings, rollout = self.settings, self.sample()
        estimates = self.estimate(rollout, settings.lam)
        columns = self.kept_on_device(self.training_columns(rollout, log_prob=rollout["log_prob"], **estimates))
        epochs = (self.minibatches(columns, settings.minibatch_size) for _ in range(settings.training_epoch))
        minibatches = (minibatch for epoch in epochs for minibatch in epoch)
        if settings.target_kl is None:
            self.optimize_each(minibatches)
            return
        for minibatch in minibatches:
            if self.optimize(minibatch)["approx_kl"] > 1.5 * settings.target_kl:
                break

    def update(self, batch: Batch) -> Batch:
        clip_eps, advantage = self.hyper.clip_eps, batch["advantage"]
        if self.settings.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy, value = self.policy_and_value(batch)
        log_ratio = policy.log_prob(batch["action"]) - batch["log_prob"]
        ratio = log_ratio.exp()

        value_loss = self.value_loss(value, batch["value_target"])
        if self.settings.clip_vloss:
            clipped = batch["value"] + (value - batch["value"]).clamp(-clip_eps, clip_eps)
            value_loss = torch.maximum(value_loss, self.value_loss(clipped, batch["value_target"]))
        policy_loss = -clipped_surrogate(ratio, advantage, clip_eps).mean()
        losses = self.combine(policy_loss, value_loss.mean(), policy.entropy().mean())
        moved = {
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": ((ratio - 1).abs() > clip_eps).float().mean(),
        }
        return losses | self.step_optimizers(losses["loss"]) | moved


class MAPPOSettings(PPOSettings):
    centralized_critic: bool = True
    """Show the critic a PettingZoo environment's `state()`, beside the body's own observation."""


class MAPPO(PPO):
    """PPO with a centralised critic (Yu et al. 2022, arXiv:2103.01955). Bodies still act on what they alone see."""

    Settings = MAPPOSettings
    defaults = with_defaults(PPO.defaults, {"ConvNet": {"shared": False}})
