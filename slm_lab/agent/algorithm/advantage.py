"""The base of on-policy algorithms with an actor and a critic."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.learner import LearnerSettings
from slm_lab.agent.algorithm.on_policy import OnPolicy
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import Distribution
from slm_lab.agent.net.heads import PolicyNet, ValueNet
from slm_lab.agent.normalize import RunningMoments
from slm_lab.agent.returns import generalized_advantage, n_step_advantage
from slm_lab.agent.schedules import Schedule
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import NonNegative


class AdvantageSettings(LearnerSettings):
    entropy_coef_spec: Schedule = Schedule.constant(0.0)
    """The weight of the entropy bonus."""
    policy_loss_coef: NonNegative = 1.0
    """The weight of the policy loss."""
    val_loss_coef: NonNegative = 0.5
    """The weight of the value loss."""
    normalize_v_targets: bool = False
    """Have the critic learn returns scaled by their running mean and deviation."""
    centralized_critic: bool = False
    """Show the critic a PettingZoo environment's `state()`, beside the body's own observation."""


class AdvantageLearner(OnPolicy):
    """With a `critic_net` block the critic has an optimiser of its own. Otherwise one trains both."""

    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "OnPolicyBatchReplay"},
        "net": {"hid_layers_activation": "tanh", "init_fn": "orthogonal_", "clip_grad_val": 0.5},
        "ConvNet": {"hid_layers_activation": "relu", "shared": True},
    }
    has_critic = shows_policy = True

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.shared = self.net_settings.shared
        self.actor = PolicyNet(self.make_net(), context.actions)
        central = settings.centralized_critic
        self.critic = ValueNet(self.actor.net if self.shared else self.make_net(critic=True, centralized=central))
        self.make_optimizers()
        self.value_loss = self.critic_settings.loss_spec.build()
        self.noise_size = self.actor.outputs
        self.target_moments = RunningMoments((), epsilon=1e-8)  # at 0 and 1, unless normalize_v_targets is set
        self.statistics["targets"] = self.target_moments

    @classmethod
    def check_settings(cls, agent: Any) -> None:
        super().check_settings(agent)
        if agent.net.shared and agent.centralized:
            raise SpecError(
                "a centralised critic sees more than the actor, so it needs a net of its own", "net", "shared"
            )
        if agent.net.shared and agent.critic_net:
            raise SpecError("the critic has no net of its own while net.shared is true", "critic_net")

    def make_optimizers(self) -> None:
        if self.context.agent.critic_net:
            self.make_optimizer(self.actor)
            self.make_optimizer(self.critic, critic=True)
        else:
            self.make_optimizer(self.actor, self.critic)

    def policy_and_value(self, batch: Batch) -> tuple[Distribution, Tensor]:
        features = self.actor.net(batch) if self.shared else None
        return self.actor(batch, features), self.critic(batch, features)

    def value_of(self, batch: Batch) -> Tensor:
        return self.critic(batch)

    def estimate(self, rollout: Columns, lam: float | None, steps: int | None = None) -> Columns:
        """Each transition's `advantage`, by GAE or else over `steps`, and its `value` and `value_target`."""
        moments, gamma = self.target_moments, self.settings.gamma
        output, following_output = self.now_and_after(self.value_of, rollout)
        value, next_value = (own * moments.std + moments.mean for own in (output, following_output))
        sequence = rollout["reward"], value, next_value, rollout["terminated"], rollout["cut"], gamma
        if lam is None and steps:
            advantage = n_step_advantage(*sequence, steps)
        else:
            advantage = generalized_advantage(*sequence, 1.0 if lam is None else lam)
        target = advantage + value
        if variance := target.var():
            self.record(explained_variance=1 - advantage.var() / variance)
        if self.settings.normalize_v_targets:
            moments.add(target)
            moments.catch_up()
            np.maximum(moments.variance, 1e-2, out=moments.variance)
        return {"advantage": advantage, "value": output, "value_target": (target - moments.mean) / moments.std}

    def combine(self, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor) -> Batch:
        """The weighted sum of the three as "loss", with its parts."""
        hyper = self.hyper
        loss = hyper.policy_loss_coef * policy_loss + hyper.val_loss_coef * value_loss - hyper.entropy_coef * entropy
        return {"loss": loss, "value_loss": value_loss, "entropy": entropy}
