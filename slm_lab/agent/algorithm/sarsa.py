"""SARSA with a net (Sutton and Barto 2018, Reinforcement Learning: An Introduction, section 10.1)."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.learner import TARGET_KEYS, Learner, LearnerSettings
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import only_legal
from slm_lab.agent.exploration import ExplorationSettings, choose, count_choices
from slm_lab.agent.net.heads import QNet
from slm_lab.agent.returns import (
    generalized_advantage,
    next_columns,
)
from slm_lab.agent.rollouts import Rollout
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, Fraction


class SARSASettings(ExplorationSettings, LearnerSettings):
    training_frequency: Count = 16
    """Steps of each copy of the environment in an update. With OnPolicyReplay, episodes in an update."""
    lam: Fraction = 0.0
    """0 gives one-step targets. Above that, they are lambda-returns over the rollout."""

    @property
    def horizon(self) -> int:
        return self.training_frequency

    def updates_per_frame(self, rows: int, episodic: bool) -> float | None:
        return None if episodic else 1 / (self.horizon * rows)


class SARSA(Learner):
    """The target is r + γ Q(s', a') for the a' that was taken. Where none was, at a cut, one is drawn."""

    Settings = SARSASettings
    settings: SARSASettings
    defaults: ClassVar[dict[str, Any]] = {"memory": {"name": "OnPolicyBatchReplay"}, "net": {"clip_grad_val": 10.0}}
    unread_net_keys = (*TARGET_KEYS, "shared", "log_std_init", "actor_init_std")
    on_policy = takes_dueling = True

    def __init__(self, settings: SARSASettings, context: Context) -> None:
        super().__init__(settings, context)
        choices = count_choices(context)
        self.q = QNet(self.make_net(), choices)
        self.make_optimizer(self.q)
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size, self.sums_gradients = 1 + choices, self.memory.whole_episodes

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        action = choose(self.q(batch), batch.get("mask"), self.settings.action_policy, self.hyper.explore_var, noise)
        return {"action": action}

    def value_taken(self, batch: Batch) -> Tensor:
        return self.q(batch).gather(1, batch["action"]).squeeze(1)

    def action_for(self, batch: Batch) -> Tensor:
        return self.act(batch, batch["noise"])["action"][:, None]

    def state_value(self, batch: Batch) -> Tensor:
        return only_legal(self.q(batch), batch.get("mask")).amax(1)

    def learn(self) -> None:
        settings, rollout = self.settings, Rollout(self, self.sample())
        at_cuts = {name: column[rollout["cut"]] for name, column in next_columns(rollout.columns).items()}
        noise = self.rng.random((len(at_cuts["state"]), self.noise_size), np.float32)
        actions = np.concatenate([rollout["action"], self.infer(self.action_for, at_cuts | {"noise": noise})])
        value, next_value = rollout.values_and_next_values(self.value_taken, action=actions)
        error = generalized_advantage(
            rollout["reward"], value, next_value, rollout["terminated"], rollout["cut"], settings.gamma, settings.lam
        )
        rollout.optimize_on_all(rollout.for_update(target=value + error))

    def update(self, batch: Batch) -> Batch:
        q, weight = self.value_taken(batch), batch["weight"]
        loss = (weight * self.value_loss(q, batch["target"])).mean()
        return {"loss": loss, "q": (weight * q).mean()} | self.minimize(loss)
