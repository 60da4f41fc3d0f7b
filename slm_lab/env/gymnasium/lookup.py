"""From an environment's name to what builds it."""

import json
import re
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from slm_lab.spec.errors import SpecError, nearest, show
from slm_lab.spec.registry import import_object, import_user_module

_VERSION = re.compile(r"-v(\d+)$")


def find_env(name: str) -> EnvSpec | Callable[..., Any]:
    """The registry entry, class or factory that a spec's `env.name` means."""
    module_name, _, key = name.rpartition(":")
    if module_name:
        module = import_user_module(module_name)
        if key.isidentifier() and (hasattr(module, key) or key not in gymnasium.registry):
            maker = import_object(name)
            if not callable(maker):
                raise SpecError(f"{name} is neither a class nor a function")
            return maker
    if key in gymnasium.registry:
        return gymnasium.registry[key]
    versions = [known for known in gymnasium.registry if _VERSION.sub("", known) == _VERSION.sub("", key)]
    if versions:
        latest = name.removesuffix(key) + max(versions, key=lambda known: gymnasium.registry[known].version or 0)
        raise SpecError(f"Gymnasium has no {show(key)}. Use its current version, with --set env.name={latest}")
    meant = nearest(key, gymnasium.registry)
    advice = f"Did you mean {json.dumps(meant)}?" if meant else "For your own, write module:id or module:Class."
    raise SpecError(f"unknown environment {show(name)}. {advice}")
