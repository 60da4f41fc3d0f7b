"""Rainbow (Hessel et al. 2018, arXiv:1710.02298): DQN with six improvements, each of which a key turns off.

Its distribution is a set of quantiles, where the paper has a histogram. So there is no range of values to choose.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slm_lab.agent.algorithm.dqn import DQNSettings
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import draw_normal, gaussian, only_legal
from slm_lab.agent.exploration import choose, count_choices
from slm_lab.agent.net.base import Net
from slm_lab.agent.quantiles import quantile_losses
from slm_lab.agent.returns import next_columns, td_target
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, Positive


class RainbowSettings(DQNSettings):
    _fixed_keys = (*DQNSettings._fixed_keys, "distributional", "num_quantiles", "noisy", "noise_init", "dueling")

    distributional: bool = True
    """Learn quantiles of the return. With false, learn its mean under `net.loss_spec`."""
    num_quantiles: Count = 16
    """Quantiles for each action."""
    noisy: bool = True
    """Explore with learned noise on the last layer's weights, as well as by `explore_var_spec`."""
    noise_init: Positive = 0.5
    """The starting deviation of that noise, times the square root of the layer's inputs."""
    double: bool = True
    """The online net picks the next action, and the target net values it."""
    dueling: bool = True
    """Learn Q as a state's value plus a centred advantage."""
    num_step_returns: Count = 3
    """Steps of reward in a target. With HindsightReplay, 1."""


class QuantileNet(nn.Module):
    """Quantiles of each action's return, with shape [N, choices, quantiles].

    Its last layer may have factorised noise (Fortunato et al. 2018, arXiv:1706.10295). One action's quantiles share
    their noise, which would otherwise cancel in their mean.
    """

    def __init__(self, net: Net, choices: int, settings: RainbowSettings) -> None:
        super().__init__()
        self.net, self._dueling = net, settings.dueling or net.dueling
        self._shape = choices + self._dueling, settings.num_quantiles if settings.distributional else 1
        self.head = net.head(self._shape[0] * self._shape[1], net.settings.critic_init_std)
        self.noise_size = net.width + self._shape[0] if settings.noisy else 0
        if settings.noisy:
            self.deviation = nn.Linear(net.width, self._shape[0])
            for parameter in self.deviation.parameters():
                nn.init.constant_(parameter, settings.noise_init / net.width**0.5)

    def forward(self, batch: Batch, normal: Tensor | None = None) -> Tensor:
        """`normal` is standard normal noise [N, noise_size]. Without it, the weights are their means."""
        features = self.net(batch)
        outputs = self.head(features).unflatten(1, self._shape)
        if normal is not None and self.noise_size:
            for_inputs, for_outputs = (normal.sign() * normal.abs().sqrt()).split([self.net.width, self._shape[0]], 1)
            outputs = outputs + (self.deviation(features * for_inputs) * for_outputs).unsqueeze(2)
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdim=True) if self._dueling else outputs


def _of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """From [N, choices, M] and actions [N, 1], the quantiles [M, N] of those actions."""
    is_taken = action == torch.arange(quantiles.shape[1], device=action.device)
    return (quantiles * is_taken.unsqueeze(2)).sum(1).T.contiguous()


class Rainbow(Learner):
    Settings = RainbowSettings
    settings: RainbowSettings
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "PrioritizedReplay", "alpha": 0.5},
        "net": {"clip_grad_val": 10.0},
        "ConvNet": {"optim_spec": {"name": "Adam", "lr": 1e-4}},
    }
    unread_net_keys = ("shared", "log_std_init", "actor_init_std")
    on_policy, nets_in_an_update = False, 2
    takes_dueling = takes_sequences = True

    def __init__(self, settings: RainbowSettings, context: Context) -> None:
        super().__init__(settings, context)
        choices = count_choices(context)
        self.q = QuantileNet(self.make_net(), choices, settings)
        self.target = self.make_target(self.q, self.make_optimizer(self.q))
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size = 1 + choices + self.q.noise_size

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        normal = None
        if noise is not None:
            noise, for_weights = noise.split([self.noise_size - self.q.noise_size, self.q.noise_size], 1)
            normal = gaussian(for_weights) if self.settings.noisy else None
        q = self.q(batch, normal).mean(2)
        return {"action": choose(q, batch.get("mask"), self.settings.action_policy, self.hyper.explore_var, noise)}

    def state_value(self, batch: Batch) -> Tensor:
        return only_legal(self.q(batch).mean(2), batch.get("mask")).amax(1)

    def learn(self) -> None:
        for batch in self.batches():
            noise = {"normal": draw_normal(self.rng, (1, self.q.noise_size))} if self.settings.noisy else {}
            self.optimize(batch | noise)

    def update(self, batch: Batch) -> Batch:
        """The estimate has one draw of the noise for the whole batch. The target has none."""
        with torch.no_grad():
            after = next_columns(batch)
            next_quantiles = self.target(after)
            next_q = (self.q(after) if self.settings.double else next_quantiles).mean(2)
            next_values = _of_action(next_quantiles, only_legal(next_q, after.get("mask")).argmax(1, keepdim=True))
        samples = td_target(batch["reward"], next_values, batch["terminated"], batch.get("discount", self.hyper.gamma))
        quantiles = _of_action(self.q(batch, batch.get("normal")), batch["action"])
        if self.settings.distributional:
            losses = quantile_losses(quantiles, samples)
        else:
            losses = self.value_loss(quantiles[0], samples[0])
        results = {"loss": (batch.get("weight", 1) * losses).mean(), "q": quantiles.mean()}
        if "weight" in batch:
            results["error"] = (quantiles.mean(0) - samples.mean(0)).abs()
        return results | self.minimize(results["loss"])
