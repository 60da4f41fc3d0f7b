"""Advantage actor-critic, A2C (Mnih et al. 2016, arXiv:1602.01783)."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from slm_lab.agent.algorithm.advantage import AdvantageLearner, AdvantageSettings
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.spec.settings import Count, Fraction, with_defaults


class ActorCriticSettings(AdvantageSettings):
    lam: Fraction | None = 0.95
    """GAE's lambda. With null, returns are `num_step_returns` long, or without that as long as the rollout."""
    num_step_returns: Count | None = None
    """Steps in a return, and then in a rollout too. It applies where `lam` is null or absent."""
    training_frequency: Count = 16
    """Steps of each copy of the environment in a rollout. With OnPolicyReplay, episodes in a rollout."""
    normalize_advantages: bool = False
    """Standardise the advantages of each rollout."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        return {"lam": None, **block} if block.get("num_step_returns") else block

    @property
    def horizon(self) -> int:
        return self.num_step_returns if self.lam is None and self.num_step_returns else self.training_frequency

    def idle_keys(self) -> Iterable[str]:
        if self.num_step_returns and self.lam is not None:
            yield "num_step_returns"
        elif self.training_frequency != self.horizon:
            yield from self.changed("training_frequency")

    def updates_per_frame(self, rows: int, episodic: bool) -> float | None:
        return None if episodic else 1 / (self.horizon * rows)


class ActorCritic(AdvantageLearner):
    Settings = ActorCriticSettings
    defaults = with_defaults(
        AdvantageLearner.defaults, {"net": {"optim_spec": {"name": "RMSprop", "lr": 7e-4, "eps": 1e-5}}}
    )

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        return self.choose(self.actor(batch), noise)

    def learn(self) -> None:
        self.optimize_on_all(self.next_columns())

    def next_columns(self) -> Columns:
        settings, rollout = self.settings, self.sample()
        estimates = self.estimate(rollout, settings.lam, settings.num_step_returns)
        advantage = estimates["advantage"]
        if settings.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return self.training_columns(rollout, advantage=advantage, value_target=estimates["value_target"])

    def update(self, batch: Batch) -> Batch:
        policy, value = self.policy_and_value(batch)
        weight = batch["weight"]
        policy_loss = -(weight * batch["advantage"] * policy.log_prob(batch["action"])).mean()
        value_loss = (weight * self.value_loss(value, batch["value_target"])).mean()
        losses = self.combine(policy_loss, value_loss, (weight * policy.entropy()).mean())
        return losses | self.minimize(losses["loss"])
