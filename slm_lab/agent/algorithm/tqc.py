"""Truncated quantile critics (Kuznetsov et al. 2020, arXiv:2005.04269): SAC whose critics learn quantiles."""

from functools import partial
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from slm_lab.agent.algorithm.sac import SACSettings, SoftActorCritic
from slm_lab.agent.context import Context
from slm_lab.agent.net.heads import Critics
from slm_lab.agent.quantiles import quantile_losses, shares_of_lowest
from slm_lab.agent.returns import next_columns, td_target
from slm_lab.compute.step import Batch
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Whole


class TQCSettings(SACSettings):
    _fixed_keys = (*SACSettings._fixed_keys, "num_critics", "num_quantiles")

    num_critics: Count = 2
    """Critics, whose quantiles are pooled."""
    num_quantiles: Count = 25
    """Quantiles of the return that each critic estimates."""
    dropped_quantiles: Whole = 2
    """For each critic, this many of the highest pooled quantiles are left out of the target. More is more cautious."""

    @model_validator(mode="after")
    def _keeps_a_quantile(self) -> Self:
        if self.dropped_quantiles >= self.num_quantiles:
            raise SpecError(f"would leave none of the {self.num_quantiles} quantiles", "dropped_quantiles")
        return self


class TQC(SoftActorCritic):
    Settings = TQCSettings
    settings: TQCSettings
    unread_net_keys = (*SoftActorCritic.unread_net_keys, "loss_spec")

    def __init__(self, settings: TQCSettings, context: Context) -> None:
        if context.actions.branches or not context.actions.bounded.all():
            raise context.misfit("a Box action space with finite bounds", "Rainbow or PPO")
        super().__init__(settings, context)

    def make_critics(self) -> Critics:
        settings = self.settings
        return Critics(partial(self.make_net, True), self.context.actions, settings.num_critics, settings.num_quantiles)

    def pooled(self, q: Tensor) -> Tensor:
        """The actor maximises the mean of all quantiles [critics, N, M], with none dropped."""
        return q.mean((0, 2))

    def update_critics(self, batch: Batch) -> Batch:
        settings = self.settings
        with torch.no_grad():
            next_action, next_log_prob = self.draw(next_columns(batch), batch["normal"][0])
        quantiles, next_quantiles = self.q_and_next_q(batch, batch["action"], next_action)
        next_values = next_quantiles.mT.flatten(0, 1) - self.log_alpha.detach().exp() * next_log_prob  # [K, N]
        samples = td_target(batch["reward"], next_values, batch["terminated"], batch.get("discount", self.hyper.gamma))
        shares = shares_of_lowest(samples, settings.num_critics * (settings.num_quantiles - settings.dropped_quantiles))

        losses = quantile_losses(quantiles.mT.contiguous(), samples, shares).mean(0)
        results = {"loss": (batch.get("weight", 1) * losses).mean(), "q": quantiles.mean()}
        if "weight" in batch:
            results["error"] = (self.pooled(quantiles) - (shares * samples).sum(0)).abs()
        return results | {"grad_norm": self.critic_optimizer.minimize(results["loss"])}
