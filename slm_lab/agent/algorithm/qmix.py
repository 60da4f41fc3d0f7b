"""Value decomposition: each seat acts on its own Q-values, and the team learns from one value that they make up."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slm_lab.agent.algorithm.dqn import DQNSettings
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.blocks import AgentBlocks
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import only_legal
from slm_lab.agent.exploration import choose, count_choices
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.memory.team import TeamReplay
from slm_lab.agent.net.heads import QNet
from slm_lab.agent.returns import next_columns, td_losses, td_target
from slm_lab.compute.step import Batch
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count


class Sum(nn.Module):
    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return q.sum(1)


class MonotonicMixer(nn.Module):
    """A net whose weights the state decides. They are never negative, so each seat's best action is the team's too."""

    def __init__(self, seats: int, features: int, width: int, normalizes: bool = False) -> None:
        super().__init__()
        self.encoder: nn.Module = nn.Identity()
        if normalizes:
            self.encoder, features = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width)), width
        self.first_weights, self.last_weights = (
            _hypernet(features, 2 * width, seats * width),
            _hypernet(features, 2 * width, width),
        )
        self.first_bias, self.last_bias = nn.Linear(features, width), _hypernet(features, width, 1)

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        state = self.encoder(state)
        weights = self.first_weights(state).abs().unflatten(1, (q.shape[1], -1))
        hidden = nn.functional.elu((q[:, :, None] * weights).sum(1) + self.first_bias(state))
        return (hidden * self.last_weights(state).abs()).sum(1) + self.last_bias(state)[:, 0]


def _hypernet(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class TeamValue(nn.Module):
    """The team's value [N] of some actions [N × seats, 1]. Its state is all the seats' states, joined."""

    def __init__(self, q: QNet, mixer: nn.Module, seats: int) -> None:
        super().__init__()
        self.q, self.mixer, self._seats = q, mixer, seats

    def forward(self, batch: Batch, action: Tensor) -> Tensor:
        present = batch["present"].view(-1, self._seats)
        chosen = self.q(batch).gather(1, action).view_as(present)
        states = batch["state"].view(*present.shape, -1) * present[:, :, None]
        return self.mixer(chosen * present, states.flatten(1))


class VDN(Learner):
    """The team's value is the sum of its seats' (Sunehag et al. 2018, arXiv:1706.05296). Its reward is their mean."""

    Settings: ClassVar[type[DQNSettings]] = DQNSettings
    settings: DQNSettings
    defaults: ClassVar[dict[str, Any]] = {"memory": {"name": "TeamReplay"}, "net": {"clip_grad_val": 10.0}}
    unread_net_keys = ("shared", "log_std_init", "actor_init_std")
    on_policy, takes_dueling = False, True

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        super().__init__(settings, context)
        choices, self._seats = count_choices(context), len(context.groups[0].slots)
        self.team = TeamValue(QNet(self.make_net(), choices), self.make_mixer(), self._seats)
        self.target = self.make_target(self.team, self.make_optimizer(self.team))
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size = 1 + choices

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        if not issubclass(MEMORIES.find(agent.memory_settings.name), TeamReplay):
            raise SpecError(f"{agent.algorithm.name} learns from joint transitions. Use TeamReplay.", "memory", "name")
        super().check_settings(agent)

    def make_mixer(self) -> nn.Module:
        return Sum()

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        q = self.team.q(batch)
        return {"action": choose(q, batch.get("mask"), self.settings.action_policy, self.hyper.explore_var, noise)}

    def learn(self) -> None:
        for batch in self.batches():
            self.optimize(batch)

    def update(self, batch: Batch) -> Batch:
        after = next_columns(batch) | {"present": batch["next_present"]}
        with torch.no_grad():
            best = only_legal(self.team.q(after), after.get("mask")).argmax(1, keepdim=True)
            next_value = self.target(after, best)
        reward, discount, remaining = (
            batch[key].view(-1, self._seats) for key in ("reward", "discount", "next_present")
        )
        target = td_target(reward.mean(1), next_value, ~remaining.any(1), discount[:, 0])
        losses = td_losses(self.team(batch, batch["action"]), target, None, self.value_loss)
        return losses | self.minimize(losses["loss"])


class QMIXSettings(DQNSettings):
    _fixed_keys = (*DQNSettings._fixed_keys, "mixer_width", "mixer_norm")

    mixer_width: Count = 32
    """The hidden units of the mixer. The nets that give its weights have twice as many."""
    mixer_norm: bool = False
    """The mixer reads the state through a linear layer and layer normalisation. Its weights then stay bounded in a
    state unlike those that it has learned from."""


class QMIX(VDN):
    """The team's value is any rising function of its seats' (Rashid et al. 2018, arXiv:1803.11485)."""

    Settings = QMIXSettings
    settings: QMIXSettings

    def make_mixer(self) -> nn.Module:
        features = self._seats * self.context.states.width
        return MonotonicMixer(self._seats, features, self.settings.mixer_width, self.settings.mixer_norm)
