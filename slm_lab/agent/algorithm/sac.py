"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

For discrete actions the expectations are exact sums (Christodoulou 2019, arXiv:1910.07207).
"""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import draw_normal, gaussian, only_legal, pick, squashed_gaussian
from slm_lab.agent.net.heads import Critics
from slm_lab.agent.returns import (
    next_columns,
    td_losses,
    td_target,
)
from slm_lab.agent.schedules import Hyper
from slm_lab.agent.training.pace import DelayedSettings
from slm_lab.compute.optimizers import Adam, Optimizer
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import NonNegative, Positive, Real


class SACSettings(DelayedSettings):
    target_entropy: Real | None = None
    """What the temperature steers the entropy to. By default -1 for each continuous entry, or for discrete actions
    half of the most that the legal ones allow."""
    alpha_init: Positive = 1.0
    """The starting temperature."""
    alpha_lr: NonNegative | None = None
    """The temperature's learning rate, by default the actor's. 0 holds it still."""
    log_alpha_max: Real | None = None
    """A cap on the logarithm of the temperature."""


class SACHyper(Hyper):
    target_entropy: Tensor
    log_alpha_max: Tensor


class SoftActorCritic(Learner):
    Settings: ClassVar[type[SACSettings]] = SACSettings
    settings: SACSettings
    hyper: SACHyper
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "Replay", "batch_size": 256},
        "net": {"hid_layers": [256, 256], "optim_spec": {"name": "Adam", "lr": 3e-4}, "update_type": "polyak"},
    }
    unread_net_keys: ClassVar[tuple[str, ...]] = ("shared", "log_std_init")
    transient = ("discrete",)
    on_policy, nets_in_an_update = False, 3
    has_critic = random_start = has_target = takes_sequences = dense_bfloat16 = True

    def __init__(self, settings: SACSettings, context: Context) -> None:
        super().__init__(settings, context)
        actions = context.actions
        self.discrete = len(actions.branches) == actions.width == 1
        if not self.discrete and (actions.branches or not actions.bounded.all()):
            raise context.misfit("a Discrete action space, or a Box with finite bounds", "PPO")
        self.noise_size = actions.branches[0] if self.discrete else actions.continuous
        net = self.make_net()
        self.actor = nn.Sequential(net, net.head(self.noise_size * (2 - self.discrete), net.settings.actor_init_std))
        self.critics = self.make_critics()
        self.actor_optimizer = self.make_optimizer(self.actor)
        self.critic_optimizer = self.make_optimizer(self.critics, critic=True)
        if self.has_target:
            self.target = self.make_target(self.critics, self.critic_optimizer, critic=True)
        self.value_loss = self.critic_settings.loss_spec.build()
        self.temperature = nn.ParameterList([torch.tensor([math.log(settings.alpha_init)])])
        lr = self.net_settings.optim_spec.lr if settings.alpha_lr is None else settings.alpha_lr
        self.temperature_optimizer = Optimizer([self.temperature], Adam(name="Adam", lr=lr), None)

    def make_critics(self) -> Critics:
        return Critics(partial(self.make_net, True), self.context.actions)

    @property
    def log_alpha(self) -> Tensor:
        return self.temperature[0][0]

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        if not self.discrete:
            return {"action": self.draw_continuous(batch, None if noise is None else gaussian(noise))[0]}
        logits = only_legal(self.actor(batch), batch.get("mask"))
        return {"action": logits.argmax(1) if noise is None else pick(logits, noise)}

    def probabilities(self, batch: Batch) -> list[Tensor] | None:
        return [self.draw(batch, None)[1].exp()] if self.discrete else None

    def state_value(self, batch: Batch) -> Tensor:
        """It includes the entropy bonus of later steps."""
        action, log_prob = self.draw(batch, None)
        return self.expected(self.pooled(self.critics(batch["state"], action, batch)), log_prob)

    def draw(self, batch: Batch, normal: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """A continuous action [N, d] and its log-density [N]; or None, and the log-probability of each choice."""
        if self.discrete:
            return None, only_legal(self.actor(batch), batch.get("mask")).log_softmax(1)
        return self.draw_continuous(batch, normal)

    def draw_continuous(self, batch: Batch, normal: Tensor | None) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(batch).chunk(2, 1)
        return squashed_gaussian(mean, log_std.clamp(-20, 2), normal)

    def expected(self, values: Tensor, log_prob: Tensor) -> Tensor:
        """The mean under the policy, with shape [N]: exact over discrete actions, or else the one draw."""
        return (log_prob.exp() * values).sum(1) if self.discrete else values

    def pooled(self, q: Tensor) -> Tensor:
        """One estimate from the critics' two: the lower."""
        return torch.minimum(*q)

    def soft_value(self, q: Tensor, log_prob: Tensor) -> Tensor:
        return self.expected(self.pooled(q) - self.log_alpha.detach().exp() * log_prob, log_prob)

    def q_and_next_q(self, batch: Batch, action: Tensor | None, next_action: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both critics' Q at each state, and both target critics' at each next state."""
        with torch.no_grad():
            next_q = self.target(batch["next_state"], next_action, next_columns(batch))
        return self.critics(batch["state"], action, batch), next_q

    def learn(self) -> None:
        for batch in self.batches():
            normal = draw_normal(self.rng, (2, len(batch["state"]), self.noise_size))
            is_delayed = self.updates % self.settings.policy_delay
            self.optimize(batch | {"normal": normal}, self.update_critics if is_delayed else self.update)

    def update(self, batch: Batch) -> Batch:
        return self.update_critics(batch) | self.update_actor(batch)

    def update_critics(self, batch: Batch) -> Batch:
        with torch.no_grad():
            next_action, next_log_prob = self.draw(next_columns(batch), batch["normal"][0])
        q, next_q = self.q_and_next_q(batch, None if self.discrete else batch["action"], next_action)
        if self.discrete:
            q = q.gather(2, batch["action"].expand(2, -1, -1)).squeeze(2)
        next_value = self.soft_value(next_q.detach(), next_log_prob)
        target = td_target(batch["reward"], next_value, batch["terminated"], batch.get("discount", self.hyper.gamma))
        losses = td_losses(q, target, batch.get("weight"), self.value_loss)
        return losses | {"grad_norm": self.critic_optimizer.minimize(losses["loss"])}

    def update_actor(self, batch: Batch) -> Batch:
        action, log_prob = self.draw(batch, batch["normal"][1])
        with self.in_mode(training=False, net=self.critics):
            actor_loss = -self.soft_value(self.critics(batch["state"], action, batch), log_prob).mean()
        self.actor_optimizer.minimize(actor_loss)

        entropy = -self.expected(log_prob, log_prob).mean().detach()
        self.temperature_optimizer.minimize(self.log_alpha * (entropy - self.target_entropy(batch)))
        if self.settings.log_alpha_max is not None:
            self.temperature_optimizer.weights.flat.clamp_(max=self.hyper.log_alpha_max)
        return {"actor_loss": actor_loss, "entropy": entropy, "alpha": self.temperature_optimizer.weights.flat[0].exp()}

    def target_entropy(self, batch: Batch) -> Tensor | float:
        if self.settings.target_entropy is not None:
            return self.hyper.target_entropy
        if not self.discrete:
            return -self.noise_size
        return 0.5 * (batch["mask"].sum(1).log().mean() if "mask" in batch else math.log(self.noise_size))
