"""The spec's `search` block and `spec_params`: what a search varies."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from slm_lab.spec.errors import Key, SpecError, show, suggest, under
from slm_lab.spec.overrides import spec_params
from slm_lab.spec.values import encode

log = logging.getLogger(__name__)

_FORMS = {
    "choice": "a list of values",
    "grid_search": "a list of values",
    "uniform": "[low, high]",
    "loguniform": "[low, high], both above 0",
    "randint": "[low, high], whole numbers of which high is left out",
    "qrandint": "[low, high, step], whole numbers with a multiple of step between the bounds",
    "normal": "[mean, deviation], with a deviation above 0",
}
_DEVIATIONS = 4  # how far from its mean a normal draw may lie
MAX_TRIALS = 100_000


@dataclass(frozen=True, eq=False)
class Parameter:
    """One thing that varies. Optuna knows it by `name`: a dotted path, or a variable's name."""

    name: str
    sampler: str
    arguments: list[Any]
    is_variable: bool = False

    @property
    def listed(self) -> bool:
        return self.sampler in ("choice", "grid_search")

    def distribution(self) -> BaseDistribution:
        if self.listed:
            return CategoricalDistribution([label(value) for value in self.arguments])
        low, high = self.arguments[:2]
        if self.sampler == "normal":
            return FloatDistribution(low - _DEVIATIONS * high, low + _DEVIATIONS * high)
        if self.sampler == "randint":
            return IntDistribution(int(low), int(high) - 1)
        if self.sampler == "qrandint":
            step = int(self.arguments[2])
            return IntDistribution(math.ceil(low / step) * step, math.floor(high / step) * step, step=step)
        return FloatDistribution(low, high, log=self.sampler == "loguniform")

    def value(self, drawn: Any) -> Any:
        """What goes into the spec, for what Optuna drew."""
        return next(argument for argument in self.arguments if label(argument) == drawn) if self.listed else drawn

    def examples(self) -> list[Any]:
        """Values to try the spec with: all that are listed, or the middle and the ends."""
        if self.listed:
            return self.arguments
        span: Any = self.distribution()
        return (
            [(span.low + span.high) / 2, span.low, span.high]
            if isinstance(span, FloatDistribution)
            else [span.low, span.high]
        )

    def normal_draw(self, rng: np.random.Generator) -> float:
        mean, deviation = self.arguments
        return float(mean + deviation * np.clip(rng.standard_normal(), -_DEVIATIONS, _DEVIATIONS))

    def count(self) -> float:
        """How many values it can take."""
        span: Any = self.distribution()
        return (
            len(self.arguments) if self.listed else (span.high - span.low) // span.step + 1 if span.step else math.inf
        )


def label(value: Any) -> Any:
    """A value as Optuna and the trial table hold it: a number or a string as it is, and all else as JSON."""
    return value if isinstance(value, int | float | str) and not isinstance(value, bool) else json.dumps(encode(value))


def read_parameters(blocks: dict[str, Any]) -> list[Parameter]:
    variables = spec_params(blocks)
    parameters = [_checked(Parameter(name, "grid_search", values, True)) for name, values in variables.items()]
    with under("search"):
        for path, sampler, arguments in _leaves(blocks.get("search") or {}, ()):
            lone = path[0] in ("agent", "env") and path[1:2] == ("0",) and not _is_several(blocks.get(path[0]))
            name = ".".join((path[0], *path[2:]) if lone else path)
            with under(f"{name}__{sampler}"):
                if name in (parameter.name for parameter in parameters):
                    raise SpecError("this key is searched twice")
                if path[0] == "meta":
                    raise SpecError(
                        "meta says how the search itself runs, and cannot vary. For seeds, use max_session."
                    )
                parameters.append(_checked(Parameter(name, sampler, arguments)))
    if not parameters and blocks.get("search") is None:
        example = '"search": {"agent.algorithm.gamma__uniform": [0.9, 0.999]}'
        raise SpecError(f"there is nothing to search. Add a block such as {example}.", "search")
    return parameters


def grid_size(parameters: list[Parameter]) -> int:
    return math.prod(len(parameter.arguments) for parameter in parameters if parameter.sampler == "grid_search")


def grid_cell(parameters: list[Parameter], number: int) -> dict[str, Any]:
    """The labels of a trial's cell. Trials go through the cells in order, again and again."""
    cell = {}
    for parameter in reversed([candidate for candidate in parameters if candidate.sampler == "grid_search"]):
        number, index = divmod(number, len(parameter.arguments))
        cell[parameter.name] = label(parameter.arguments[index])
    return cell


def _is_several(entries: Any) -> bool:
    return isinstance(entries, list) and len(entries) > 1


def _leaves(block: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    entries: list[tuple[Key, Any]] = list(block.items() if isinstance(block, dict) else enumerate(block))
    for key, value in entries:
        name, marked, sampler = str(key).rpartition("__")
        if marked:
            if sampler not in _FORMS:
                raise SpecError(f"unknown sampler {show(sampler)}. {suggest(sampler, _FORMS)}", *path, key)
            yield (*path, *name.split(".")), sampler, value
        elif isinstance(value, dict) or (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            yield from _leaves(value, (*path, *str(key).split(".")))
        else:
            raise SpecError(f"names no sampler. Write it as {key}__choice, {key}__uniform or the like.", *path, key)


def _checked(parameter: Parameter) -> Parameter:
    sampler, given = parameter.sampler, parameter.arguments
    wrong = SpecError(f"should be {_FORMS[sampler]}, got {show(given)}")
    if not isinstance(given, list) or not given:
        raise wrong
    if parameter.listed:
        distinct = list({label(value): value for value in given}.values())
        if len(distinct) < len(given):
            log.warning("%s lists a value twice, which counts once: %s", parameter.name, show(given))
        return replace(parameter, arguments=distinct)
    numbers = all(
        isinstance(item, int | float) and not isinstance(item, bool) and math.isfinite(item) for item in given
    )
    if (
        not numbers
        or len(given) != 2 + (sampler == "qrandint")
        or ("int" in sampler and any(item % 1 for item in given))
    ):
        raise wrong
    if sampler in ("normal", "qrandint") and given[-1] <= 0:
        raise wrong
    try:
        parameter.distribution()
    except ValueError:
        raise wrong from None
    return parameter
