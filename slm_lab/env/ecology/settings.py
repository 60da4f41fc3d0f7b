"""The settings of an environment of the kind `ecology`."""

import math
from typing import Any, Self

from pydantic import Field, model_validator

from slm_lab.env.base import EnvSettings
from slm_lab.env.ecology.rules import Rules
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count

_REFUSED = {
    "num_envs": "a session has one world. For more, set meta.max_session.",
    "max_t": "the world has no episodes to cut short. Set max_frame.",
    "info_keys": "the world has no info. Its figures are in population.csv and lives.csv.",
}
# Each block of bodies costs some Python on every tick, and each vacant body in it a forward pass.
_BLOCK = 32, 256
_HEADROOM = 1.5


class EcologySettings(Rules, EnvSettings):
    """A frame is one step of the world. The rules may stand here, or in `kwargs`."""

    name: str = Field("ecology", min_length=1)
    """A label for plots and messages."""
    census_frequency: Count = 100
    """Frames between rows of `population.csv`. The first frame and the last have one too."""
    founders: str | None = None
    """A run or its `genomes.csv`, whose last genomes the founders get."""
    trace: bool = False
    """Write `trace.csv`, with a row for each creature on each step."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        kwargs = block.pop("kwargs") if isinstance(block.get("kwargs"), dict) else {}
        for key in kwargs.keys() & block.keys():
            raise SpecError("is given both here and in kwargs. Keep one.", key)
        return block | kwargs

    @model_validator(mode="after")
    def _one_world(self) -> Self:
        for key in self.changed(*_REFUSED):
            raise SpecError(_REFUSED[key], key)
        return self

    @property
    def expected(self) -> int:
        """How many creatures there are likely to be at once."""
        aimed = self.adaptive_food and self.mating_cooldown_len is not None
        return max(self.num_agents, math.ceil(aimed * self.target_agent_density * self.cells))

    @property
    def block(self) -> int:
        """How many bodies are added at a time."""
        if self.mating_cooldown_len is None:
            return self.num_agents
        return min(max(16 * math.ceil(_HEADROOM * self.expected / 16), _BLOCK[0]), _BLOCK[1], self.cells)
