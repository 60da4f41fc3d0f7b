"""What every kind of environment has in common."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PrivateAttr, field_validator, model_validator

from slm_lab.env.findings import Survey
from slm_lab.env.held_out import held_out_block
from slm_lab.env.info_keys import InfoKey, check_info_keys, column_names
from slm_lab.space.aeb_space import AEBSpace, StepSpace
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import Normalizing
from slm_lab.space.seating import Seating
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError, nearest, under
from slm_lab.spec.registry import Registry
from slm_lab.spec.settings import AS_LIST, Arguments, Count, Positive, Settings, either

# The lab may choose these for training's environment after the spec is read, and the held-out one must agree.
_FOLLOWING_KEYS = ("num_envs", "normalize_obs", "normalize_reward", "mask_sources", "scale_bytes")


class EnvSettings(Settings):
    """Keys that are not listed here go to the environment's constructor, unless they look like a misspelt one."""

    name: str = Field(min_length=1)
    """A registry id, `module:id` to import a module first, or `module:Class` or `module:factory`."""
    kind: str = "gymnasium"
    """gymnasium, pettingzoo, unity, ecology, or for offline learning with no live environment, dataset."""
    max_frame: Count | None = None
    """The budget, in steps of single copies, summed over all copies. It is required, unless `max_generation` is set."""
    max_generation: Count | None = None
    """For evolution, the budget in generations. The run ends with the generation that spends any of its budgets."""
    num_envs: Count = 1
    """Copies of the environment for each body. For evolution, any but 1 is how many episodes make a chunk."""
    max_t: Count | None = None
    """Steps after which an episode is truncated, in place of the environment's own limit."""
    clock_speed: Count = 1
    """With several environments: one of speed k steps k times for each step of one of speed 1."""
    normalize_obs: Annotated[Normalizing, either('true, false or "vectors"')] = False
    """Give the nets states scaled by their running mean and deviation, and clipped at ±10. `vectors` leaves images and
    one-hot choices as they are."""
    normalize_reward: bool = False
    """Learn from rewards divided by the running deviation of the discounted return, and clipped at ±10."""
    reward_scale: Annotated[Positive | Literal["sign"] | None, either('a positive number, "sign" or null')] = None
    """Learn from rewards times this number, or from their sign."""
    frame_op: Literal["stack", "concat"] | None = None
    """SLM Lab's two names for frame stacking. They are the same here, and `frame_op_len` alone is enough."""
    frame_op_len: Annotated[Count, Field(le=1024)] | None = None
    """How many of the latest observations make a state. By default 1, or 4 with `frame_op` or on Atari."""
    info_keys: Annotated[list[InfoKey], AS_LIST] = []
    """Numbers from `info` to log as columns. `is_success` is logged without being listed."""
    timeout: Positive | None = 60.0
    """Seconds after which a step or a reset counts as hung, and the run fails. With null, it waits for ever."""
    kwargs: Arguments = {}
    """Arguments for the constructor, verbatim."""
    eval: Arguments = {}
    """The keys in which evaluation's environment differs: `name`, `kwargs`, `wrappers`, `max_t` and `isolation`."""

    _held_out: Self | None = PrivateAttr(None)
    _survey: Survey | None = PrivateAttr(None)

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        others = {key: block.pop(key) for key in list(block) if key not in cls.model_fields}
        if not isinstance(block.get("eval", {}), dict):  # then it is the constructor's
            others["eval"] = block.pop("eval")
        kwargs = block.get("kwargs", {})
        if not others or not isinstance(kwargs, dict):
            return block
        for key in others:
            if meant := nearest(str(key), cls.model_fields.keys() - {"eval"}, cutoff=0.8):
                raise SpecError(
                    f'unknown key. Did you mean "{meant}"? If it is for the constructor, put it in kwargs.', key
                )
            if key in kwargs:
                raise SpecError("is given both here and in kwargs. Keep one.", key)
        return block | {"kwargs": kwargs | others}

    @field_validator("info_keys")
    @classmethod
    def _usable_as_columns(cls, keys: list[InfoKey]) -> list[InfoKey]:
        check_info_keys(keys)
        return keys

    @model_validator(mode="after")
    def _has_budget(self) -> Self:
        if not (self.max_frame or self.max_generation):
            raise SpecError("this key is required", "max_frame")
        return self

    @model_validator(mode="after")
    def _read_held_out(self) -> Self:
        if self.eval and self._held_out is None:
            with under("eval"):
                given = {key: getattr(self, key) for key in self.model_fields_set}
                self._held_out = self.parse(held_out_block(given, type(self).model_fields))
        return self

    @property
    def info_columns(self) -> list[str]:
        return column_names(self.info_keys)

    @property
    def held_out(self) -> Self | None:
        """The environment that `eval` describes, if it describes one."""
        if self._held_out is None:
            return None
        following = {key: getattr(self, key) for key in _FOLLOWING_KEYS if key in type(self).model_fields}
        return self._held_out.replace(**following)

    @property
    def survey(self) -> Survey:
        return self._survey or Survey()

    @property
    def was_surveyed(self) -> bool:
        return self._survey is not None

    def with_survey(self, survey: Survey) -> Self:
        settings = self.replace()
        settings._survey = survey
        return settings

    def for_evaluation(self) -> Self:
        return self.held_out or self

    def with_held_out(self, held_out: Self) -> Self:
        settings = self.replace()
        settings._held_out = held_out
        return settings

    @property
    def frame_budget(self) -> int:
        return self.max_frame or sys.maxsize

    @property
    def frames(self) -> int:
        return self.frame_op_len or (4 if self.frame_op else 1)

    @property
    def exclusive(self) -> bool:
        """Whether only one session at a time can have it."""
        return False

    def step_limit(self) -> int | None:
        """The most steps that an episode can have, if that is known."""
        return self.max_t


