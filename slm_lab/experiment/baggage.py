"""What a spec names that exists only in this process, such as the classes of a script or a notebook."""

import sys
from collections.abc import Iterator
from typing import Any

import gymnasium


class Baggage:
    """Goes with a job, so that a worker finds the same names."""

    def __init__(self, blocks: dict[str, Any]) -> None:
        names = set(_strings(blocks))
        # What is named with any other module, a worker registers by importing that.
        ids = {name.removeprefix("__main__:") for name in names}
        self._gymnasium = {
            key: own for key, own in _picked(gymnasium.registry, ids).items() if "ale_py" not in str(own.entry_point)
        }
        zoo, zoo_ids = sys.modules.get("pettingzoo"), ids | {key.replace("_v", "-v") for key in ids}
        self._pettingzoo = {
            registry: _picked(getattr(zoo, registry), {key for key in zoo_ids if not key.startswith("mpe/")})
            for registry in (("aec_registry", "parallel_registry") if zoo else ())
        }
        for entries in (self._gymnasium, *self._pettingzoo.values()):
            names.update(_strings([vars(entry) for entry in entries.values()]))  # an entry point can be a name too
        main = vars(sys.modules["__main__"])
        self._main = {name: main[name] for name in main if f"__main__:{name}" in names}

    def unpack(self) -> None:
        vars(sys.modules["__main__"]).update(self._main)
        gymnasium.registry.update(self._gymnasium)
        for registry, entries in self._pettingzoo.items():
            if entries:
                import pettingzoo

                getattr(pettingzoo, registry).update(entries)


def _picked(registry: dict[str, Any], ids: set[str]) -> dict[str, Any]:
    return {key: registry[key] for key in ids & registry.keys()}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
