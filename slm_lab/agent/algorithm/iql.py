"""Implicit Q-learning (Kostrikov et al. 2022, arXiv:2110.06169)."""

from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.agent.net.heads import Critics, PolicyNet, ValueNet
from slm_lab.agent.returns import (
    next_columns,
    td_losses,
    td_target,
)
from slm_lab.agent.schedules import Hyper
from slm_lab.agent.training.pace import OfflineSettings
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, NonNegative, Positive, Real


class IQLSettings(OfflineSettings):
    expectile: Annotated[Real, Field(gt=0, lt=1)] = 0.7
    """Which expectile of the recorded actions' Q is a state's value. 0.5 is their mean, and 1 would be the best."""
    beta: NonNegative = 3.0
    """The policy copies an action with the weight exp(beta × advantage). 0 is behaviour cloning."""
    max_weight: Positive = 100.0
    """The largest such weight."""
    num_step_returns: Count = 1
    """Steps of reward in a target."""


def expectile_loss(error: Tensor, expectile: Tensor | float) -> Tensor:
    """Squared errors (target less estimate), weighted by `expectile` above 0 and by the rest below. Equation 5."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


class IQLHyper(Hyper):
    expectile: Tensor
    beta: Tensor
    max_weight: Tensor


class IQL(Learner):
    """It never asks for the Q of an action that was not recorded."""

    Settings = IQLSettings
    hyper: IQLHyper
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "Replay", "batch_size": 256},
        "net": {"hid_layers": [256, 256], "optim_spec": {"name": "Adam", "lr": 3e-4}, "update_type": "polyak"},
    }
    unread_net_keys = ("shared",)
    on_policy, nets_in_an_update = False, 3
    offline = has_critic = True

    def __init__(self, settings: IQLSettings, context: Context) -> None:
        super().__init__(settings, context)
        actions = context.actions
        if actions.branches and actions.width > 1:
            raise context.misfit("a Discrete or a Box action space", "BehaviorCloning")
        self.actor = PolicyNet(self.make_net(), actions)
        self.critics = Critics(partial(self.make_net, True), actions)
        self.value = ValueNet(self.make_net(critic=True))
        self.actor_optimizer = self.make_optimizer(self.actor)
        self.critic_optimizer = self.make_optimizer(self.critics, critic=True)
        self.value_optimizer = self.make_optimizer(self.value, critic=True)
        self.target = self.make_target(self.critics, self.critic_optimizer, critic=True)
        self.value_loss = self.critic_settings.loss_spec.build()
        self.noise_size = self.actor.outputs

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        return {"action": self.actor(batch).sample(noise)}

    def state_value(self, batch: Batch) -> Tensor:
        return self.value(batch)

    def learn(self) -> None:
        self.optimize(self.sample())

    def recorded_q(self, critics: nn.Module, batch: Batch) -> Tensor:
        """Both critics' Q of the recorded actions, with shape [2, N]."""
        if self.context.actions.continuous:
            return critics(batch["state"], batch["action"])
        return critics(batch["state"]).gather(2, batch["action"].expand(2, -1, -1)).squeeze(2)

    def update(self, batch: Batch) -> Batch:
        hyper = self.hyper
        with torch.no_grad():
            target_q, next_value = self.recorded_q(self.target, batch).amin(0), self.value(next_columns(batch))
        advantage = target_q - self.value(batch)
        value_loss = expectile_loss(advantage, hyper.expectile).mean()
        self.value_optimizer.minimize(value_loss)

        weight = torch.minimum((hyper.beta * advantage.detach()).exp(), hyper.max_weight)
        actor_loss = -(weight * self.actor(batch).log_prob(batch["action"])).mean()
        self.actor_optimizer.minimize(actor_loss)

        target = td_target(batch["reward"], next_value, batch["terminated"], batch.get("discount", hyper.gamma))
        losses = td_losses(self.recorded_q(self.critics, batch), target, None, self.value_loss)
        losses |= {"value_loss": value_loss, "actor_loss": actor_loss}
        return losses | {"grad_norm": self.critic_optimizer.minimize(losses["loss"])}
