"""From an environment's name to what builds it."""

import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from slm_lab.env.gymnasium.atari import looks_like_atari
from slm_lab.spec.errors import SpecError, nearest, show
from slm_lab.spec.given import given_objects
from slm_lab.spec.registry import import_object, import_user_module

ADD_KIND = 'Add "kind": "pettingzoo".'


def find_env(name: str) -> EnvSpec | Callable[..., Any]:
    """The registry entry, class or factory that a spec's `env.name` means."""
    module_name, _, key = name.rpartition(":")
    if name in given_objects():
        return given_objects()[name]
    if module_name:
        module = import_user_module(module_name)
        if key.isidentifier() and (hasattr(module, key) or key not in gymnasium.registry):
            maker = import_object(name)
            if not callable(maker):
                raise SpecError(f"{name} is neither a class nor a function")
            return maker
    if key not in gymnasium.registry and not _register_atari() and looks_like_atari(key):
        raise SpecError(f'{key} needs an extra: pip install ".[atari]"')
    if key in gymnasium.registry and not _is_tombstone(gymnasium.registry[key]):
        return gymnasium.registry[key]
    if key.split("/")[0] in ("mpe", "classic", "butterfly", "sisl", "atari"):
        raise SpecError(f"{key} looks like a PettingZoo id. {ADD_KIND}")
    if successor := _successor(key):
        fix = f"--set env.name={name.removesuffix(key)}{successor}"
        raise SpecError(f"Gymnasium no longer has {show(key)}, or never had. Use {fix}")
    meant = nearest(key, gymnasium.registry, cutoff=0.7)
    advice = f"Did you mean {show(meant)}?" if meant else "For your own, write module:id or module:Class."
    raise SpecError(f"unknown environment {show(name)}. {advice}")


def _register_atari() -> bool:
    with contextlib.suppress(ImportError):
        ale = importlib.import_module("ale_py").ALEInterface
        ale.setLoggerMode(importlib.import_module("ale_py").LoggerMode.Error)
        return True
    return False


def _is_tombstone(spec: EnvSpec) -> bool:
    """Gymnasium keeps some retired ids, with an entry point that only raises."""
    return getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"


def _successor(key: str) -> str | None:
    """The current id of the same task."""

    def task(known: str) -> str:
        return re.sub(r"-v\d+$", "", known)

    wanted = re.sub(r"^Roboschool|Flagrun(Harder)?$|(Py)?BulletEnv$", "", task(key)).replace(
        "Deterministic", "NoFrameskip"
    )
    versions = [spec for known, spec in gymnasium.registry.items() if task(known) == wanted and not _is_tombstone(spec)]
    if wanted != task(key).replace("Deterministic", "NoFrameskip"):  # MuJoCo has Roboschool's and PyBullet's tasks
        versions = [spec for spec in versions if "mujoco" in str(spec.entry_point)]
    return max(versions, key=lambda spec: spec.version or 0).id if versions else None
