"""Parallelised Q-network (Gallici et al. 2025, arXiv:2407.04811): Q-learning with no replay and no target net."""

from typing import Any, ClassVar

from torch import Tensor

from slm_lab.agent.algorithm.learner import TARGET_KEYS, Learner, LearnerSettings
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import only_legal
from slm_lab.agent.exploration import ExplorationSettings, choose, count_choices
from slm_lab.agent.net.heads import QNet
from slm_lab.agent.returns import generalized_advantage
from slm_lab.agent.rollouts import Rollout, minibatches_per_frame
from slm_lab.compute.step import Batch
from slm_lab.spec.settings import Count, Fraction


class PQNSettings(ExplorationSettings, LearnerSettings):
    lam: Fraction = 0.65
    """The lambda of the Q(lambda) targets. 0 gives one-step targets."""
    time_horizon: Count = 32
    """Steps of each copy of the environment in a rollout. With OnPolicyReplay, episodes in a rollout."""
    minibatch_size: Count = 128
    """Transitions in an update."""
    training_epoch: Count = 2
    """Passes over each rollout."""

    @property
    def horizon(self) -> int:
        return self.time_horizon

    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        return self.training_epoch * minibatches_per_frame(self.time_horizon * rows, self.minibatch_size, episodic)


class PQN(Learner):
    """Layer normalisation keeps the values stable, and many copies of the environment stand in for a replay."""

    Settings = PQNSettings
    settings: PQNSettings
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "OnPolicyBatchReplay"},
        "net": {"layer_norm": True, "clip_grad_val": 10.0, "optim_spec": {"name": "Adam", "lr": 2.5e-4}},
        "ConvNet": {"channel_norm": True, "init_fn": "kaiming_normal_"},
    }
    unread_net_keys = (*TARGET_KEYS, "shared", "log_std_init", "actor_init_std")
    on_policy = takes_dueling = True

    def __init__(self, settings: PQNSettings, context: Context) -> None:
        super().__init__(settings, context)
        choices = count_choices(context)
        self.q = QNet(self.make_net(), choices)
        self.make_optimizer(self.q)
        self.value_loss = self.net_settings.loss_spec.build()
        self.noise_size = 1 + choices

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        action = choose(self.q(batch), batch.get("mask"), self.settings.action_policy, self.hyper.explore_var, noise)
        return {"action": action}

    def state_value(self, batch: Batch) -> Tensor:
        return only_legal(self.q(batch), batch.get("mask")).amax(1)

    def learn(self) -> None:
        """The target G = r + γ((1 − λ) max Q(s') + λ G') is max Q(s) plus the GAE of those maxima."""
        settings, rollout = self.settings, Rollout(self, self.sample())
        value, next_value = rollout.values_and_next_values(self.state_value)
        target = value + generalized_advantage(
            rollout["reward"], value, next_value, rollout["terminated"], rollout["cut"], settings.gamma, settings.lam
        )
        columns = rollout.for_update(target=target)
        self.optimize_each(rollout.minibatches(columns, settings.minibatch_size, settings.training_epoch))

    def update(self, batch: Batch) -> Batch:
        q = self.q(batch).gather(1, batch["action"]).squeeze(1)
        loss = self.value_loss(q, batch["target"]).mean()
        return {"loss": loss, "q": q.mean()} | self.minimize(loss)
