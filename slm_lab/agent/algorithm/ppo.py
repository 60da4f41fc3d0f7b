"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347)."""

from typing import ClassVar

import torch
from torch import Tensor

from slm_lab.agent.algorithm.advantage import (
    ADVANTAGE_DEFAULTS,
    AdvantageHyper,
    AdvantageSettings,
    ValueScale,
    check_critic,
    explained_variance,
)
from slm_lab.agent.algorithm.learner import TARGET_KEYS, Learner
from slm_lab.agent.blocks import AgentBlocks
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import decide
from slm_lab.agent.net.heads import PolicyNet, ValueNet, policy_and_value
from slm_lab.agent.returns import (
    generalized_advantage,
)
from slm_lab.agent.rollouts import Rollout, minibatches_per_frame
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
    center_advantages: bool = False
    """Subtract a rollout's mean advantage where that is positive. While the critic lags behind rising returns, the
    policy would otherwise settle on whatever it has tried."""
    clip_vloss: bool = False
    """Give the critic no credit for moving further than `clip_eps` from its old value."""
    target_kl: Positive | None = None
    """Leave a rollout's remaining minibatches once `approx_kl` passes 1.5 times this."""

    @property
    def horizon(self) -> int:
        return self.time_horizon

    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        return self.training_epoch * minibatches_per_frame(self.time_horizon * rows, self.minibatch_size, episodic)


class PPOHyper(AdvantageHyper):
    clip_eps: Tensor


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip_eps: Tensor) -> Tensor:
    """The objective of equation 7, for each transition. All have shape [N]."""
    return torch.minimum(ratio * advantage, (1 + (ratio - 1).clamp(-clip_eps, clip_eps)) * advantage)


class PPO(Learner):
    Settings: ClassVar[type[PPOSettings]] = PPOSettings
    settings: PPOSettings
    hyper: PPOHyper
    defaults = with_defaults(ADVANTAGE_DEFAULTS, {"net": {"optim_spec": {"name": "Adam", "lr": 3e-4, "eps": 1e-5}}})
    on_policy = has_critic = shows_policy = True
    unread_net_keys = TARGET_KEYS
    transient = ("value_scale",)  # `statistics` has it

    def __init__(self, settings: PPOSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.actor = PolicyNet(self.make_net(), context.actions)
        shared, centralized = self.net_settings.shared, settings.centralized_critic
        self.critic = ValueNet(self.actor.net if shared else self.make_net(critic=True, centralized=centralized))
        if context.agent.critic_net:
            self.make_optimizer(self.actor)
            self.make_optimizer(self.critic, critic=True)
        else:
            self.make_optimizer(self.actor, self.critic)
        self.value_loss = self.critic_settings.loss_spec.build()
        self.value_scale = self.statistics["targets"] = ValueScale(settings.normalize_v_targets)
        self.noise_size = self.actor.outputs

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        super().check_settings(agent)
        check_critic(agent)

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        policy = self.actor(batch)
        decision = decide(policy, noise)
        return decision if noise is None else decision | {"log_prob": policy.log_prob(decision["action"])}

    def value_of(self, batch: Batch) -> Tensor:
        return self.critic(batch)

    def state_value(self, batch: Batch) -> Tensor:
        return torch.as_tensor(self.value_scale.to_returns(self.value_of(batch).numpy()))

    def learn(self) -> None:
        settings, rollout = self.settings, Rollout(self, self.sample())
        outputs = rollout.values_and_next_values(self.value_of)
        value, next_value = self.value_scale.to_returns(outputs)
        advantage = generalized_advantage(
            rollout["reward"], value, next_value, rollout["terminated"], rollout["cut"], settings.gamma, settings.lam
        )
        self.record(**explained_variance(advantage, advantage + value))
        target = self.value_scale.to_targets(advantage + value)
        if settings.center_advantages:
            advantage = advantage - max(advantage.mean(), 0)

        columns = rollout.for_update(
            log_prob=rollout["log_prob"], advantage=advantage, value=outputs[0], value_target=target
        )
        minibatches = rollout.minibatches(columns, settings.minibatch_size, settings.training_epoch)
        if settings.target_kl is None:
            self.optimize_each(minibatches)
            return
        for minibatch in minibatches:
            if self.optimize(minibatch)["approx_kl"] > 1.5 * settings.target_kl:
                break

    def update(self, batch: Batch) -> Batch:
        losses = self.losses(batch)
        return losses | self.minimize(losses["loss"])

    def losses(self, batch: Batch) -> Batch:
        """The "loss" to minimise, and statistics to log."""
        clip_eps, advantage = self.hyper.clip_eps, batch["advantage"]
        if self.settings.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy, value = policy_and_value(self.actor, self.critic, batch)
        log_ratio = policy.log_prob(batch["action"]) - batch["log_prob"]
        ratio = log_ratio.exp()

        value_loss = self.value_loss(value, batch["value_target"])
        if self.settings.clip_vloss:
            clipped = batch["value"] + (value - batch["value"]).clamp(-clip_eps, clip_eps)
            value_loss = torch.maximum(value_loss, self.value_loss(clipped, batch["value_target"]))
        policy_loss = -clipped_surrogate(ratio, advantage, clip_eps).mean()
        return self.combine(policy_loss, value_loss.mean(), policy.entropy().mean()) | {
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": ((ratio - 1).abs() > clip_eps).float().mean(),
        }

    def combine(self, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor) -> Batch:
        """Equation 9."""
        hyper = self.hyper
        loss = hyper.policy_loss_coef * policy_loss + hyper.val_loss_coef * value_loss - hyper.entropy_coef * entropy
        return {"loss": loss, "value_loss": value_loss, "entropy": entropy}


class MAPPOSettings(PPOSettings):
    centralized_critic: bool = True
    """Show the critic a PettingZoo environment's `state()`, beside the body's own observation."""


class MAPPO(PPO):
    """PPO with a centralised critic (Yu et al. 2022, arXiv:2103.01955). Bodies still act on what they alone see."""

    Settings = MAPPOSettings
    defaults = with_defaults(PPO.defaults, {"ConvNet": {"shared": False}})
