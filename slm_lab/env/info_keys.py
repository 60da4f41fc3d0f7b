"""The entries of `env.info_keys`: which numbers of `info` are logged, and how an episode's are reduced to one."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import model_serializer

from slm_lab.space.logs import check_column_name
from slm_lab.spec.errors import under
from slm_lab.spec.settings import Settings
from slm_lab.storage.files import printable


class InfoKey(Settings):
    """A key alone, or an object."""

    key: str
    """A key of `info`, or a dotted path into its dicts, such as `costs.holding`."""
    reduce: Literal["last", "sum", "mean", "max"] = "last"
    """How the values that an episode's steps give become one. Only `last` counts the value at its reset too."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"key": value} if isinstance(value, str) else value

    @model_serializer
    def _shortest_form(self) -> str | dict[str, str]:
        return self.key if self.reduce == "last" else {"key": self.key, "reduce": self.reduce}


def column_names(entries: Sequence[InfoKey]) -> list[str]:
    """A key that is listed with several reductions has a column for each, such as `cost_max`."""
    counts = Counter(entry.key for entry in entries)
    return [
        printable(entry.key if counts[entry.key] == 1 or entry.reduce == "last" else f"{entry.key}_{entry.reduce}")
        for entry in entries
    ]


def check_info_keys(entries: Sequence[InfoKey]) -> None:
    names = column_names(entries)
    for index, name in enumerate(names):
        with under(index):
            check_column_name(name, names[:index])
