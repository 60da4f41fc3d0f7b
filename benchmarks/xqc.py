"""A small XQC (Palenicek et al. 2026, arXiv:2509.25174), for the race in methods.py. It needs continuous actions.

It has the paper's batch-normalised nets, unit-length weights and categorical critics, at the size of the lab's SAC.
Rewards are scaled by `env.normalize_reward`, and the actor updates once for every three updates of the critics.
"""

from functools import partial

import torch
from torch import Tensor, nn

from slm_lab.agent.algorithm.sac import SACSettings, SoftActorCritic
from slm_lab.agent.net.base import Net
from slm_lab.agent.net.heads import Critics
from slm_lab.agent.net.layers import BatchRenorm
from slm_lab.agent.net.mlp import MLPSettings
from slm_lab.agent.returns import next_columns, td_target
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.step import Batch
from slm_lab.space.observations import StateCodec

ATOMS, LARGEST = 51, 5.0


class Blocks(Net):
    """Normalises its input. Each block is then a linear layer with no bias, batch normalisation and a ReLU."""

    Settings = MLPSettings

    def __init__(self, settings: MLPSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        self.layers, self.width = nn.Sequential(BatchRenorm(states.width)), states.width
        for width in settings.hid_layers:
            linear = self.initialized(nn.Linear(self.width, width, bias=False))
            self.layers.extend([linear, BatchRenorm(width), nn.ReLU()])
            self.width = width

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch["state"])


def project(optimizer: Optimizer) -> None:
    """Give each unit's incoming weights a length of 1."""
    with torch.no_grad():
        flat = optimizer.weights.flat
        parts = [nn.functional.normalize(part) if part.dim() == 2 else part for part in optimizer.weights.split(flat)]
        flat.copy_(torch.cat([part.flatten() for part in parts]))


class XQC(SoftActorCritic):
    def __init__(self, settings: SACSettings, context) -> None:
        super().__init__(settings, context)
        self.register_buffer("atoms", torch.linspace(-LARGEST, LARGEST, ATOMS))
        project(self.actor_optimizer)
        project(self.critic_optimizer)
        self.target.follow(1.0)

    def make_critics(self) -> Critics:
        return Critics(partial(self.make_net, True), self.context.actions, quantiles=ATOMS)

    def pooled(self, q: Tensor) -> Tensor:
        return (q.softmax(2) * self.atoms).sum(2).amin(0)

    def update_critics(self, batch: Batch) -> Batch:
        with torch.no_grad():
            with self.in_mode(training=False, net=self.actor):
                next_action, log_prob = self.draw(next_columns(batch), batch["normal"][0])
            both = torch.cat([batch["state"], batch["next_state"]]), torch.cat([batch["action"], next_action])
            with self.in_mode(training=True, net=self.target):
                first, second = self.target(*both).chunk(2, 1)[1].softmax(2)
            lower = torch.where((first - second) @ self.atoms[:, None] < 0, first, second)
            moved = self.atoms[:, None] - self.log_alpha.exp() * log_prob
            moved = td_target(batch["reward"], moved, batch["terminated"], batch.get("discount", self.hyper.gamma)).T
            distance = (moved.clamp(-LARGEST, LARGEST).unsqueeze(2) - self.atoms).abs() * (ATOMS - 1) / (2 * LARGEST)
            labels = (lower.unsqueeze(2) * (1 - distance).relu()).sum(1)
        loss = -(labels * self.critics(*both).chunk(2, 1)[0].log_softmax(2)).sum((0, 2)).mean()
        self.critic_optimizer.minimize(loss)
        project(self.critic_optimizer)
        return {"loss": loss, "at_ends": labels[:, [0, -1]].sum(1).mean()}

    def update_actor(self, batch: Batch) -> Batch:
        results = super().update_actor(batch)
        project(self.actor_optimizer)
        return results
