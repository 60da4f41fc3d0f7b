"""Keeping credentials out of what is shared: reading them from environment variables, and masking any in a spec."""

import os
import re
from collections.abc import Iterator
from typing import Any

from slm_lab.spec.errors import Key, SpecError

MASKED = "***"
_VARIABLE = re.compile(r"\$\{env:(\w+)\}")
_WORDS = (
    r"(api|access|private|licen[cs]e)_?key|secret|token|pass(word|wd|phrase)|pwd|credentials?|auth|authorization|cookie"
)
_SECRET_NAME = re.compile(rf"(^|_)({_WORDS})(_?(key|id|value))?$")
_KEY_NAME = re.compile(r"(^|_)(key|licen[cs]e)$")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{10,}")  # what a key looks like, and a column's name does not
# In each, the group named `secret` is one, wherever the text stands.
_IN_TEXT = [
    re.compile(pattern, re.I)
    for pattern in (
        r"://[^/\s:@]*:(?P<secret>[^/\s]+)@",
        rf"(?<![a-z])(?:{_WORDS}|key|sig|signature)=(?P<secret>[^&;\s]+)".replace("_?", "[_-]?"),
        r"\b(?:bearer|basic) (?P<secret>[\w.+/=-]{8,})",
        r"\b(?P<secret>(?:[spr]k[-_]|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-|AKIA|AIza|eyJ)(?=[\w.-]*\d)[\w.-]{10,})",
    )
]


def with_variables(value: Any, *path: Key) -> Any:
    """A copy of some arguments, with each `${env:NAME}` replaced by that environment variable."""
    if type(value) is dict:
        return {key: with_variables(item, *path, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_variables(item, *path, index) for index, item in enumerate(value))
    if not isinstance(value, str):
        return value
    for name in _VARIABLE.findall(value):
        if name not in os.environ:
            raise SpecError(f"needs the environment variable {name}, which is not set", *path)
    return _VARIABLE.sub(lambda found: os.environ[found[1]], value)


def reads_variables(value: Any) -> bool:
    return any(_VARIABLE.search(text) for _, text in named_strings(value))


def named_strings(value: Any, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], str]]:
    """Each string in some dicts and lists, with the keys that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_strings(item, (*path, key))


def find_credentials(blocks: Any) -> list[str]:
    """The texts in a spec that look like credentials, and the values of the variables that it reads; longest first."""
    found, before = set(), ""
    for path, text in named_strings(blocks):
        found |= {
            os.environ.get(name, "") for name in _VARIABLE.findall(text) if _is_secret(name, os.environ.get(name, ""))
        }
        # A searched key is dotted and names its sampler, and on a command line the name is the word before.
        key = next((key for key in reversed(path) if isinstance(key, str) and not key.startswith("$")), "")
        names = [key.partition("__")[0].rpartition(".")[2], *([before] if before.startswith("-") else [])]
        before = text
        if _VARIABLE.search(text):
            continue
        found |= {text for name in names if _is_secret(name, text)}
        found |= {match["secret"] for pattern in _IN_TEXT for match in pattern.finditer(text)}
    return sorted((text for text in found if len(text) >= 4 and "${" not in text), key=len, reverse=True)


def _is_secret(name: str, text: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower()
    return bool(_SECRET_NAME.search(name) or (_KEY_NAME.search(name) and _OPAQUE.fullmatch(text)))


def masked(value: Any, credentials: list[str]) -> Any:
    """A copy of some text, dicts and lists without these credentials."""
    if not credentials:
        return value
    if isinstance(value, dict):
        return {key: masked(item, credentials) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, credentials) for item in value]
    if isinstance(value, str):
        for credential in credentials:
            value = value.replace(credential, MASKED)
    return value
