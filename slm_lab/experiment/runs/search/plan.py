"""From a spec with a `search` block to the specs of its trials."""

import logging
import math
from collections.abc import Mapping
from contextlib import closing
from itertools import product
from typing import Any

from slm_lab.compute.hardware import has_cpp_compiler
from slm_lab.env.base import EnvSettings
from slm_lab.env.habitat import SCORE
from slm_lab.experiment.assembly.resolve import repays_compiling, resolve
from slm_lab.experiment.assembly.spec import Spec, make_spec, require_spec
from slm_lab.experiment.runs.footprint import Footprint
from slm_lab.experiment.runs.search.space import MAX_TRIALS, Parameter, grid_size, read_parameters
from slm_lab.experiment.session.parts import Starts, read_starts, with_seed
from slm_lab.experiment.session.session import BaseSession
from slm_lab.space.logs import EVAL_COLUMNS, SUCCESS, TRAIN_COLUMNS
from slm_lab.spec.errors import SpecError, from_source, nearest, show, under
from slm_lab.spec.overrides import apply_overrides, fill_variables
from slm_lab.spec.values import encode

log = logging.getLogger(__name__)

# Keys that are inputs of a compiled step, or that it never sees. Trials that differ only in these share its code.
_SHARING = (
    "lr",
    "clip_grad_val",
    "update_frequency",
    "polyak_coef",
    "init_fn",
    "max_size",
    "max_frame",
    "reward_scale",
)
_SHAPING = ("name", "minibatch_size", "action_policy")
_FRESH_SESSIONS = 5


class Plan:
    """Checks a search before it starts. `blocks` is its spec, with what all trials must agree on filled in.

    An environment is never chosen. Each setting of the `choices` has a trial in each of the `environments`, in turn.
    """

    def __init__(self, spec: Spec) -> None:
        require_spec(spec)
        self.name, self._source = spec.name, spec.source
        self.blocks = apply_overrides(spec.written, [("meta.seed", with_seed(spec).meta.seed), *_latest_runs(spec)])
        with from_source(spec.source):
            self.parameters = read_parameters(self.blocks)
            _require_few(grid_size(self.parameters))
            _check_objective(spec)
            with under("meta"):
                spec.meta.require_evaluations_for("pruner")
        self._tried: list[tuple[dict[str, Any], EnvSettings]] = []  # the example's environments, before and after
        self.env_parameters: list[Parameter] = []
        example = self._example(spans=spec.meta.format > 1)
        self.choices = [parameter for parameter in self.parameters if parameter not in self.env_parameters]
        pure_grid = all(parameter.sampler == "grid_search" for parameter in self.choices)
        self.settings = grid_size(self.choices) * (1 if pure_grid else spec.meta.max_trial)
        self.trials = self.settings * math.prod(len(parameter.arguments) for parameter in self.env_parameters)
        with from_source(spec.source):
            _require_few(self.trials)
        cells = product(*(parameter.arguments for parameter in self.env_parameters))
        self.environments = [dict(zip(self.env_parameters, values, strict=True)) for values in cells]
        with closing(BaseSession(example)) as session:
            self._tried = [
                (given.to_plain(), tried) for given, tried in zip(example.env, session.spec.env, strict=True)
            ]
            self.example, self._groups = session.spec, session.aeb_space.groups
            self.footprint = Footprint.of(session)
        pinned: dict[str, Any] = {"meta.threads": self.example.meta.threads, "meta.format": spec.meta.format}
        sharing = self.trials * spec.meta.max_session / self._builds()
        repays = repays_compiling(self.example, self._groups, sharing)
        if spec.meta.compile == "auto" and repays and has_cpp_compiler():
            pinned["meta.compile"] = True
        meta = self.example.meta
        if self.env_parameters and pure_grid and "leaders" not in spec.meta.model_fields_set:
            pinned["meta.leaders"], meta = 0, meta.replace(leaders=0)  # every cell of a table has the same seeds
        if self.env_parameters and meta.pruner:
            log.warning("meta.pruner has no effect here, since a setting is judged on all environments together.")
            meta = meta.replace(pruner=None)
        self.blocks, self.meta = apply_overrides(self.blocks, pinned.items()), meta
        fresh = meta.leader_sessions or max(meta.max_session, _FRESH_SESSIONS)
        self.fresh_sessions = range(meta.max_session, meta.max_session + fresh)  # the leaders', by index
        self.sessions = max(self.trials * meta.max_session, meta.leaders * fresh * len(self.environments))

    def recorded(self) -> dict[str, Any]:
        return encode(self.blocks)

    def trials_of(self, setting: int) -> range:
        return range(setting * len(self.environments), (setting + 1) * len(self.environments))

    def environment_of(self, trial: int) -> dict[Parameter, Any]:
        return self.environments[trial % len(self.environments)]

    def with_environments_open(self, values: Mapping[Parameter, Any]) -> dict[str, Any]:
        """The blocks of a search that runs one setting in every environment."""
        overrides, variables = _split(values)
        search = {f"{axis.name}__grid_search": axis.arguments for axis in self.env_parameters if not axis.is_variable}
        blocks = apply_overrides(self.blocks | {"search": search}, overrides)
        return encode(fill_variables(blocks, variables, strict=False))

    def spec(self, values: Mapping[Parameter, Any]) -> Spec:
        overrides, variables = _split(values)
        blocks = {key: block for key, block in self.blocks.items() if key != "search"}
        spec = make_spec(blocks, self.name, self._source, overrides, variables)
        # An environment that is the example's own need not be tried again.
        return spec.replace(
            env=[next((tried for given, tried in self._tried if env.to_plain() == given), env) for env in spec.env]
        )

    def starts(self, spec: Spec) -> Starts:
        """The weights that a trial's agents start from. They are read here: a worker may not have this disk."""
        with spec.explaining():
            return read_starts(resolve(spec, self._groups) if any(agent.init_from for agent in spec.agent) else spec)

    def _example(self, spans: bool) -> Spec:
        """A valid trial's spec. A key with no valid value is refused, and other faults are left to their trials.

        If the search `spans` environments, it finds on the way which parameters are `env_parameters`.
        """
        values: dict[Parameter, Any] = {}
        if not self.parameters:
            log.warning("The search block is empty, so there is one trial.")
            return self.spec(values)
        for parameter in self.parameters:
            errors, scored_in = [], []
            for value in reversed(parameter.examples()):
                try:
                    example = self.spec(values | {parameter: value})
                    valid = value
                    scored_in.append([env.for_evaluation() for env in example.env])
                except SpecError as error:
                    errors.append(error)
            if len(errors) == len(parameter.examples()):
                raise errors[-1]
            if errors:
                log.warning("Some trials will fail: %s", " ".join(str(errors[-1]).split()))
            values[parameter] = valid
            if spans and _changes_environment(parameter, scored_in):
                self.env_parameters.append(parameter)
        return example

    def _builds(self) -> float:
        """Roughly how many different sets of compiled steps the trials need."""
        counts = []
        for parameter in self.parameters:
            path = parameter.name.split(".")
            shares = path[-1] in _SHARING or "kwargs" in path or ("algorithm" in path and path[-1] not in _SHAPING)
            counts.append(1 if shares else parameter.count())
        return min(math.prod(counts), self.trials)


