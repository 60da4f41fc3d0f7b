"""The assembled spec."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from slm_lab.agent.recipes import Choice
from slm_lab.agent.settings import AgentSettings
from slm_lab.agent.start import StartSettings
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.env.base import ENV_KINDS, EnvSettings
from slm_lab.env.held_out import held_out_block
from slm_lab.experiment.assembly.formats import upgrade_spec
from slm_lab.experiment.assembly.meta import MetaSettings
from slm_lab.experiment.assembly.vocabulary import Translation
from slm_lab.space.layout import BodySettings
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import Key, SpecError, from_source, show, under
from slm_lab.spec.files import pick_spec, read_spec_file
from slm_lab.spec.overrides import apply_overrides, fill_first_params, fill_variables, quote_text, unquote_text
from slm_lab.spec.registry import import_record_modules
from slm_lab.spec.settings import AS_LIST, Settings
from slm_lab.spec.syntax import check_depth
from slm_lab.spec.values import decode
from slm_lab.storage.saved_run import SavedRun


def _parse_env(block: Any) -> Any:
    if not isinstance(block, Mapping | Settings):
        raise SpecError(f'should be an object such as {{"name": "CartPole-v1", "max_frame": 1e5}}, got {show(block)}')
    return ENV_KINDS.parse({"kind": "gymnasium", **block} if isinstance(block, Mapping) else block)


def _has_whole_net(agent: dict[str, Any]) -> bool:
    net = agent.get("net", {})
    return "algorithm" in agent and (not isinstance(net, Mapping) or {"type", "precision"} <= net.keys())


class Spec(Settings):
    """One experiment, as a frozen value."""

    agent: Annotated[list[AgentSettings], Field(min_length=1), AS_LIST]
    """An agent, or a list of them."""
    env: Annotated[
        list[Annotated[SerializeAsAny[EnvSettings], BeforeValidator(_parse_env)]], Field(min_length=1), AS_LIST
    ]
    """An environment, or a list of them."""
    body: BodySettings = BodySettings()
    """Where the agents have bodies."""
    meta: MetaSettings = MetaSettings()
    """Seeds, logging, evaluation and compute."""
    search: dict[str, Any] = {}
    """What the `search` mode varies: `key__sampler` leaves, nested or dotted."""
    extract: ExtractSettings = ExtractSettings()
    """How the `extract` mode plays and records."""

    _name: str = PrivateAttr("spec")
    _source: str = PrivateAttr("")
    _idle: list[tuple[Key, ...]] = PrivateAttr([])
    _written: dict[str, Any] = PrivateAttr({})
    _params: dict[str, Any] = PrivateAttr({})
    _choices: dict[tuple[Key, ...], Choice] = PrivateAttr({})

    @property
    def name(self) -> str:
        return self._name

    @property
    def source(self) -> str:
        """The file and the spec in it, for messages."""
        return self._source

    @property
    def written(self) -> dict[str, Any]:
        """The blocks as they were given, with any `spec_params` still open. A search makes its trials from them."""
        return self._written

    @property
    def first_params(self) -> dict[str, Any]:
        """The value that each of `spec_params` has outside a search."""
        return self._params

    @property
    def idle_keys(self) -> list[tuple[Key, ...]]:
        """The paths of keys that were accepted from SLM Lab's vocabulary, but have no effect."""
        return self._idle

    @property
    def choices(self) -> dict[tuple[Key, ...], Choice]:
        """The values that were chosen for its task, and why, by the paths of their keys."""
        return self._choices

    def with_choices(self, choices: Mapping[tuple[Key, ...], Choice]) -> Self:
        spec = self.replace()
        spec._choices = self._choices | dict(choices)
        return spec

    @property
    def asks_for_gpu(self) -> bool:
        """Of a resolved spec, in which `auto` has been decided."""
        return any(agent.net and agent.net.gpu is True for agent in self.agent)

    @model_validator(mode="wrap")
    @classmethod
    def _translated(cls, blocks: Any, validate: Any) -> Self:
        if not isinstance(blocks, Mapping):
            return validate(blocks)
        import_record_modules(dict(blocks))
        translation = Translation(decode(unquote_text(dict(blocks))))
        agents, envs = ([block for _, block in translation.entries(key)] for key in ("agent", "env"))
        upgrade_spec(translation.blocks.get("meta"), agents, envs)
        for a, agent in translation.entries("agent"):
            # A recorded spec has the whole net, and so opens when the other run is gone.
            if agent.get("init_from") is not None and not _has_whole_net(agent):
                with under("agent", a, "init_from"):
                    agent |= StartSettings.parse(agent["init_from"]).fill(agent, a)
        spec = validate(translation.blocks)
        spec._idle, spec._written = translation.idle, dict(blocks)
        spec.seatings()
        return spec

    def spell(self, path: tuple[Key, ...]) -> str:
        """A key path as --set takes it."""
        return ".".join(map(str, _shortened(path, {"agent": self.agent, "env": self.env})))

    def seatings(self) -> list[Seating]:
        """Who is in each environment."""
        with under("body"):
            counts = self.body.counts(len(self.agent), len(self.env))
        present: list[dict[int, int | None]] = [{} for _ in self.env]
        for (a, e), count in counts.items():
            present[e][a] = count
        return [
            Seating(here, {a: self.agent[a].seats for a in here}, {a: self.agent[a].told_seats for a in here})
            for here in present
        ]

    def to_json(self, listed: bool = False) -> dict[str, Any]:
        """The spec as a file would hold it. Unless `listed`, a lone agent or environment is an object."""
        unused = {key for key in ("search", "extract") if not self.changed(key)}
        blocks = quote_text(self.to_plain(exclude=unused))
        return blocks | {key: blocks[key][0] for key in ("agent", "env") if len(blocks[key]) == 1 and not listed}

    def explaining(self) -> AbstractContextManager[None]:
        """A context in which a SpecError names this spec's file, and its keys as the user would."""
        return _explaining(self.source, {"agent": self.agent, "env": self.env})


