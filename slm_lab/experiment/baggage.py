"""What a spec names that exists only in this process, such as the classes of a script or a notebook."""

import sys
from collections.abc import Iterator
from typing import Any

import gymnasium


class Baggage:
    """Goes with a job, so that a worker finds the same names."""

    def __init__(self, blocks: dict[str, Any]) -> None:
        names = set(_strings(blocks))
        main, zoo = vars(sys.modules["__main__"]), sys.modules.get("pettingzoo")
        self._main = {name: main[name] for name in main if f"__main__:{name}" in names}
        ids = {name.rpartition(":")[2] for name in names}
        self._gymnasium = {key: gymnasium.registry[key] for key in ids & gymnasium.registry.keys()}
        self._pettingzoo = {
            registry: {
                key: entry for key, entry in getattr(zoo, registry).items() if key in ids and entry.namespace != "mpe"
            }
            for registry in (("aec_registry", "parallel_registry") if zoo else ())
        }

    def unpack(self) -> None:
        vars(sys.modules["__main__"]).update(self._main)
        gymnasium.registry.update(
            {key: own for key, own in self._gymnasium.items() if "ale_py" not in str(own.entry_point)}
        )
        for registry, entries in self._pettingzoo.items():
            if entries:
                import pettingzoo

                getattr(pettingzoo, registry).update(entries)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