def _split(values: Mapping[Parameter, Any]) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    """Into overrides and variables."""
    overrides = [(parameter.name, value) for parameter, value in values.items() if not parameter.is_variable]
    return overrides, {parameter.name: value for parameter, value in values.items() if parameter.is_variable}


def _require_few(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise SpecError(f"gives {trials:,} trials, over the limit of {MAX_TRIALS:,}", "search")


def _changes_environment(parameter: Parameter, scored_in: list[list[EnvSettings]]) -> bool:
    """Whether its values have trials scored in different environments. A searched argument is still a choice."""
    names = {repr([env.name for env in envs]) for envs in scored_in}
    arguments = {repr([encode(env.kwargs) for env in envs]) for envs in scored_in}
    if len(names) == 1 and len(arguments) > 1 and not parameter.is_variable:
        log.warning(
            "%s changes the environment in which trials are scored, so the easiest may win. To score all in one, give "
            "it in env.eval. To compare across them, list it in spec_params.",
            parameter.name,
        )
    return len(names) > 1 or (len(arguments) > 1 and parameter.is_variable)


def _latest_runs(spec: Spec) -> list[tuple[str, Any]]:
    """Overrides that name the run which `init_from: latest` means now. Soon it would be the search itself."""
    written = spec.written["agent"]
    return [
        (f"agent.{a}.init_from", agent.init_from.model_dump())
        for a, (agent, block) in enumerate(
            zip(spec.agent, written if isinstance(written, list) else [written], strict=True)
        )
        if agent.init_from and "latest" in (given := block["init_from"], isinstance(given, Mapping) and given["run"])
    ]


def _check_objective(spec: Spec) -> None:
    objective = spec.meta.objective
    if objective.agent is None and len(spec.agent) > 1:
        raise SpecError('with several agents, say whose result counts, as in {"agent": 0}', "meta", "objective")
    for key, entries in (("agent", spec.agent), ("env", spec.env)):
        if (getattr(objective, key) or 0) >= len(entries):
            raise SpecError(f"the spec has no {key} {getattr(objective, key)}", "meta", "objective", key)
    known = {"eval_return", SCORE, SUCCESS, *EVAL_COLUMNS, *TRAIN_COLUMNS}
    known |= {name for env in spec.env for name in env.info_columns}
    # An algorithm's own columns are known only once it trains.
    if objective.key not in known and (meant := nearest(objective.key, known, cutoff=0.8)):
        raise SpecError(f"there is no column {show(objective.key)}. Did you mean {show(meant)}?", "meta", "objective")