def _shortened(path: tuple[Key, ...], blocks: Mapping[str, Any]) -> tuple[Key, ...]:
    """A key path without the index of a lone agent or environment."""
    lone = [(key, 0) for key in ("agent", "env") if not isinstance(blocks.get(key), list) or len(blocks[key]) == 1]
    return (path[0], *path[2:]) if path[:2] in lone else path


@contextmanager
def _explaining(source: str, blocks: Mapping[str, Any]) -> Iterator[None]:
    try:
        with from_source(source):
            yield
    except SpecError as error:
        shortened = [(_shortened(path, blocks), text) for path, text in error.problems]
        # Advice to --set a name must pick the same environment.
        error.problems = [
            (path, text.replace("--set env.name", f"--set {'.'.join(map(str, path))}")) for path, text in shortened
        ]
        raise


def require_spec(given: object) -> None:
    if not isinstance(given, Spec):
        raise TypeError(f"expected a Spec, got {show(given)}. Use make_spec(a_dict), or load_spec(file, name).")


def load_spec(
    file: str | Path,
    name: str,
    overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
) -> Spec:
    """Read and validate one spec of a file. `overrides` and `variables` are the command line's --set and --var.

    With `trust`, the runs that its agents start from may name code of their own.
    """
    with from_source(str(file)):
        blocks = pick_spec(read_spec_file(file), name)
        if trust:
            blocks, overrides = apply_overrides(blocks, dict(overrides).items()), ()
            _trust_starts(blocks.get("agent"))
    return make_spec(blocks, name, f"{file}, spec {name}", overrides, variables or {})


def _trust_starts(agents: Any) -> None:
    for agent in agents if isinstance(agents, list) else [agents]:
        if isinstance(agent, dict) and (start := agent.get("init_from")):
            agent["init_from"] = (start if isinstance(start, dict) else {"run": start}) | {"trust": True}


def load_run_spec(
    run: SavedRun, trial: int | None = None, overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()
) -> Spec:
    """The spec that a run has recorded: its own, or that of one trial."""
    return make_spec(*_recorded(run, trial, trains=True), overrides)


def load_playback_spec(
    run: SavedRun,
    trial: int,
    overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    held_out: bool = True,
    lacking: Mapping[str, Any] | None = None,
) -> Spec:
    """A trial's spec for playing its policies, without its callbacks.

    With `held_out`, each environment is evaluation's, and an override of one of its keys wins over its `eval`.
    `lacking` gives again the values of keys that the recorded spec could not hold.
    """
    (blocks, name, source), changes = _recorded(run, trial, trains=False), dict(overrides)
    if any(re.fullmatch(r"env\.(\d+\.)?(name|max_t|eval|eval\.(name|max_t))", path) for path in changes):
        changes = {"meta.eval_max_t": None} | changes  # the recorded one was the earlier environment's limit
    with from_source(source):
        of_eval = [path for path in changes if held_out and re.match(r"env\.(\d+\.)?eval(\.|$)", path)]
        blocks = apply_overrides(blocks, [*(lacking or {}).items(), *((path, changes.pop(path)) for path in of_eval)])
        envs = blocks.get("env")
        blocks["env"] = envs = envs if isinstance(envs, list) else [envs]
        for e, env in enumerate(envs):
            if held_out and isinstance(env, dict) and isinstance(env.get("eval"), dict) and env["eval"]:
                with under("env", "eval"):
                    envs[e] = held_out_block(env, ENV_KINDS.find(env.get("kind", "gymnasium")).Settings.model_fields)
    return make_spec(blocks, name, source, changes)


def _recorded(run: SavedRun, trial: int | None, trains: bool) -> tuple[dict[str, Any], str, str]:
    """The blocks, the name and the source of a recorded spec."""
    file = run.path / "spec.json" if trial is None else run.spec_file(trial)
    name, blocks = run.spec_blocks(file, trains)
    if isinstance(meta := blocks.setdefault("meta", {}), dict):
        meta.setdefault("format", 1)  # which did not have this key
    return blocks, name, f"{file}, spec {name}"


def make_spec(
    blocks: dict[str, Any],
    name: str = "spec",
    source: str = "",
    overrides: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
) -> Spec:
    """Validate a spec's blocks. `name` names its runs, and `source` tells messages where the blocks come from.

    Without `variables`, a `${NAME}` among an environment's arguments is text like any other.
    """
    with from_source(source):
        blocks = apply_overrides(blocks, overrides.items() if isinstance(overrides, Mapping) else overrides)
        check_depth(blocks)
        written = fill_variables(blocks, variables or {}, strict=variables is not None)
        blocks, chosen = fill_first_params(written)
    with _explaining(source, blocks):
        spec = Spec.parse(blocks)
    spec._name, spec._source, spec._written, spec._params = name, source, written, chosen
    return spec
