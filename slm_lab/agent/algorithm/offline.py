"""The base of algorithms that learn from a dataset alone."""

from typing import Any, ClassVar

from slm_lab.agent.algorithm.learner import LearnerSettings
from slm_lab.agent.algorithm.off_policy import OffPolicy


class OfflineSettings(LearnerSettings):
    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        return 1


class Offline(OffPolicy):
    """Its environment stands still while it trains, and it updates once a frame."""

    Settings: ClassVar[Any] = OfflineSettings
    offline = True

    def ready(self) -> bool:
        return True

    def learn(self) -> None:
        results = self.optimize(self.sample())
        if "error" in results:
            self.memory.take_errors(results["error"])
