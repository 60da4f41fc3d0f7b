"""What a spec names that exists only in this process, such as the classes of a script or a notebook."""

import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

from slm_lab.spec.credentials import named_strings
from slm_lab.spec.given import give_for_good, given_objects

STOCK_PACKAGES = ("gymnasium", "ale_py", "pettingzoo", "mpe2", "slm_lab")


def package_of(code: Any) -> str:
    """The top package of a class, a function or an entry point's `module:name`."""
    module = code if isinstance(code, str) else str(getattr(code, "__module__", ""))
    return module.partition(":")[0].partition(".")[0]


class WorkerRegistrations:
    """Goes with a job, so that a worker finds the names that these blocks of a spec have."""

    def __init__(self, blocks: dict[str, Any]) -> None:
        names = set(_strings(blocks))
        # What is named with any other module, a worker registers by importing that.
        ids = {name.removeprefix("__main__:") for name in names}
        self._gymnasium = {
            key: entry for key, entry in _picked(gymnasium.registry, ids).items() if not _is_atari(entry.entry_point)
        }
        pettingzoo = sys.modules.get("pettingzoo")
        self._pettingzoo = {
            registry: _picked(getattr(pettingzoo, registry), {key for key in ids if not key.startswith("mpe/")})
            for registry in (("aec_registry", "parallel_registry") if pettingzoo else ())
        }
        for entries in (self._gymnasium, *self._pettingzoo.values()):  # an entry point can be a name too
            names.update(_strings([[entry.entry_point, entry.kwargs] for entry in entries.values()]))
        names.update(_strings([entry.vector_entry_point for entry in self._gymnasium.values()]))
        names |= {name.replace("__main__.", "__main__:") for name in names}
        main = vars(sys.modules["__main__"])
        self._main = {name: main[name] for name in main if f"__main__:{name}" in names}
        self._given = {name: value for name, value in given_objects().items() if name in names}

    def install(self) -> None:
        give_for_good(self._given)
        vars(sys.modules["__main__"]).update(self._main)
        gymnasium.registry.update(self._gymnasium)
        for registry, entries in self._pettingzoo.items():
            if entries:
                import pettingzoo

                getattr(pettingzoo, registry).update(entries)


def _is_atari(entry_point: Any) -> bool:
    return package_of(entry_point) == "ale_py"


def _picked(registry: dict[str, Any], ids: set[str]) -> dict[str, Any]:
    return {key: registry[key] for key in ids & registry.keys()}


def _strings(value: Any) -> Iterator[str]:
    return (text for _, text in named_strings(value))
