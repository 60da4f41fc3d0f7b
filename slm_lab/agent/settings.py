"""The spec's `agent` block."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, SerializeAsAny

from slm_lab.agent.algorithm.base import ALGORITHMS, AlgorithmSettings
from slm_lab.agent.memory.base import MEMORIES, MemorySettings
from slm_lab.agent.net.base import NETS, NetSettings
from slm_lab.agent.schedules import LRScheduler, Schedule
from slm_lab.spec.errors import SpecError, under
from slm_lab.spec.settings import Settings, with_defaults


class AgentSettings(Settings):
    """An agent is an algorithm, a memory and nets."""

    name: str | None = None
    """A label for plots and messages. By default, the algorithm's name."""
    algorithm: Annotated[SerializeAsAny[AlgorithmSettings], BeforeValidator(ALGORITHMS.parse)]
    """How it acts and learns."""
    memory: SerializeAsAny[MemorySettings] | None = None
    """What it remembers. The algorithm has a default."""
    net: SerializeAsAny[NetSettings] | None = None
    """Its nets and their optimiser. The algorithm has a default."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        if "algorithm" not in block or not block.keys() <= cls.model_fields.keys():
            return block
        with under("algorithm"):
            block["algorithm"] = ALGORITHMS.parse(block["algorithm"])
        algorithm = ALGORITHMS.find(block["algorithm"].name)
        for key, registry in (("memory", MEMORIES), ("net", NETS)):
            given, defaults = block.get(key), algorithm.defaults.get(key)
            if defaults is None and given:
                raise SpecError(f"{block['algorithm'].name} has no {key}. Remove this block.", key)
            with under(key):
                block[key] = defaults and registry.parse(
                    with_defaults(_fitting(defaults, given, registry), given or {})
                )
        algorithm.check_settings(block["algorithm"], block["memory"], block["net"])
        return {**block, "name": block.get("name") or block["algorithm"].name}

    def resolved(self, max_frame: int) -> Self:
        """A copy whose schedules all have their last frame."""

        def fill(part: Settings) -> Any:
            timed = {key: value for key, value in part if isinstance(value, Schedule | LRScheduler)}
            return part.replace(**{key: value.resolved(max_frame) for key, value in timed.items()})

        return self.replace(**{key: fill(part) for key, part in self if isinstance(part, Settings)})

    def idle_keys(self) -> Iterator[str]:
        """The keys of `net` that were changed from their defaults, but that the algorithm does not read."""
        if self.net:
            for key in ALGORITHMS.find(self.algorithm.name).idle_net_keys(self.net):
                if getattr(self.net, key) != type(self.net).model_fields[key].default:
                    yield f"net.{key}"


def _fitting(defaults: Mapping[str, Any], given: Any, registry: Any) -> dict[str, Any]:
    """The algorithm's defaults, less those that the chosen memory or net has no key for."""
    name = given.get(registry.key, defaults[registry.key]) if isinstance(given, Mapping) else defaults[registry.key]
    with under(registry.key):
        fields = registry.find(name).Settings.model_fields
    return {key: value for key, value in defaults.items() if key in fields} | {registry.key: name}
