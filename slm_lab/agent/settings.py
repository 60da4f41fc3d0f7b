"""The spec's `agent` block."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self, cast

import pydash
from pydantic import BeforeValidator, PrivateAttr, SerializeAsAny, model_validator

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.agent.blocks import AgentBlocks, AlgorithmSettings, MemorySettings
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.net.base import NETS, NetSettings
from slm_lab.agent.net.conv import NATURE_LAYERS, ConvNet, output_size
from slm_lab.agent.placement import gpu_for, wants_gpu
from slm_lab.agent.schedules import ScheduledSettings
from slm_lab.compute.hardware import has_fast_bfloat16
from slm_lab.space.observations import StateCodec
from slm_lab.spec.errors import SpecError, show, under
from slm_lab.spec.settings import Settings, with_defaults


class AgentSettings(AgentBlocks):
    """An agent is an algorithm, a memory and nets."""

    algorithm: Annotated[SerializeAsAny[AlgorithmSettings], BeforeValidator(ALGORITHMS.parse)]
    """How it acts and learns."""

    _given: dict[str, Any] = PrivateAttr({})  # the block as it was written

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        if "algorithm" not in block or not block.keys() <= cls.model_fields.keys():
            return block
        with under("algorithm"):
            settings = ALGORITHMS.parse(block["algorithm"])
        algorithm = ALGORITHMS.find(settings.name)
        defaults = algorithm.defaults
        parsed: dict[str, Settings] = {"algorithm": settings}
        has = {"memory": "memory" in defaults, "net": "net" in defaults, "critic_net": algorithm.has_critic}
        for key in has:
            if block.get(key) and not has[key]:
                raise SpecError(f"{settings.name} has no {key}. Remove this block.", key)
        if block.get("bonus") and (algorithm.offline or not has["memory"]):
            raise SpecError(f"{settings.name} does not explore by its rewards. Remove this key.", "bonus")
        if has["memory"]:
            with under("memory"):
                parsed["memory"] = MEMORIES.parse(_over(defaults["memory"], block.get("memory") or {}, MEMORIES))
            memory = MEMORIES.find(cast(MemorySettings, parsed["memory"]).name)
            if (
                memory.relabels_goals
                and "num_step_returns" in type(settings).model_fields.keys() - settings.model_fields_set
            ):
                parsed["algorithm"] = settings.replace(num_step_returns=1)
            if memory.keeps_sequences and has["net"]:
                defaults = defaults | {"net": defaults["net"] | {"type": "RecurrentNet"}}
        if has["net"]:
            parsed |= _parse_nets(defaults, block.get("net") or {}, block.get("critic_net") or {})
        return block | dict.fromkeys(has) | parsed | {"name": block.get("name") or settings.name}

    @model_validator(mode="wrap")
    @classmethod
    def _blocks_fit(cls, block: Any, validate: Any) -> Self:
        agent = validate(block)
        if isinstance(block, Mapping):
            agent._given = dict(block)
            if agent.init_pool and (agent.share_weights or agent.init_from or not agent.net):
                raise SpecError("needs nets, share_weights false, and no init_from", "init_pool")
            ALGORITHMS.find(agent.algorithm.name).check_settings(agent)
        return agent

    @property
    def as_written(self) -> dict[str, Any]:
        return self._given

    def given(self, path: str) -> bool:
        """Whether the block sets a key, such as `net.optim_spec.lr`."""
        if pydash.has(self._given, path):
            return True
        outer = pydash.get(self._given, path.rpartition(".")[0])  # which may stand for its whole block
        return "." in path and outer is not None and not isinstance(outer, Mapping)

    @staticmethod
    def suits_convolutions(states: Sequence[StateCodec]) -> bool:
        return all(any(output_size(part, NATURE_LAYERS) for part in codec.parts) for codec in states)

    def resolved(self, states: Sequence[StateCodec]) -> Self:
        """A copy with only its schedules left open. `states` has each task's."""
        agent, chosen = self, self.given("net.type") or self.given("net.hid_layers")
        if self.net and self.net.type == "MLPNet" and not chosen and self.suits_convolutions(states):
            agent = self.parse(self._given | {"net": (self._given.get("net") or {}) | {"type": "ConvNet"}})
            agent = agent.replace(seat_ids=self.seat_ids)
        parts = agent.nets
        for key, part in parts.items():
            if part.type == "MLPNet" and len(states) > 1 and self.share_weights and getattr(part, "hid_layers", None):
                parts[key] = NETS.parse(part.model_dump() | {"type": "HydraMLPNet"})
        gpu = gpu_for(agent.replace(**parts), len(states))
        for key, part in parts.items():
            if part.gpu == "auto" and wants_gpu(agent):  # a small net is on the CPU on every machine
                parts[key] = part = part.replace(gpu=gpu is not None)
            if part.precision == "auto":
                suited = hasattr(part, "conv_hid_layers") or ALGORITHMS.find(self.algorithm.name).dense_bfloat16
                low = suited and agent.is_heavy(part) and has_fast_bfloat16(gpu)
                parts[key] = part.replace(precision="bfloat16" if low else "float32")
        return agent.replace(**parts)

    def timed(self, max_frame: int) -> Self:
        """A copy whose schedules all have an end. The recorded spec leaves it open, so that it follows the budget."""
        return self.replace(
            **{key: block.timed(max_frame) for key, block in self if isinstance(block, ScheduledSettings)}
        )

    @property
    def offline(self) -> bool:
        return ALGORITHMS.find(self.algorithm.name).offline and not self.frozen

    @property
    def evolves(self) -> bool:
        return ALGORITHMS.find(self.algorithm.name).evolves and not self.frozen

    @property
    def learns(self) -> bool:
        return not self.frozen and ALGORITHMS.find(self.algorithm.name).learns()

    @property
    def episodic(self) -> bool:
        return self.memory is not None and MEMORIES.find(self.memory.name).whole_episodes

    def idle_keys(self) -> Iterator[str]:
        """The keys that were written, with other than their default values, but that the algorithm does not read."""
        yield from (f"algorithm.{key}" for key in self.algorithm.idle_keys())
        for role in ("net", "critic_net"):
            net, written = getattr(self, role), self._given.get(role)
            if net and isinstance(written, dict):
                required = {
                    key: getattr(net, key) for key, field in type(net).model_fields.items() if field.is_required()
                }
                plain = type(net).parse(required | {"update_type": net.update_type}).replace(update_type="replace")
                unread = written.keys() & ALGORITHMS.find(self.algorithm.name).idle_net_keys(net)
                yield from (f"{role}.{key}" for key in sorted(unread) if getattr(net, key) != getattr(plain, key))


