"""The base of algorithms that learn from a replay memory."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from slm_lab.agent.algorithm.learner import Learner, LearnerSettings
from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.returns import td_target
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.step import Batch
from slm_lab.compute.weights import Target
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Whole


class OffPolicySettings(LearnerSettings):
    training_frequency: Count = 4
    """Transitions between trainings."""
    training_iter: Count | None = None
    """Batches in each training, of which there is then at most one a tick. By default there is one batch for every
    `training_frequency` transitions, however many copies make them."""
    training_batch_iter: Count = 1
    """Updates on each batch."""
    training_start_step: Whole = 1000
    """Frames to collect before the first training."""
    num_step_returns: Count = 1
    """Steps of reward in a target."""

    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        if self.training_iter is None:
            return self.training_batch_iter / self.training_frequency
        return self.training_iter * self.training_batch_iter / max(self.training_frequency, rows)


class DelayedSettings(OffPolicySettings):
    """For algorithms with an actor, which by default update once for each transition."""

    training_frequency: Count = 1
    """Transitions between trainings."""
    policy_delay: Count = 1
    """Updates of the critics for each update of the actor."""


class OffPolicy(Learner):
    """Trains, and moves its target nets, each on a count of its own."""

    Settings = OffPolicySettings

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.periods = [0]  # the count at the latest look: for training, and then for each target net
        self.saved += ("periods",)
        self._owed = [1]  # the batches that this tick calls for. It is a list as a module's attributes are slow to set.
        self.value_loss = self.critic_settings.loss_spec.build()
        self._targets: list[tuple[Target, Any]] = []

    @classmethod
    def check_settings(cls, agent: Any) -> None:
        super().check_settings(agent)
        if MEMORIES.find(agent.memory.name).on_policy:
            problem = f"{agent.algorithm.name} is off-policy, and cannot learn from {agent.memory.name}"
            raise SpecError(f"{problem}. Use Replay.", "memory", "name")
        for key in ("net", "critic_net"):
            net = getattr(agent, key)
            if net and net.polyak_coef == 0 and "polyak_coef" not in cls.idle_net_keys(net):
                problem = "0 would freeze the target net, as this is the online net's weight"
                raise SpecError(f'{problem}. Use 0.005, or "update_type": "replace".', key, "polyak_coef")

    @classmethod
    def idle_net_keys(cls, net: Any) -> Iterable[str]:
        return {
            *cls.unread_net_keys,
            "shared",
            "log_std_init",
            *(["polyak_coef"] if net.update_type == "replace" else []),
        }

    def make_target(self, net: nn.Module, optimizer: Optimizer, critic: bool = False) -> Target:
        """A copy of the net that `optimizer` trains, which follows it as the spec says. Keep it as an attribute."""
        target = Target(net, optimizer.weights)
        self._targets.append((target, self.critic_settings if critic else self.net_settings))
        self.periods.append(0)
        return target

    def fit(self, q: Tensor, next_value: Tensor, batch: Batch) -> Batch:
        """The "loss" of estimates [N], or [2, N], against their TD target. Also each one's "error", for priorities."""
        target = td_target(batch["reward"], next_value, batch["terminated"], batch.get("discount", self.hyper.gamma))
        losses = self.value_loss(q, target.detach().expand_as(q))
        if "weight" not in batch:
            return {"loss": losses.mean(), "q": q.mean()}
        error = (q - target).abs().reshape(-1, len(target)).mean(0)
        return {"loss": (batch["weight"] * losses).mean(), "q": q.mean(), "error": error}

    def ready(self) -> bool:
        self._owed[0] = self._periods_passed(0, self.progress.transitions, self.settings.training_frequency)
        return bool(self._owed[0]) and self.progress.frame > self.settings.training_start_step

    def learn(self) -> None:
        for _ in range(self.settings.training_iter or self._owed[0]):
            batch = self.sample()
            for _ in range(self.settings.training_batch_iter):
                results = self.learn_from(batch)
            if "error" in results:
                self.memory.take_errors(results["error"])

    def learn_from(self, batch: Columns) -> Columns:
        return self.optimize(batch)

    def missing(self) -> int:
        return self.settings.training_frequency - self.progress.transitions % self.settings.training_frequency

    def refresh_and_learn(self) -> None:
        """Only training reads a target net or changes the online one, so the target can catch up just before it."""
        # Format 1 counted frames, each of which may hold many transitions. An offline agent has only frames.
        now = self.progress.frame if self.context.format == 1 or self.offline else self.progress.transitions
        for index, (target, net) in enumerate(self._targets, start=1):
            if passed := self._periods_passed(index, now, net.update_frequency):
                fraction = 1 - (1 - net.polyak_coef) ** passed if net.update_type == "polyak" else 1.0
                target.follow(fraction, self.live)
        super().refresh_and_learn()

    def _periods_passed(self, index: int, now: int, length: int) -> int:
        passed, self.periods[index] = now // length - self.periods[index] // length, now
        return passed
