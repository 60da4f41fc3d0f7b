"""Advantage actor-critic, A2C (Mnih et al. 2016, arXiv:1602.01783)."""

from collections.abc import Iterable
from typing import Any, ClassVar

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
    n_step_advantage,
)
from slm_lab.agent.rollouts import Rollout
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.spec.settings import Count, Fraction, with_defaults


class ActorCriticSettings(AdvantageSettings):
    lam: Fraction | None = 0.95
    """GAE's lambda. With null, returns are `num_step_returns` long, or without that as long as the rollout."""
    num_step_returns: Count | None = None
    """Steps in a return, and then in a rollout too. It applies where `lam` is null or absent."""
    training_frequency: Count = 16
    """Steps of each copy of the environment in a rollout. With OnPolicyReplay, episodes in a rollout."""
    normalize_advantages: bool = False
    """Standardise the advantages of each rollout."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        return {"lam": None, **block} if block.get("num_step_returns") else block

    @property
    def horizon(self) -> int:
        return self.num_step_returns if self.lam is None and self.num_step_returns else self.training_frequency

    def idle_keys(self) -> Iterable[str]:
        if self.num_step_returns and self.lam is not None:
            yield "num_step_returns"
        elif self.training_frequency != self.horizon:
            yield from self.changed("training_frequency")

    def updates_per_frame(self, rows: int, episodic: bool) -> float | None:
        return None if episodic else 1 / (self.horizon * rows)


class ActorCritic(Learner):
    Settings: ClassVar[type[ActorCriticSettings]] = ActorCriticSettings
    settings: ActorCriticSettings
    hyper: AdvantageHyper
    defaults = with_defaults(ADVANTAGE_DEFAULTS, {"net": {"optim_spec": {"name": "RMSprop", "lr": 7e-4, "eps": 1e-5}}})
    on_policy = has_critic = shows_policy = True
    unread_net_keys = TARGET_KEYS
    transient = ("value_scale",)  # `statistics` has it

    def __init__(self, settings: ActorCriticSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.actor = PolicyNet(self.make_net(), context.actions)
        shared, centralized = self.net_settings.shared, settings.centralized_critic
        self.critic = ValueNet(self.actor.net if shared else self.make_net(critic=True, centralized=centralized))
        self.make_optimizers()
        self.value_loss = self.critic_settings.loss_spec.build()
        self.value_scale = self.statistics["targets"] = ValueScale(settings.normalize_v_targets)
        self.noise_size, self.sums_gradients = self.actor.outputs, self.memory.whole_episodes

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        super().check_settings(agent)
        check_critic(agent)

    def make_optimizers(self) -> None:
        if self.context.agent.critic_net:
            self.make_optimizer(self.actor)
            self.make_optimizer(self.critic, critic=True)
        else:
            self.make_optimizer(self.actor, self.critic)

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        return decide(self.actor(batch), noise)

    def value_of(self, batch: Batch) -> Tensor:
        return self.critic(batch)

    def state_value(self, batch: Batch) -> Tensor:
        return torch.as_tensor(self.value_scale.to_returns(self.value_of(batch).numpy()))

    def learn(self) -> None:
        rollout = Rollout(self, self.sample())
        rollout.optimize_on_all(self.with_advantages(rollout))

    def with_advantages(self, rollout: Rollout) -> Columns:
        settings = self.settings
        value, next_value = self.value_scale.to_returns(rollout.values_and_next_values(self.value_of))
        sequence = rollout["reward"], value, next_value, rollout["terminated"], rollout["cut"], settings.gamma
        if settings.lam is None and settings.num_step_returns:
            advantage = n_step_advantage(*sequence, settings.num_step_returns)
        else:
            advantage = generalized_advantage(*sequence, 1.0 if settings.lam is None else settings.lam)
        self.record(**explained_variance(advantage, advantage + value))
        target = self.value_scale.to_targets(advantage + value)
        if settings.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return rollout.for_update(advantage=advantage, value_target=target)

    def update(self, batch: Batch) -> Batch:
        hyper, weight = self.hyper, batch["weight"]
        policy, value = policy_and_value(self.actor, self.critic, batch)
        policy_loss = -(weight * batch["advantage"] * policy.log_prob(batch["action"])).mean()
        value_loss = (weight * self.value_loss(value, batch["value_target"])).mean()
        entropy = (weight * policy.entropy()).mean()
        loss = hyper.policy_loss_coef * policy_loss + hyper.val_loss_coef * value_loss - hyper.entropy_coef * entropy
        return {"loss": loss, "value_loss": value_loss, "entropy": entropy} | self.minimize(loss)
