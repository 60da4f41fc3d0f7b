"""The base of algorithms that learn from a replay memory."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from slm_lab.agent.algorithm.learner import Learner, LearnerSettings
from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.weights import Target
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Whole


class OffPolicySettings(LearnerSettings):
    training_frequency: Count = 4
    """Transitions between trainings. There is at most one training a tick."""
    training_iter: Count = 1
    """Batches in each training."""
    training_batch_iter: Count = 1
    """Updates on each batch."""
    training_start_step: Whole = 1000
    """Frames to collect before the first training."""

    def updates_per_frame(self, rows: int) -> float:
        return self.training_iter * self.training_batch_iter / max(self.training_frequency, rows)


class OffPolicy(Learner):
    """Trains, and moves its target nets, each on a count of its own."""

    Settings = OffPolicySettings

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.periods = {"training": 0, "target": 0}  # how many of each have passed
        self.saved += ("periods",)
        self._targets: list[Target] = []

    @classmethod
    def check_settings(cls, algorithm: Any, memory: Any, net: Any) -> None:
        if MEMORIES.find(memory.name).on_policy:
            raise SpecError(
                f"{algorithm.name} is off-policy, and cannot learn from {memory.name}. Use Replay.", "memory", "name"
            )
        if net.update_type == "polyak" and net.polyak_coef == 0:
            raise SpecError(
                "0 would freeze the target net: this is the online net's weight. Try 0.005.", "net", "polyak_coef"
            )

    @classmethod
    def idle_net_keys(cls, net: Any) -> Iterable[str]:
        return ["shared", "log_std_init", *(["polyak_coef"] if net.update_type == "replace" else [])]

    def make_target(self, net: nn.Module, optimizer: Optimizer) -> Target:
        """A copy of the net that `optimizer` trains, which follows it as the spec says. Keep it as an attribute."""
        self._targets.append(Target(net, optimizer.weights))
        return self._targets[-1]

    def ready(self) -> bool:
        period = self.progress.transitions // self.settings.training_frequency
        if period == self.periods["training"]:
            return False
        self.periods["training"] = period
        return self.progress.frame > self.settings.training_start_step

    def learn(self) -> None:
        for _ in range(self.settings.training_iter):
            batch = self.sample()
            for _ in range(self.settings.training_batch_iter):
                self.optimize(batch)

    def space_update(self, body_a: Any, frame: int) -> float | None:
        loss = super().space_update(body_a, frame)
        net = self.net_settings
        if passed := frame // net.update_frequency - self.periods["target"]:
            self.periods["target"] += passed
            for target in self._targets:
                target.follow(1 - (1 - net.polyak_coef) ** passed if net.update_type == "polyak" else 1.0)
        return loss
