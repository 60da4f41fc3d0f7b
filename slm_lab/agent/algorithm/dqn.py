"""Deep Q-learning with a target net (Mnih et al. 2015, doi:10.1038/nature14236)."""

from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from slm_lab.agent.algorithm.learner import following
from slm_lab.agent.algorithm.off_policy import OffPolicy, OffPolicySettings
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import only_legal
from slm_lab.agent.net.heads import QNet
from slm_lab.agent.returns import td_target
from slm_lab.agent.schedules import Schedule
from slm_lab.compute.step import Batch
from slm_lab.spec.errors import SpecError


class DQNSettings(OffPolicySettings):
    explore_var_spec: Schedule = Schedule(start_val=1.0, end_val=0.05, end_fraction=0.1)
    """Epsilon: the chance of a random action."""

    @model_validator(mode="after")
    def _is_a_chance(self) -> Self:
        if (highest := self.explore_var_spec.extremes()[1]) > 1:
            raise SpecError(f"epsilon is a chance, so it cannot be {highest}", "explore_var_spec")
        return self


def epsilon_greedy(q: Tensor, mask: Tensor | None, epsilon: Tensor | float, noise: Tensor) -> Tensor:
    """Q-values [N, n] and uniform noise [N, 1 + n] give legal actions [N]."""
    return only_legal(torch.where(noise[:, :1] < epsilon, noise[:, 1:], q), mask).argmax(1)


class DQN(OffPolicy):
    Settings = DQNSettings
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "Replay"},
        "net": {
            "type": "MLPNet",
            "clip_grad_val": 10.0,
            "loss_spec": {"name": "SmoothL1Loss"},
            "optim_spec": {"name": "Adam", "lr": 1e-3},
            "update_frequency": 500,
        },
    }

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        super().__init__(settings, context)
        actions = context.actions
        if actions.continuous or len(actions.branches) != 1:
            raise SpecError(
                f"{settings.name} needs a Discrete action space, but {context.groups[0].env_name} has "
                f"{actions.space}. Use PPO.",
                "algorithm",
                "name",
            )
        self.q = QNet(self.make_net(), actions.branches[0])
        self.optimizer = self.make_optimizer(self.q)
        self.target = self.make_target(self.q, self.optimizer)
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size = 1 + actions.branches[0]

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        q, mask = self.q(batch), batch.get("mask")
        if noise is None:
            return {"action": only_legal(q, mask).argmax(1)}
        return {"action": epsilon_greedy(q, mask, self.hyper.explore_var, noise)}

    def update(self, batch: Batch) -> Batch:
        with torch.no_grad():
            after = following(batch)
            next_value = only_legal(self.target(after), after.get("mask")).amax(1)
            target = td_target(batch["reward"], next_value, batch["terminated"], self.hyper.gamma)
        q = self.q(batch).gather(1, batch["action"]).squeeze(1)
        loss = self.value_loss(q, target).mean()
        return {"loss": loss, "grad_norm": self.optimizer.minimize(loss), "q": q.mean()}