def _parse_nets(defaults: Mapping[str, Any], net: Any, critic: Any) -> dict[str, NetSettings]:
    """`net` over the algorithm's defaults for its type, and `critic_net` over that."""
    for key, block in (("net", net), ("critic_net", critic)):
        if not isinstance(block, Mapping):
            raise SpecError(f"should be an object, got {show(block)}", key)
    implied = "ConvNet" if net.keys() & {"conv_hid_layers", "fc_hid_layers"} else "MLPNet"
    name = net.get("type", defaults["net"].get("type", implied))
    with under("net", "type"):
        for_images = defaults.get("ConvNet", {}) if issubclass(NETS.find(name), ConvNet) else {}
    base = {**defaults["net"], **for_images, **({"shared": False} if critic else {}), "type": name}
    with under("net"):
        net = _over(base, net, NETS)
        parsed = {"net": NETS.parse(net)}
    if critic or "critic_net" in defaults:
        # An optimiser, loss or scheduler that is named anew takes nothing from the actor's.
        anew = {key: base.get(key) for key, value in critic.items() if isinstance(value, Mapping) and "name" in value}
        with under("critic_net"):
            parsed["critic_net"] = NETS.parse(_over(net | anew | defaults.get("critic_net", {}), critic, NETS))
    return parsed


def _over(defaults: Mapping[str, Any], given: Any, registry: Any) -> Any:
    """A block laid over defaults, less those that the component it names has no key for."""
    if not isinstance(given, Mapping):
        return given
    name = given.get(registry.key, defaults[registry.key])
    with under(registry.key):
        fields = registry.find(name).Settings.model_fields
    return with_defaults({key: value for key, value in defaults.items() if key in fields} | {registry.key: name}, given)
