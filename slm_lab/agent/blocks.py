"""The base settings of an agent and of its parts. `settings.AgentSettings` adds what needs their classes."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny

from slm_lab.agent.net.base import NETS, NetSettings, Widths
from slm_lab.agent.schedules import Schedule, ScheduledSettings
from slm_lab.agent.start import StartSettings
from slm_lab.spec.errors import under
from slm_lab.spec.settings import AS_LIST, Count, Fraction, NonNegative, Positive, Real, Settings, either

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
    _fixed_keys: ClassVar[tuple[str, ...]] = (
        "name",
        "num_step_returns",
        "centralized_critic",
        "normalize_v_targets",
        "alpha_init",
        "alpha_lr",
    )

    gamma: Fraction = 0.99
    """The discount."""
    noise_color: Annotated[Real, Field(ge=0, le=2)] = 0.0
    """How exploration noise is correlated from step to step: 0 is white, 1 pink and 2 red."""


class MemorySettings(ScheduledSettings):
    name: str
    """A built-in memory, or `package.module:Class`."""


class LeagueSettings(Settings):
    size: Annotated[Count, Field(le=1000)] = 32
    """The most earlier selves in the pool. Once it is full, they are thinned evenly over the run."""
    interval: Count | None = None
    """Frames between two of them, or generations where the budget counts those. By default, as many
    as fill the pool by the end of the budget."""
    self_play: Fraction = 0.35
    """The share of games that it plays against itself as it is now. An evolving agent plays none."""
    focus: NonNegative = 2.0
    """A member is drawn in proportion to (1 − the agent's win rate against it) to this power. 0 draws evenly."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {} if value is True else value


class BonusSettings(ScheduledSettings):
    """The name alone, or an object. The bonus is added to rewards as they are learned from, and never to a score."""

    name: Literal["RND"] = "RND"
    """Random network distillation."""
    coef_spec: Schedule = Schedule(start_val=0.05, end_val=0.0, end_fraction=0.6)
    """The bonus's deviation, in the units of the rewards that are learned from."""
    hid_layers: Widths = [64]
    """The hidden layers of the random net. The predictor has one more."""
    features: Annotated[Count, Field(le=32_768)] = 64
    """The outputs of both nets."""
    lr: Positive = 1e-3
    """The predictor's learning rate, with Adam."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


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
    bonus: BonusSettings | None = None
    """An exploration bonus for states that are new: `"RND"`, or a block."""
    seats: Annotated[list[str], Field(min_length=1), AS_LIST] | None = None
    """Glob patterns over the names of a PettingZoo environment's agents, or of Unity's behaviours."""
    share_weights: bool = True
    """With false, each body has its own weights, optimiser state and experience."""
    seat_ids: Annotated[list[str] | Literal["auto"], either('a list of seats, or "auto"')] = "auto"
    """Seats whose observations get a one-hot entry that says which of these they are. `auto` is all of the agent's,
    where they share weights and two of them are seen to get the same observation."""
    league: Annotated[LeagueSettings | None, BeforeValidator(lambda given: None if given is False else given)] = None
    """`true`, or a block: in a game, train against a pool of the agent's earlier selves."""
    init_pool: Count | None = None
    """Where bodies have their own weights: each life starts from one of this many sets. By default, from a new one."""
    init_from: StartSettings | None = None
    """A run whose weights to start from. What this block leaves out of `algorithm` and `net` is that run's."""
    frozen: bool = False
    """Never explore or learn. It acts as in an evaluation."""

    @property
    def nets(self) -> dict[str, NetSettings]:
        """Those of `net` and `critic_net` that it has, by their keys."""
        return {key: net for key, net in (("net", self.net), ("critic_net", self.critic_net)) if net}

    def net_of(self, critic: bool = False) -> NetSettings:
        """For an agent with nets: the settings of its actor, or of its critic."""
        assert self.net
        return (self.critic_net if critic else None) or self.net

    @property
    def told_seats(self) -> list[str]:
        return [] if isinstance(self.seat_ids, str) else self.seat_ids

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
