"""The base settings of an agent and of its parts. `settings.AgentSettings` adds what needs their classes."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Self

from pydantic import Field, SerializeAsAny

from slm_lab.agent.net.base import NETS, NetSettings
from slm_lab.agent.schedules import ScheduledSettings
from slm_lab.agent.start import StartSettings
from slm_lab.spec.errors import under
from slm_lab.spec.settings import AS_LIST, Count, Fraction, Real, Settings

# Multiplications in one pass through a net, for a whole batch, from which bfloat16 and a second thread pay.
_HEAVY = 2**23


class AlgorithmSettings(ScheduledSettings):
    _fixed_keys: ClassVar[tuple[str, ...]] = ("name",)

    name: str
    """A built-in algorithm, or `package.module:Class`."""

    def idle_keys(self) -> Iterable[str]:
        """Keys that were set, but that other settings leave with no effect."""
        return ()

    def updates_per_frame(self, rows: int, episodic: bool) -> float | None:
        """Optimiser steps for each transition, with this many rows acting. None if the settings do not fix it."""
        return None

    def may_change(self, key: str) -> bool:
        """Whether a resumed run may give a key another value."""
        return key not in self._fixed_keys


class LearnerSettings(AlgorithmSettings):
    _fixed_keys = ("name", "num_step_returns", "centralized_critic", "normalize_v_targets", "alpha_init", "alpha_lr")

    gamma: Fraction = 0.99
    """The discount."""
    noise_color: Annotated[Real, Field(ge=0, le=2)] = 0.0
    """How exploration noise is correlated from step to step: 0 is white, 1 pink and 2 red."""


class MemorySettings(ScheduledSettings):
    name: str
    """A built-in memory, or `package.module:Class`."""


class AgentBlocks(Settings):
    name: str | None = None
    """A label for plots and messages. By default, the algorithm's name."""
    algorithm: AlgorithmSettings
    memory: SerializeAsAny[MemorySettings] | None = None
    """What it remembers. The algorithm has a default."""
    net: SerializeAsAny[NetSettings] | None = None
    """Its nets and their optimiser. The algorithm has a default."""
    critic_net: SerializeAsAny[NetSettings] | None = None
    """The keys in which a critic differs from `net`."""
    seats: Annotated[list[str], Field(min_length=1), AS_LIST] | None = None
    """Glob patterns over the names of a PettingZoo environment's agents, or of Unity's behaviours."""
    share_weights: bool = True
    """With false, each body has its own weights, optimiser state and experience."""
    init_pool: Count | None = None
    """Where bodies have their own weights: each life starts from one of this many sets. By default, from a new one."""
    init_from: StartSettings | None = None
    """A run whose weights to start from. What this block leaves out of `algorithm` and `net` is that run's."""
    frozen: bool = False
    """Act greedily, and never learn."""

    @property
    def nets(self) -> dict[str, NetSettings]:
        """Those of `net` and `critic_net` that it has, by their keys."""
        return {key: net for key, net in (("net", self.net), ("critic_net", self.critic_net)) if net}

    def net_of(self, critic: bool = False) -> NetSettings:
        """For an agent with nets: the settings of its actor, or of its critic."""
        assert self.net
        return (self.critic_net if critic else None) or self.net

    @property
    def memory_settings(self) -> MemorySettings:
        """For an agent with a memory."""
        assert self.memory
        return self.memory

    def for_task(self, index: int, count: int) -> Self:
        nets = {}
        for key, net in self.nets.items():
            with under(key):
                nets[key] = net.for_task(index, count)
        return self.replace(**nets)

    def is_heavy(self, net: NetSettings | None, bodies: int = 1) -> bool:
        """Whether an update of this net, for this many bodies at once, is bound by matrix products."""
        batch = getattr(self.algorithm, "minibatch_size", 0) or getattr(self.memory, "batch_size", 64)
        return net is not None and net.multiplications() * batch * bodies >= _HEAVY

    @property
    def has_heads(self) -> bool:
        return self.net is not None and NETS.find(self.net.type).has_heads

    @property
    def centralized(self) -> bool:
        return getattr(self.algorithm, "centralized_critic", False)
