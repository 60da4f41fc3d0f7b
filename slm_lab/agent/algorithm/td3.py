"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018, arXiv:1802.09477)."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import draw_normal, gaussian
from slm_lab.agent.net.heads import Critics
from slm_lab.agent.returns import (
    next_columns,
    td_losses,
    td_target,
)
from slm_lab.agent.schedules import Hyper, Schedule
from slm_lab.agent.training.pace import DelayedSettings
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, NonNegative


class TD3Settings(DelayedSettings):
    policy_delay: Count = 2
    """Updates of the critics for each update of the actor."""
    explore_var_spec: Schedule = Schedule.constant(0.1)
    """The deviation of the noise on actions, which run from -1 to 1."""
    target_noise: NonNegative = 0.2
    """The deviation of the noise on the target's action."""
    target_noise_clip: NonNegative = 0.5
    """The largest such noise."""


class TD3Hyper(Hyper):
    target_noise: Tensor
    target_noise_clip: Tensor


class TD3(Learner):
    Settings = TD3Settings
    settings: TD3Settings
    hyper: TD3Hyper
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "Replay", "batch_size": 256},
        # The paper's 0.005 at every second update, spread over every frame.
        "net": {"hid_layers": [256, 256], "update_type": "polyak", "polyak_coef": 0.0025},
    }
    unread_net_keys = ("shared", "log_std_init")
    on_policy, nets_in_an_update = False, 3
    has_critic = random_start = takes_sequences = True

    def __init__(self, settings: TD3Settings, context: Context) -> None:
        super().__init__(settings, context)
        actions = context.actions
        if actions.branches or not actions.bounded.all():
            raise context.misfit("a Box action space with finite bounds", "PPO")
        self.noise_size = actions.continuous
        net = self.make_net()
        self.actor = nn.Sequential(net, net.head(actions.continuous, net.settings.actor_init_std), nn.Tanh())
        self.critics = Critics(partial(self.make_net, True), actions)
        self.actor_optimizer = self.make_optimizer(self.actor)
        self.critic_optimizer = self.make_optimizer(self.critics, critic=True)
        self.value_loss = self.critic_settings.loss_spec.build()
        self.target_actor = self.make_target(self.actor, self.actor_optimizer)
        self.target_critics = self.make_target(self.critics, self.critic_optimizer, critic=True)

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        action = self.actor(batch)
        return {"action": action if noise is None else (action + self.hyper.explore_var * gaussian(noise)).clamp(-1, 1)}

    def state_value(self, batch: Batch) -> Tensor:
        return self.critics(batch["state"], self.actor(batch), batch).amin(0)

    def learn(self) -> None:
        for batch in self.batches():
            normal = draw_normal(self.rng, batch["action"].shape)
            is_delayed = self.updates % self.settings.policy_delay
            self.optimize(batch | {"normal": normal}, self.update_critics if is_delayed else self.update)

    def update_critics(self, batch: Batch) -> Batch:
        hyper = self.hyper
        with torch.no_grad():
            jitter = (hyper.target_noise * batch["normal"]).clamp(-hyper.target_noise_clip, hyper.target_noise_clip)
            next_action = (self.target_actor(next_columns(batch)) + jitter).clamp(-1, 1)
            next_value = self.target_critics(batch["next_state"], next_action, next_columns(batch)).amin(0)
        target = td_target(batch["reward"], next_value, batch["terminated"], batch.get("discount", hyper.gamma))
        q = self.critics(batch["state"], batch["action"], batch)
        losses = td_losses(q, target, batch.get("weight"), self.value_loss)
        return losses | {"grad_norm": self.critic_optimizer.minimize(losses["loss"])}

    def update(self, batch: Batch) -> Batch:
        losses = self.update_critics(batch)
        with self.in_mode(training=False, net=self.critics):
            actor_loss = -self.critics.first(batch, self.actor(batch)).mean()
        self.actor_optimizer.minimize(actor_loss)
        return losses | {"actor_loss": actor_loss}
