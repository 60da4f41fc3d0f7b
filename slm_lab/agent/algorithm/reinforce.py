"""REINFORCE (Williams 1992, doi:10.1007/BF00992696)."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.learner import TARGET_KEYS, Learner, LearnerSettings
from slm_lab.agent.context import Context
from slm_lab.agent.net.heads import PolicyNet
from slm_lab.agent.returns import (
    discounted_sum,
)
from slm_lab.agent.rollouts import Rollout
from slm_lab.agent.schedules import Hyper, Schedule
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, NonNegative


class ReinforceSettings(LearnerSettings):
    training_frequency: Count = 4
    """Episodes in an update. With OnPolicyBatchReplay, steps of each copy."""
    center_return: bool = True
    """Subtract the update's mean return, as a baseline."""
    entropy_coef_spec: Schedule = Schedule.constant(0.0)
    """The weight of the entropy bonus."""
    policy_loss_coef: NonNegative = 1.0
    """The weight of the policy loss."""

    @property
    def horizon(self) -> int:
        return self.training_frequency


class ReinforceHyper(Hyper):
    policy_loss_coef: Tensor
    entropy_coef: Tensor


class Reinforce(Learner):
    """It has no critic to bootstrap from, so a return ends at a truncation too, and at the end of a batch."""

    Settings = ReinforceSettings
    settings: ReinforceSettings
    hyper: ReinforceHyper
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "OnPolicyReplay"},
        "net": {"hid_layers_activation": "tanh", "init_fn": "orthogonal_", "optim_spec": {"name": "Adam", "lr": 2e-3}},
        "ConvNet": {"hid_layers_activation": "relu"},
    }
    on_policy = sums_gradients = True
    unread_net_keys = (*TARGET_KEYS, "shared", "loss_spec", "critic_init_std")

    def __init__(self, settings: ReinforceSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.actor = PolicyNet(self.make_net(), context.actions)
        self.make_optimizer(self.actor)
        self.noise_size = self.actor.outputs

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        return {"action": self.actor(batch).sample(noise)}

    def learn(self) -> None:
        rollout = Rollout(self, self.sample())
        returns = discounted_sum(rollout["reward"], np.where(rollout["cut"], 0, self.settings.gamma))
        baseline = returns.mean() if self.settings.center_return and len(returns) > 1 else 0
        rollout.optimize_on_all(rollout.for_update(advantage=returns - baseline))

    def update(self, batch: Batch) -> Batch:
        policy, weight = self.actor(batch), batch["weight"]
        policy_loss = -(weight * batch["advantage"] * policy.log_prob(batch["action"])).mean()
        entropy = (weight * policy.entropy()).mean()
        loss = self.hyper.policy_loss_coef * policy_loss - self.hyper.entropy_coef * entropy
        return {"loss": loss, "entropy": entropy} | self.minimize(loss)
