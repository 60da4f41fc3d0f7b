"""From a spec's text to its values: JSON, with JSON5's liberties and bare `${NAME}`s."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import json5

from slm_lab.spec.errors import Key, SpecError

MAX_DEPTH = 32
TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels"

_TOKEN = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?)|//[^\n\r\u2028\u2029]*|/\*.*?(?:\*/|\Z)|(?P<variable>\$\{(?:env:)?\w+\})""",
    re.S,
)
# A backslash that starts none of JSON's escapes. JSON5 would drop it without a word, and so change a path.
_STRAY_BACKSLASH = re.compile(r"""(?<!\\)(?:\\\\)*\\(?![\\"'/bfnrt\n]|u[0-9a-fA-F]{4})""")
_POSITION = re.compile(r"<string>:(\d+) (.*) at column (\d+)", re.S)
# What people write by habit, as it shows around the first character that cannot be read.
_ADVICE = {
    r"#": "A comment starts with //.",
    r"[“”„\u2018\u2019]": "Use straight quotes.",
    r"\b(True|False|None)\b": "Write true, false and null.",
    r"\d(_\d|,000)": "Write numbers with no separators, as in 100000 or 1e5.",
    r"```": "Remove the Markdown fence.",
}


def parse_text(text: str, make_object: Callable[[Iterable[tuple[str, Any]]], Any]) -> Any:
    """`make_object` gets each object's keys and values, with any repeats."""
    try:
        try:
            return json.loads(_TOKEN.sub(_uncommented, text), object_pairs_hook=make_object)  # hundreds of times faster
        except json.JSONDecodeError:
            return json5.loads(_TOKEN.sub(_checked, text), object_pairs_hook=make_object)
    except RecursionError:
        raise SpecError(f"the file {TOO_DEEP}") from None
    except SpecError:
        raise
    except ValueError as error:
        raise SpecError(f"not valid JSON: {_explain(str(error), text)}") from None


def check_depth(value: Any, *path: Key) -> None:
    if isinstance(value, dict | list):
        if len(path) >= MAX_DEPTH:
            raise SpecError(TOO_DEEP, *path[:4])
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_depth(item, *path, key)


def _uncommented(token: re.Match[str]) -> str:
    whole_comment = token[0].startswith("//") or (token[0].startswith("/*") and token[0][2:].endswith("*/"))
    return " " if whole_comment else _checked(token)


def _checked(token: re.Match[str]) -> str:
    """A string or a comment as it is, and a bare variable in quotes."""
    if token["string"] and _STRAY_BACKSLASH.search(token[0]):
        line = token.string.count("\n", 0, token.start()) + 1
        raise SpecError(f"not valid JSON: line {line} has a lone \\ in {token[0][:80]}. Write \\\\, or / in a path.")
    return f'"{token[0]}"' if token["variable"] else token[0]


def _explain(problem: str, text: str) -> str:
    """json5's message, with the text that it is about."""
    if not text.strip():
        return "the file is empty"
    if not (found := _POSITION.fullmatch(problem)):
        return problem
    number, column = int(found[1]), int(found[3])
    where = f"line {number}, column {column}"
    if "end of input" in found[2]:
        return f"{where}: the file ends before a bracket, a quote or a comment is closed"
    line = text.split("\n")[number - 1]
    near, shown = line[max(column - 4, 0) : column + 4], line[max(column - 40, 0) : column + 20].strip()
    advice = next((advice for habit, advice in _ADVICE.items() if re.search(habit, near)), None)
    return f"{where}: unexpected {found[2].removeprefix('Unexpected ')} in `{shown}`. " + (
        advice or "Is a comma, a quote or a bracket missing before it?"
    )