@dataclass(frozen=True)
class Purpose:
    """What an instance of an environment is for."""

    copies: int  # of each body
    seed: int  # for whatever a constructor draws from the global generators
    evaluation: bool = False  # a row plays one episode after each reset, and may then rest
    processes: int = 1  # the most that may step it, the caller's included
    render_mode: str | None = None  # of the first copy
    dev: bool = False  # someone is watching
    centralized: frozenset[int] = frozenset()  # the agents that are to be shown its global state
    trainer: "Env | None" = None  # for an evaluation during training, the instance that trains
    scoring: bool = False  # an evaluation of a generation's candidates: see `Env.deal`
    probing: bool = False  # it is played at random, to find out how it behaves
    waiting_processes: int = 1  # in place of `processes`, where its steps mostly wait and need no core
    hire: Callable[..., Any] | None = None  # gives an executor on a cluster, to step it there
    overlapped: bool = False  # the caller trains during each step, so copies are better stepped elsewhere


class Resumption(NamedTuple):
    """How an environment came back from a checkpoint. If that was not exact, `cause` says what stood in the way."""

    episodes_go_on: bool
    cause: str = ""


class Env:
    """An environment with all its copies. It reads and writes the dense rows of its `groups`."""

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    has_seats: ClassVar[bool] = False  # whether its bodies share its copies, each in a seat
    whole_games: ClassVar[bool] = False  # whether in an evaluation it plays until no row is due, and all that counts
    has_episodes: ClassVar[bool] = True  # whether it can be reset, and played for some episodes
    watched: ClassVar[bool] = True  # whether the session enforces its `timeout`
    most_evaluation_copies: ClassVar[int] = 16
    fps: float = 30  # of its pictures
    lasting: ClassVar[bool] = True  # whether an instance serves every evaluation, or each builds and closes its own
    open_seats = False  # whether seats may appear that it does not have yet
    disturbed = False  # set by an evaluation that has borrowed it, so that its open episodes are lost
    on_cluster = False  # whether it steps on a cluster that its purpose has let it hire
    at_once = 1  # how many episodes of a generation it best plays side by side. With 1, it cannot play more.
    stepping: str  # how the copies are stepped, in words

    def __init__(self, settings: Any, e: int, seating: Seating, purpose: Purpose) -> None:
        self.settings, self.e, self.seating, self.purpose = settings, e, seating, purpose
        self.clock = Clock(settings.frame_budget, settings.clock_speed, copies=purpose.copies)
        self.groups: list[Group] = []
        self._aeb_space: AEBSpace | None = None

    def join(self, aeb_space: AEBSpace) -> None:
        self._aeb_space, self.step_e = aeb_space, aeb_space.step.for_env(self.e)
        for group in self.groups:
            group.env = self

    def add_group(self, group: Group) -> None:
        """Add bodies, at the start or during any reset or step."""
        self.groups.append(group)
        group.env = self
        if self._aeb_space:
            self._aeb_space.add(group)

    @property
    def spent(self) -> bool:
        """Whether it is done for good."""
        return self.clock.spent

    def locate(self) -> str:
        return f"environment {self.e} ({self.settings.name}), frame {self.clock.frame}"

    def space_reset(self, seed: int) -> DataSpace:
        """Start an episode in every row, and return the states."""
        raise NotImplementedError

    def deal(self, seeds: Sequence[int]) -> None:
        """In scoring, before a reset: the first rows are to play one episode each, from these seeds. The others rest.

        An environment that plays one episode at a time can go by the seed of the reset.
        """

    def begin_step(self) -> None:
        """Let any copies in other processes start on their actions. `space_step` then waits for them."""

    def space_step(self, action_e: DataSpace) -> StepSpace:
        """Apply the actions of the due rows, advance the clock, and reset the rows whose episode is over."""
        raise NotImplementedError

    def render(self) -> np.ndarray | None:
        """A picture of the first copy, if the purpose asked for one and the environment can draw it."""
        return None

    def close(self) -> None:
        """Release processes and windows."""

    def lend(self) -> Any:
        """Its only copy, for an evaluation to take a turn on. It is None where evaluations have copies of their own."""
        return None

    def lending(self) -> AbstractContextManager[None]:
        """A context in which the copy that it lends is without the changes that callbacks have made."""
        return nullcontext()

    def carried(self) -> list[Any]:
        """What each copy would carry into its next episode, for `take_carried` of an instance like this one."""
        return []

    def take_carried(self, carried: list[Any]) -> None:
        """Before a reset, give each copy what the one in its place had."""

    def set_attr(self, name: str, encoded: str) -> None:
        """Set an attribute of every copy, to what `encode_attribute` has made."""
        raise RunError(f"{self.settings.name} has no copies in Python that train, and so no attribute to set")

    def get_state(self) -> dict[str, Any]:
        """All that `set_state` needs. The rows and the clock are saved elsewhere."""
        return {}

    def set_state(self, state: dict[str, Any]) -> Resumption:
        """In place of a first reset: add the groups that it had, and bring its open episodes back if it can."""
        return Resumption(False, "its state cannot be saved")


ENV_KINDS = Registry(
    "environment kind",
    Env,
    {
        "dataset": "slm_lab.env.recorded.env:DatasetEnv",
        "ecology": "slm_lab.env.ecology.env:EcologyEnv",
        "gymnasium": "slm_lab.env.gymnasium.env:GymnasiumEnv",
        "pettingzoo": "slm_lab.env.pettingzoo.env:PettingZooEnv",
        "unity": "slm_lab.env.unity.env:UnityEnv",
    },
    key="kind",
)
