"""Deep Q-learning, in three forms that differ only in the value of the next state."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from slm_lab.agent.algorithm.learner import TARGET_KEYS, Learner
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import only_legal
from slm_lab.agent.exploration import ExplorationSettings, choose, count_choices
from slm_lab.agent.net.heads import QNet
from slm_lab.agent.returns import (
    next_columns,
    td_losses,
    td_target,
)
from slm_lab.agent.training.pace import OffPolicySettings
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import with_defaults


class DQNSettings(ExplorationSettings, OffPolicySettings):
    pass


class DQN(Learner):
    """The best legal value, by a target net (Mnih et al. 2015, doi:10.1038/nature14236)."""

    Settings = DQNSettings
    settings: DQNSettings
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "Replay"},
        "net": {"clip_grad_val": 10.0},
        "ConvNet": {"optim_spec": {"name": "Adam", "lr": 1e-4}, "loss_spec": {"name": "SmoothL1Loss"}},
    }
    unread_net_keys: ClassVar[tuple[str, ...]] = ("shared", "log_std_init", "actor_init_std")
    on_policy = False
    takes_dueling = takes_sequences = has_target = True

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        super().__init__(settings, context)
        choices = count_choices(context)
        self.q = QNet(self.make_net(), choices)
        optimizer = self.make_optimizer(self.q)
        if self.has_target:
            self.target = self.make_target(self.q, optimizer)
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size = 1 + choices

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        action = choose(self.q(batch), batch.get("mask"), self.settings.action_policy, self.hyper.explore_var, noise)
        return {"action": action}

    def state_value(self, batch: Batch) -> Tensor:
        return only_legal(self.q(batch), batch.get("mask")).amax(1)

    def learn(self) -> None:
        for batch in self.batches():
            self.optimize(batch)

    def next_value(self, after: Batch) -> Tensor:
        return only_legal(self.target(after), after.get("mask")).amax(1)

    def update(self, batch: Batch) -> Batch:
        with torch.no_grad():
            next_value = self.next_value(next_columns(batch))
        target = td_target(batch["reward"], next_value, batch["terminated"], batch.get("discount", self.hyper.gamma))
        q = self.q(batch).gather(1, batch["action"]).squeeze(1)
        losses = td_losses(q, target, batch.get("weight"), self.value_loss)
        return losses | self.minimize(losses["loss"])


class VanillaDQN(DQN):
    """The best legal value, by the online net itself (Mnih et al. 2013, arXiv:1312.5602)."""

    unread_net_keys = (*DQN.unread_net_keys, *TARGET_KEYS)
    has_target = False

    def next_value(self, after: Batch) -> Tensor:
        return only_legal(self.q(after), after.get("mask")).amax(1)


class DoubleDQN(DQN):
    """The target net's value of the online net's choice (van Hasselt et al. 2016, arXiv:1509.06461)."""

    def next_value(self, after: Batch) -> Tensor:
        best = only_legal(self.q(after), after.get("mask")).argmax(1, keepdim=True)
        return self.target(after).gather(1, best).squeeze(1)


class HydraDQN(DQN):
    """DQN with an input head and an output tail for each environment. `MultitaskDQN` is another name for it."""

    defaults = with_defaults(DQN.defaults, {"net": {"type": "HydraMLPNet"}})
