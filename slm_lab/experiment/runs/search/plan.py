"""From a spec with a `search` block to the specs of its trials."""

import logging
import math
from collections.abc import Mapping
from contextlib import closing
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
from slm_lab.space.logs import EVAL_COLUMNS, TRAIN_COLUMNS
from slm_lab.spec.errors import SpecError, from_source, nearest, show
from slm_lab.spec.overrides import apply_overrides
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
    """Checks a search before it starts. `blocks` is its spec, with what all trials must agree on filled in."""

    def __init__(self, spec: Spec) -> None:
        require_spec(spec)
        self.name, self._source = spec.name, spec.source
        self.blocks = apply_overrides(spec.written, [("meta.seed", with_seed(spec).meta.seed), *_latest_runs(spec)])
        with from_source(spec.source):
            self.parameters = read_parameters(self.blocks)
            pure_grid = all(parameter.sampler == "grid_search" for parameter in self.parameters)
            self.trials = grid_size(self.parameters) * (1 if pure_grid else spec.meta.max_trial)
            if self.trials > MAX_TRIALS:
                raise SpecError(f"gives {self.trials:,} trials, over the limit of {MAX_TRIALS:,}", "search")
            _check_objective(spec)
        self._tried: list[tuple[dict[str, Any], EnvSettings]] = []  # the example's environments, before and after
        example = self._example()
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
        self.blocks = apply_overrides(self.blocks, pinned.items())
        self.meta = meta = self.example.meta
        fresh = meta.leader_sessions or max(meta.max_session, _FRESH_SESSIONS)
        self.fresh_sessions = range(meta.max_session, meta.max_session + fresh)  # the leaders', by index
        self.sessions = max(self.trials * meta.max_session, meta.leaders * fresh)  # the most that could run at once

    def recorded(self) -> dict[str, Any]:
        return encode(self.blocks)

    def spec(self, values: Mapping[Parameter, Any]) -> Spec:
        overrides = [(parameter.name, value) for parameter, value in values.items() if not parameter.is_variable]
        variables = {parameter.name: value for parameter, value in values.items() if parameter.is_variable}
        blocks = {key: block for key, block in self.blocks.items() if key != "search"}
        spec = make_spec(blocks, self.name, self._source, overrides, variables)
        # An environment that is the example's own need not be tried again.
        return spec.replace(
            env=[next((tried for given, tried in self._tried if env.to_plain() == given), env) for env in spec.env]
        )

    def starts(self, spec: Spec) -> Starts:
        """The weights that a trial's agents start from. They are read here: a worker may not have this disk."""
        if not any(agent.init_from for agent in spec.agent):
            return {}
        with spec.explaining():
            return read_starts(resolve(spec, self._groups))

    def _example(self) -> Spec:
        """A valid trial's spec. A key with no valid value is refused, and other faults are left to their trials."""
        values: dict[Parameter, Any] = {}
        for parameter in self.parameters:
            errors = []
            for value in reversed(parameter.examples()):
                try:
                    example = self.spec(values | {parameter: value})
                    valid = value
                except SpecError as error:
                    errors.append(error)
            if len(errors) == len(parameter.examples()):
                raise errors[-1]
            if errors:
                log.warning("Some trials will fail: %s", " ".join(str(errors[-1]).split()))
            values[parameter] = valid
        return example

    def _builds(self) -> float:
        """Roughly how many different sets of compiled steps the trials need."""
        counts = []
        for parameter in self.parameters:
            path = parameter.name.split(".")
            shares = path[-1] in _SHARING or "kwargs" in path or ("algorithm" in path and path[-1] not in _SHAPING)
            counts.append(1 if shares else parameter.count())
        return min(math.prod(counts), self.trials)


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
    known = {"eval_return", SCORE, *EVAL_COLUMNS, *TRAIN_COLUMNS, *(key for env in spec.env for key in env.info_keys)}
    # An algorithm's own columns are known only once it trains.
    if objective.key not in known and (meant := nearest(objective.key, known, cutoff=0.8)):
        raise SpecError(f"there is no column {show(objective.key)}. Did you mean {show(meant)}?", "meta", "objective")
