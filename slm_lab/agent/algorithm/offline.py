"""The base of algorithms that learn from a dataset alone."""

from typing import Any, ClassVar

from slm_lab.agent.algorithm.learner import LearnerSettings
from slm_lab.agent.algorithm.off_policy import OffPolicy
from slm_lab.spec.errors import SpecError


class OfflineSettings(LearnerSettings):
    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        return 1


class Offline(OffPolicy):
    """Its environment stands still while it trains, and it updates once a frame."""

    Settings: ClassVar[Any] = OfflineSettings
    offline = True

    @classmethod
    def check_settings(cls, agent: Any) -> None:
        super().check_settings(agent)
        if agent.memory.name == "PrioritizedReplay" or getattr(agent.memory, "use_cer", False):
            raise SpecError(f"{agent.algorithm.name} must see all of its data evenly. Use a plain Replay.", "memory")

    def ready(self) -> bool:
        return True

    def learn(self) -> None:
        self.optimize(self.sample())
