"""The spec keys of a PettingZoo environment, and what builds it."""

import contextlib
import copy
import importlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import gymnasium

from slm_lab.env.arguments import check_arguments
from slm_lab.env.base import EnvSettings
from slm_lab.env.registrations import STOCK_PACKAGES, WorkerRegistrations, package_of
from slm_lab.env.settings import SteppedSettings
from slm_lab.env.wrapping import find_wrappers
from slm_lab.spec.credentials import with_variables
from slm_lab.spec.errors import SpecError, nearest, show, under
from slm_lab.spec.given import given_objects
from slm_lab.spec.registry import import_object, import_user_module
from slm_lab.spec.settings import NamedCall

_EXTRA = 'needs an extra: pip install ".[pettingzoo]"'


class GameWrapperSettings(NamedCall):
    def find(self) -> Any:
        module, _, name = self.name.rpartition(":" if ":" in self.name else ".")
        if module:
            return import_object(f"{module}:{name}")
        for package in ("pettingzoo.utils.wrappers", "supersuit"):
            if find_spec(package) and hasattr(importlib.import_module(package), name):
                return getattr(importlib.import_module(package), name)
        advice = "Name one of pettingzoo.utils.wrappers or of SuperSuit (pip install supersuit), or write module:name."
        raise SpecError(f"unknown wrapper {show(name)}. {advice}")


class PettingZooSettings(SteppedSettings):
    __doc__ = EnvSettings.__doc__

    wrappers: list[GameWrapperSettings] = []
    """Wrappers for each copy, innermost first: PettingZoo's or SuperSuit's by name, or `module:name`."""
    api: Literal["auto", "parallel", "aec"] = "auto"
    """For a registry id: all seats act at once, or in turn. `auto` is parallel where the environment has that."""
    stepping: Literal["auto", "process", "workers"] = "auto"
    """Step the copies in this process, or in workers too."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        """An id gets its latest version, so that the recorded spec still means the same game after an upgrade."""
        if isinstance(name := block.get("name"), str) and find_spec("pettingzoo"):
            with under("name"):
                entries = _registered(name)
            if entries:
                block["name"] = name.removesuffix(name.rpartition(":")[2]) + next(iter(entries.values())).id
        return super().rewrite(block)

    @property
    def is_stock(self) -> bool:
        with under("name"):
            is_given = self.name in given_objects()
            return not (is_given or self.wrappers) and package_of(_find(self.name, self.api)[0]) in STOCK_PACKAGES


class Factory:
    """Makes one copy. It holds no names to look up, so it can be sent to a worker."""

    def __init__(self, settings: PettingZooSettings) -> None:
        self.name, self.registrations = settings.name, WorkerRegistrations(settings.model_dump())
        with under("name"):
            self._maker, registered = _find(settings.name, settings.api)
        self._kwargs = registered | with_variables(settings.kwargs, "kwargs")
        with under("kwargs"):
            check_arguments(self.name, self._maker, self._kwargs)
        self._wrappers = find_wrappers(settings.wrappers)

    def __call__(self, render_mode: str | None = None) -> Any:
        from pettingzoo import AECEnv, ParallelEnv

        from slm_lab.env.pettingzoo.teams import Team, holds_team

        try:
            env = self._maker(**copy.deepcopy(self._kwargs) | ({"render_mode": render_mode} if render_mode else {}))
        except (TypeError, ValueError, AssertionError) as error:
            if package_of(self._maker) not in ("pettingzoo", "mpe2"):
                raise  # the user's own code keeps its traceback
            raise SpecError(
                f"{self.name} cannot be built like this ({type(error).__name__}: {error})", "kwargs"
            ) from None
        env = Team(env) if holds_team(env) else env
        if not isinstance(env, AECEnv | ParallelEnv):
            raise SpecError(f"{self.name} gave a {type(env).__name__}, not an AECEnv or a ParallelEnv", "name")
        for index, (wrapper, arguments) in enumerate(self._wrappers):
            env = wrapper(env, **copy.deepcopy(arguments))
            if not isinstance(env, AECEnv | ParallelEnv):
                raise SpecError(f"gave a {type(env).__name__}, not an AECEnv or a ParallelEnv", "wrappers", index)
        return env


def _registered(name: str) -> dict[str, Any]:
    """The registry entry that a name means, for each API that has one. An id with no version means the latest."""
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    module_name, _, key = name.rpartition(":")
    if name in given_objects() or (module_name and hasattr(import_user_module(module_name), key)):
        return {}
    if key.startswith("mpe/"):
        with contextlib.suppress(ImportError):
            importlib.import_module("mpe2")  # it registers its own ids
    entries = {}
    for api in ("parallel", "aec"):
        with contextlib.suppress(PettingZooRegistryError):
            entries[api] = pettingzoo.spec(api, key)
    return entries


def _make_from_gymnasium(entry: Any, **arguments: Any) -> Any:
    return gymnasium.make(entry, disable_env_checker=True, **arguments)


def _find(name: str, api: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class or factory that a name means, and the arguments that it is registered with."""
    try:
        import pettingzoo
    except ImportError:
        raise SpecError(f"PettingZoo {_EXTRA}") from None
    module_name, _, key = name.rpartition(":")
    offered = _registered(name)
    if not offered and key in gymnasium.registry:  # it may hold a team
        return partial(_make_from_gymnasium, gymnasium.registry[key]), {}
    if module_name and not offered:
        if api != "auto":
            raise SpecError(f"{name} decides for itself how seats act. Remove env.api.")
        if not callable(maker := import_object(name)):
            raise SpecError(f"{name} is neither a class nor a function")
        return maker, {}
    if not offered:
        if key.startswith("mpe/") and not any(registered.startswith("mpe/") for registered in pettingzoo.aec_registry):
            raise SpecError(f"{key} {_EXTRA}")
        meant = nearest(key, [*pettingzoo.parallel_registry, *pettingzoo.aec_registry], cutoff=0.7)
        advice = f"Did you mean {show(meant)}?" if meant else "For your own, write module:factory."
        raise SpecError(f"unknown environment {show(name)}. {advice}")
    if api not in ("auto", *offered):
        raise SpecError(f"{name} has no {api} form. Remove env.api.")
    entry = offered[next(iter(offered)) if api == "auto" else api]
    arguments = entry.kwargs | ({"max_cycles": entry.max_cycles} if entry.max_cycles else {})
    if not isinstance(entry.entry_point, str):
        return entry.entry_point, arguments
    home, _, attribute = entry.entry_point.partition(":")
    try:
        return getattr(importlib.import_module(home), attribute), arguments
    except ImportError as error:
        raise SpecError(f'{name} needs more packages ({error}): pip install "pettingzoo[{entry.namespace}]"') from None
