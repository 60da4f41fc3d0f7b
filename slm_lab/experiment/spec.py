"""The assembled spec."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from slm_lab.agent.settings import AgentSettings
from slm_lab.env.base import ENV_KINDS, EnvSettings
from slm_lab.experiment.meta import MetaSettings
from slm_lab.space.layout import AEB, BodySettings
from slm_lab.spec.errors import SpecError, from_source, under
from slm_lab.spec.files import read_spec
from slm_lab.spec.overrides import apply_overrides, fill_variables
from slm_lab.spec.settings import Settings


def _parse_env(block: Any) -> Any:
    return ENV_KINDS.parse({"kind": "gymnasium", **block} if isinstance(block, Mapping) else block)


_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Spec(Settings):
    """One experiment, as a frozen value."""

    agent: Annotated[list[AgentSettings], Field(min_length=1), _AS_LIST]
    """An agent, or a list of them."""
    env: Annotated[
        list[Annotated[SerializeAsAny[EnvSettings], BeforeValidator(_parse_env)]], Field(min_length=1), _AS_LIST
    ]
    """An environment, or a list of them."""
    body: BodySettings = BodySettings()
    """Where the agents have bodies."""
    meta: MetaSettings = MetaSettings()
    """Seeds, logging, evaluation and compute."""

    _name: str = PrivateAttr("spec")
    _source: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name

    @property
    def source(self) -> str:
        """The file and the spec in it, for messages."""
        return self._source

    @model_validator(mode="after")
    def _has_bodies(self) -> Self:
        self.bodies()
        return self

    def bodies(self) -> list[AEB]:
        with under("body"):
            return self.body.resolve(len(self.agent), len(self.env))

    def to_json(self) -> dict[str, Any]:
        """The spec as a file would hold it. A lone agent or environment is an object, not a list."""
        blocks = self.model_dump(mode="json")
        return blocks | {key: blocks[key][0] for key in ("agent", "env") if len(blocks[key]) == 1}

    def explaining(self) -> AbstractContextManager[None]:
        """A context in which a SpecError names this spec's file, and its keys as the user would."""
        return _explaining(self.source, {"agent": self.agent, "env": self.env})


@contextmanager
def _explaining(source: str, blocks: Mapping[str, Any]) -> Iterator[None]:
    lone = [(key, 0) for key in ("agent", "env") if not isinstance(blocks.get(key), list) or len(blocks[key]) == 1]
    try:
        with from_source(source):
            yield
    except SpecError as error:
        error.problems = [((path[0], *path[2:]) if path[:2] in lone else path, text) for path, text in error.problems]
        raise


def load_spec(
    file: str | Path,
    name: str,
    overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
) -> Spec:
    """Read and validate one spec of a file. `overrides` and `variables` are the command line's --set and --var."""
    with from_source(str(file)):
        blocks = read_spec(file, name)
    source = f"{file}, spec {name}"
    with from_source(source):
        blocks = fill_variables(blocks, variables or {})
        blocks = apply_overrides(blocks, overrides.items() if isinstance(overrides, Mapping) else overrides)
    with _explaining(source, blocks):
        spec = Spec.parse(blocks)
    spec._name, spec._source = name, source
    return spec
