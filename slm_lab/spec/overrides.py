"""`--var` and `--set`: changes to a spec before it is validated."""

import logging
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import json5
import pydash

from slm_lab.spec.errors import Key, SpecError, show

log = logging.getLogger(__name__)

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_TEXT = "$text"  # the tag of a string in which nothing is to be filled


def parse_value(text: str) -> Any:
    """JSON if the text is JSON, else the text itself."""
    try:
        return json5.loads(text, allow_duplicate_keys=False)
    except (ValueError, RecursionError):
        return text


def _is_quoted(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and isinstance(value.get(_TEXT), str)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the dicts and lists in a value, with `change` applied to all else, and to quoted text."""
    if type(value) is dict and not _is_quoted(value):
        return {key: _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if type(value) is list else change(value)


def quote_text(value: Any) -> Any:
    """Mark each string that only looks as if it had a variable, so that it is never filled."""
    return _mapped(value, lambda leaf: {_TEXT: leaf} if isinstance(leaf, str) and _VARIABLE.search(leaf) else leaf)


def unquote_text(value: Any) -> Any:
    return _mapped(value, lambda leaf: leaf[_TEXT] if _is_quoted(leaf) else leaf)


def split_assignments(assignments: Iterable[str], option: str) -> list[tuple[str, str]]:
    """The two sides of each `NAME=VALUE`."""
    pairs = []
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise SpecError(f"{option} takes NAME=VALUE, got {show(assignment)}")
        pairs.append((name.strip(), value))
    return pairs


def fill_variables(spec: dict[str, Any], variables: Mapping[str, Any], strict: bool = True) -> dict[str, Any]:
    """Fill each `${NAME}`. One that is a whole value may become a number, a list or an object.

    One that is not among the `variables` must be in the spec's `spec_params`, and is left open. Unless it is
    `strict`, any other is taken as text where it stands in an environment's block.
    """
    used = set()
    offered = {name: values for name, values in spec_params(spec).items() if name not in variables}

    def look_up(name: str, path: tuple[Key, ...]) -> Any:
        if name in offered:
            return f"${{{name}}}"
        if name not in variables:
            raise SpecError(f"${{{name}}} has no value. Give it one with --var {name}=VALUE.", *path)
        used.add(name)
        return variables[name]

    def fill(value: Any, path: tuple[Key, ...]) -> Any:
        if type(value) is dict and not _is_quoted(value):
            return {key: fill(item, (*path, key)) for key, item in value.items()}
        if type(value) is list:
            return [fill(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        names = set(_VARIABLE.findall(value))
        if not strict and path[0] == "env" and not names & offered.keys():
            return quote_text(value)
        if whole := _VARIABLE.fullmatch(value):
            given = look_up(whole[1], path)
            result = parse_value(given) if isinstance(given, str) else given
        else:
            result = _VARIABLE.sub(lambda found: str(look_up(found[1], path)), value)
        return result if names & offered.keys() else quote_text(result)

    filled = fill({key: block for key, block in spec.items() if key != "spec_params"}, ())
    for name in variables.keys() - used:
        log.warning("--var %s has no effect: the spec has no ${%s}.", name, name)
    return filled | ({"spec_params": offered} if offered else {})


def spec_params(spec: Mapping[str, Any]) -> dict[str, list[Any]]:
    offered = spec.get("spec_params") or {}
    if not isinstance(offered, dict) or not all(isinstance(values, list) and values for values in offered.values()):
        raise SpecError("should give each variable a list of values", "spec_params")
    return offered


def fill_first_params(spec: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The spec with each of its `spec_params` at its first value, and those values."""
    first = {name: values[0] for name, values in spec_params(spec).items()}
    return fill_variables(spec, first) if first else spec, first


def apply_overrides(spec: dict[str, Any], overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A copy of the spec with each dotted path set to its value, in order."""
    spec = _mapped(spec, lambda leaf: leaf)
    for path, value in overrides:
        keys = path.split(".")
        if keys[0] in ("agent", "env") and len(keys) > 1:
            keys = _address_entry(spec, keys)
            keys = _into_kwargs(spec, keys)
        steps: list[Hashable] = []
        for depth in range(len(keys)):
            found = pydash.get(spec, steps) if steps else spec
            if found is None or (found is True and keys[0] == "agent" and steps[-1] == "league"):  # its shorthand
                pydash.set_(spec, steps, {})
            steps.append(_key_into(pydash.get(spec, steps) if steps else spec, keys, depth))
        pydash.set_(spec, steps, _mapped(value, lambda leaf: leaf))
    return spec


def _address_entry(spec: dict[str, Any], keys: list[str]) -> list[str]:
    """Make `env.x` and `env.0.x` both reach the only environment or agent, be it in a list or not."""
    top, entries, indexed = keys[0], spec.get(keys[0]), keys[1].isdecimal()
    if indexed and not isinstance(entries, list):
        spec[top] = [entries or {}]
    if indexed or not isinstance(entries, list):
        return keys
    if len(entries) != 1:
        example = ".".join([top, "0", *keys[1:]])
        raise SpecError(f"--set {'.'.join(keys)}: {top} has {len(entries)} entries. Pick one, as in {example}.")
    return [top, "0", *keys[1:]]


def _into_kwargs(spec: dict[str, Any], keys: list[str]) -> list[str]:
    """A constructor's argument may stand beside the lab's keys or in `kwargs`. Set it where it already is."""
    depth = 2 if isinstance(spec.get(keys[0]), list) else 1
    entry = pydash.get(spec, ".".join(keys[:depth]))
    if keys[0] != "env" or not isinstance(entry, dict) or len(keys) <= depth or keys[depth] in entry:
        return keys
    is_argument = isinstance(entry.get("kwargs"), dict) and keys[depth] in entry["kwargs"]
    return [*keys[:depth], "kwargs", *keys[depth:]] if is_argument else keys


def _key_into(block: Any, keys: list[str], depth: int) -> Key:
    key, parent = keys[depth], ".".join(keys[:depth])
    if isinstance(block, dict):
        return key
    if isinstance(block, list) and key.isdecimal() and int(key) < len(block):
        return int(key)
    found = f"a list of {len(block)}, counted from 0" if isinstance(block, list) else show(block)
    raise SpecError(f"--set {'.'.join(keys)}: {parent} is {found}, and has no {show(key)}")
