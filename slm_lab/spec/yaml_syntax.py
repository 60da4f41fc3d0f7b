"""From a YAML spec's text to its values.

PyYAML follows YAML 1.1, which reads `1e5` as text, `010` as 8 and `12:30` as 750. Plain values are read here as
people mean them.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from slm_lab.spec.errors import SpecError
from slm_lab.spec.syntax import MAX_DEPTH, TOO_DEEP

MAX_VALUES = 1_000_000  # once aliases are written out
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*(_\d+)*)")
_REAL = re.compile(r"[-+]?((0|[1-9]\d*(_\d+)*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_UNBOUNDED = re.compile(r"[-+]?\.(inf|nan)", re.I)
_TYPES = {f"tag:yaml.org,2002:{kind.__name__}": kind for kind in (float, int, bool)}
_PLAIN, _TEXT = "plain", "tag:yaml.org,2002:str"

MakeObject = Callable[[Iterable[tuple[str, Any]]], Any]


class _Composer(yaml.SafeLoader):
    """Leaves each plain value to `_scalar`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)


def parse_yaml(text: str, make_object: MakeObject) -> Any:
    """`make_object` gets each mapping's keys and values, with any repeats."""
    try:
        root = yaml.compose(text, _Composer)
    except RecursionError:
        raise SpecError(f"the file {TOO_DEEP}") from None
    except yaml.YAMLError as error:
        raise SpecError(f"not valid YAML: {_explain(error, text)}") from None
    if root is None:
        raise SpecError("not valid YAML: the file is empty")
    return _Builder(make_object).build(root, 0)


class _Builder:
    def __init__(self, make_object: MakeObject) -> None:
        self._make_object, self._count = make_object, 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._visit(depth)
        if isinstance(node, yaml.ScalarNode) and (kind := _TYPES.get(node.tag)):
            if not isinstance(value := _scalar(node.value), int | float) or (kind is not float and value % 1):
                raise _problem(node, f"has {node.value}, which is no {kind.__name__}")
            return kind(value)
        if node.tag not in (_PLAIN, _TEXT, "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
            raise _problem(node, f"has the tag {node.tag}, and a spec takes none but !!str, !!float, !!int and !!bool")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._make_object((key, self.build(value, depth + 1)) for key, value in self._pairs(node, depth))
        return _scalar(node.value) if node.tag == _PLAIN else node.value

    def _pairs(self, node: yaml.Node, depth: int) -> list[tuple[str, yaml.Node]]:
        """A mapping's own, after those that it merges with `<<` and does not override."""
        self._visit(depth)
        if not isinstance(node, yaml.MappingNode):
            raise _problem(node, "is merged with <<, but is no mapping")
        merged: dict[str, yaml.Node] = {}
        written = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem(key, "has a key that is no text")
            if (key.tag, key.value) != (_PLAIN, "<<"):
                written.append((key.value, value))
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = dict(self._pairs(source, depth + 1)) | merged
        self._count += len(merged)
        overridden = {key for key, _ in written}
        return [*(pair for pair in merged.items() if pair[0] not in overridden), *written]

    def _visit(self, depth: int) -> None:
        self._count += 1
        if depth > 2 * MAX_DEPTH:
            raise SpecError(f"the file {TOO_DEEP}. Does an alias stand inside its own anchor?")
        if self._count > MAX_VALUES:
            raise SpecError(f"with its aliases written out, the file is over the limit of {MAX_VALUES:,} values")


def _scalar(text: str) -> Any:
    if text == "None":
        return None
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _UNBOUNDED.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _REAL.fullmatch(text) else text


def _problem(node: yaml.Node, text: str) -> SpecError:
    return SpecError(f"line {node.start_mark.line + 1} {text}")


def _explain(error: yaml.YAMLError, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return str(error).partition("\n")[0]
    mark = error.problem_mark
    line = [*text.splitlines(), ""][mark.line]
    advice = "Check its indentation, and that a space follows each colon."
    if "\t" in line:
        advice = "It has a tab. YAML takes only spaces."
    elif "${" in line:
        advice = 'Inside brackets, a variable needs quotes, as in "${env}".'
    elif "alias" in str(error.problem):
        advice = "An anchor (&name) must come before its alias (*name)."
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem} in `{line.strip()[:80]}`. {advice}"
