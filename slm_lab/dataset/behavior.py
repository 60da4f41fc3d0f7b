"""The base of what chooses an extraction's actions."""

from typing import Any

import numpy as np


class Behavior:
    def begin(self, rng: np.random.Generator) -> None:
        """Start an episode, in which all that is random comes from `rng`."""
        self.rng = rng

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        """`reward` is that of the last step."""
        raise NotImplementedError
