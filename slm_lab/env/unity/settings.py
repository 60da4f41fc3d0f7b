"""The spec keys of a Unity environment."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from slm_lab.env.base import EnvSettings
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, NonNegative, Positive, Real, Settings, either

EDITOR, EDITOR_PORT = "Unity editor", 5004


class Sampler(Settings):
    """An environment parameter that the player draws afresh each time it reads it."""

    uniform: tuple[Real, Real] | None = None
    """The lowest and the highest value."""
    gaussian: tuple[Real, NonNegative] | None = None
    """The mean and the standard deviation."""

    @model_validator(mode="after")
    def _is_one_distribution(self) -> Self:
        if (self.uniform is None) == (self.gaussian is None) or (self.uniform and self.uniform[0] > self.uniform[1]):
            raise SpecError("needs either a gaussian or a rising uniform range")
        return self


Parameter = Annotated[Real | Sampler, either('a number, {"uniform": [low, high]} or {"gaussian": [mean, deviation]}')]


class UnitySettings(EnvSettings):
    """A Unity player has no constructor, so other keys are refused. Use `parameters` or `args`."""

    name: str = Field(EDITOR, min_length=1)
    """The path of a built player. Without one, the lab waits for the editor's Play button."""
    time_scale: Annotated[Positive, Field(le=100)] = 20.0
    """Seconds of game time to a real second. `dev` and `enjoy` use 1."""
    num_areas: Annotated[Count, Field(lt=2**31)] = 1
    """How many training areas a scene's TrainingAreaReplicator makes. The protocol cannot leave that to the scene."""
    graphics: bool = False
    """Let the player draw, which camera observations need. `dev` and `enjoy` always do."""
    parameters: dict[str, Parameter] = {}
    """Environment parameters: each a number, `{"uniform": [low, high]}` or `{"gaussian": [mean, deviation]}`."""
    args: list[str] = []
    """More arguments for the player's command line."""
    port: Annotated[Count, Field(le=65535)] = EDITOR_PORT
    """The port that the editor calls. A built player is given a free one."""
    group_rewards: bool = True
    """Add the reward of an agent's group to its own."""
    max_absence: Count | None = 10_000
    """Steps after which an agent that is not heard from counts as gone, and its episode as truncated."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        return block | {"name": EDITOR} if block.get("name") is None else block

    @field_validator("kwargs", "info_keys")
    @classmethod
    def _is_unused(cls, value: Any) -> Any:
        if value:
            raise SpecError("a Unity player has no constructor and no info. It takes parameters and args.")
        return value

    @model_validator(mode="after")
    def _suits_the_connection(self) -> Self:
        if self.exclusive and self.num_envs > 1:
            raise SpecError("there is only one editor. Build a player and give its path as name.", "num_envs")
        if self.exclusive and self.args:
            raise SpecError("the editor is not started by the lab, so it cannot be given arguments", "args")
        if not self.exclusive and self.port != EDITOR_PORT:
            raise SpecError("is only for the editor. Each built player is given a free port.", "port")
        if "--mlagents-port" in self.args:
            raise SpecError("cannot have --mlagents-port. Each player is given a free port.", "args")
        return self

    @property
    def exclusive(self) -> bool:
        return self.name == EDITOR
