"""Turning the classes, functions and instances that a program passes into names that a spec can hold."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium

from slm_lab.spec.errors import SpecError, show
from slm_lab.spec.given import GIVEN


class Naming:
    """Gives objects names. `objects` maps a name to its object, for each object that cannot be imported."""

    def __init__(self, objects: Mapping[str, Any] | None = None) -> None:
        self.objects = dict(objects or {})

    def reference(self, value: Any, fallback: str) -> str:
        """The object's `module:name`, which the command line can use too, or else a new name kept in `objects`."""
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", fallback)
        if module and getattr(sys.modules.get(module), name, None) is value:
            return f"{module}:{name}"
        reference = f"{GIVEN}:{name if name.isidentifier() else fallback}"
        while self.objects.setdefault(reference, value) is not value:
            reference += "_"
        return reference

    def env_block(self, env: Any, fallback: str = "env") -> dict[str, Any]:
        if isinstance(env, Mapping):
            return {**env, **self.env_block(env["name"], fallback)} if "name" in env else dict(env)
        if isinstance(env, str):
            return {"name": env}
        if is_instance(env):
            label = type(getattr(env, "unwrapped", env)).__name__
            return {"name": self.reference(maker_of(env), label), "isolation": "machine"} | _kind_of(type(env))
        if not callable(env):
            forms = "an id, a class, a function that makes one, an instance, or an env block"
            raise SpecError(f"{fallback} should be {forms}, got {show(env)}")
        label = getattr(env.func, "__name__", fallback) if isinstance(env, partial) else fallback
        return {"name": self.reference(env, label)} | (_kind_of(env) if isinstance(env, type) else {})

    def agent_block(self, algorithm: Any) -> dict[str, Any]:
        block = algorithm if isinstance(algorithm, Mapping) else {"name": algorithm}
        agent = self.with_names(dict(block) if "algorithm" in block else {"algorithm": dict(block)})
        return agent | ({"algorithm": {"name": agent["algorithm"]}} if isinstance(agent["algorithm"], str) else {})

    def callbacks(self, callbacks: Any) -> list[Any]:
        listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        return [
            self.with_names(entry) if isinstance(entry, str | Mapping) else self.reference(entry, type(entry).__name__)
            for entry in listed
        ]

    def search_block(self, search: Mapping[str, Any]) -> dict[str, Any]:
        """The block, with a name in place of each class or function that it lists as a value to try."""
        return {
            key: [self.reference(value, "env") if callable(value) else value for value in values]
            if isinstance(values, list | tuple)
            else values
            for key, values in search.items()
        }

    def with_names(self, value: Any, functions_too: bool = False) -> Any:
        """A copy of a block with each class replaced by its name. Arguments in `kwargs` stay as they are."""
        if isinstance(value, Mapping):
            return {
                key: item if key == "kwargs" else self.with_names(item, key == "function")
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.with_names(item, functions_too) for item in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        is_named = isinstance(value, type) or (functions_too and callable(value))
        return self.reference(value, "function") if is_named else value

    def overrides(self, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
        """The overrides, with names in place of classes and functions, and folders in place of runs."""
        return {
            path: self.with_names(value, True)
            if path.startswith(("agent", "meta")) or path.endswith("wrappers")
            else value
            for path, value in (overrides or {}).items()
        }


def is_instance(env: Any) -> bool:
    return not isinstance(env, type) and all(hasattr(env, method) for method in ("reset", "step"))


def maker_of(env: Any) -> Any:
    """A callable that makes the environment. An instance is wrapped so that the lab cannot close it."""
    if not is_instance(env):
        return env
    lent = env
    for kind, wrapper in _wrappers().items():
        if isinstance(env, kind):
            lent = type("Lent", (wrapper,), {"close": lambda _, **__: None})(env)
    return lambda: lent


def _wrappers() -> dict[type, type]:
    wrappers: dict[type, type] = {
        gymnasium.Env: gymnasium.Wrapper,
        gymnasium.vector.VectorEnv: gymnasium.vector.VectorWrapper,
    }
    if "pettingzoo" in sys.modules:
        from pettingzoo import AECEnv, ParallelEnv
        from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

        wrappers |= {AECEnv: BaseWrapper, ParallelEnv: BaseParallelWrapper}
    return wrappers


def _kind_of(kind: type) -> dict[str, str]:
    is_game = any(ancestor.__module__.startswith("pettingzoo.") for ancestor in kind.__mro__)
    return {"kind": "pettingzoo"} if is_game else {}
