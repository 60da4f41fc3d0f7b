"""The spec keys of a Gymnasium environment."""

import inspect
import math
from typing import Any, Literal

import gymnasium
import numpy as np

from slm_lab.env.base import EnvSettings
from slm_lab.env.gymnasium import atari
from slm_lab.env.gymnasium.lookup import find_env
from slm_lab.env.registrations import STOCK_PACKAGES, package_of
from slm_lab.env.settings import SteppedSettings
from slm_lab.spec.errors import SpecError, show, suggest, under
from slm_lab.spec.given import given_objects
from slm_lab.spec.registry import import_object
from slm_lab.spec.settings import Arguments, NamedCall

# Each copy of these would keep statistics of its own, and evaluation others again.
_REPLACED = {
    "NormalizeObservation": 'Set "normalize_obs": true on the environment',
    "NormalizeReward": 'Set "normalize_reward": true on the environment',
    "Autoreset": "The lab resets each copy itself",
}


class WrapperSettings(NamedCall):
    """A wrapper's name alone, or an object with its name and arguments."""

    name: str
    """A class of `gymnasium.wrappers`, `module:Class` or `module.Class`."""
    kwargs: Arguments = {}
    """Its arguments after the environment. They may also stand beside `name`."""

    def find(self) -> Any:
        module, _, name = self.name.rpartition(":" if ":" in self.name else ".")
        if name in _REPLACED and package_of(module) in ("", "gymnasium"):
            raise SpecError(f"{name} would give wrong results here. {_REPLACED[name]}.")
        if module not in ("", "gymnasium.wrappers"):
            return import_object(f"{module}:{name}")
        if name not in gymnasium.wrappers.__all__:
            raise SpecError(f"unknown wrapper {show(name)}. {suggest(name, gymnasium.wrappers.__all__)}")
        return getattr(gymnasium.wrappers, name)


class GymnasiumSettings(SteppedSettings):
    __doc__ = EnvSettings.__doc__

    wrappers: list[WrapperSettings] = []
    """Wrappers for each copy, innermost first."""
    stepping: Literal["auto", "process", "workers", "vector"] = "auto"
    """Step the copies in this process, in workers too, or through the environment's vector entry point."""

    preprocess: Literal["standard", "none"] = "standard"
    """For Atari. `standard` also sets the defaults of `frame_op_len` (4) and `reward_scale` ("sign")."""
    life_loss_info: bool = True
    """For Atari, in training: a lost life ends returns as a termination does, though the game goes on."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(block.get("name"), str):
            return super().rewrite(block)
        with under("name"):
            source = find_env(block["name"])
        if atari.is_atari(source):
            block = {"scale_bytes": "all", **block}  # the console's RAM too spans all 256 values
        if not atari.is_atari(source) or block.get("preprocess", "standard") != "standard":
            return super().rewrite(block)
        if isinstance(size := block.pop("image_downsize", None), list) and len(size) == 2:  # SLM Lab 4's spelling
            block["img_width"], block["img_height"] = size
        return super().rewrite({"reward_scale": "sign", **block, "frame_op_len": block.get("frame_op_len") or 4})

    @property
    def is_stock(self) -> bool:
        source = find_env(self.name)
        entry = getattr(source, "entry_point", None) or getattr(source, "vector_entry_point", source)
        modules = [wrapper.name if set(wrapper.name) & set(":.") else "gymnasium" for wrapper in self.wrappers]
        return self.name not in given_objects() and all(
            package_of(code) in STOCK_PACKAGES for code in (entry, *modules)
        )

    @property
    def sets_own_copies(self) -> bool:
        source, sample = find_env(self.name), self.findings.sample
        is_vector_function = bool(sample and sample.is_vector and callable(source))
        return is_vector_function and "num_envs" not in inspect.signature(source).parameters  # type: ignore[arg-type]

    def is_standard_atari(self) -> bool:
        return self.preprocess == "standard" and atari.is_atari(find_env(self.name))

    def step_limit(self) -> int | None:
        source: Any = find_env(self.name)
        if atari.is_atari(source):
            with under("kwargs"):
                given = (
                    atari.arguments(source, self.kwargs, None)
                    if self.is_standard_atari()
                    else source.kwargs | self.kwargs
                )
            return self.max_t or math.ceil(given["max_num_frames_per_episode"] / np.min(given["frameskip"]))
        return self.max_t or self.kwargs.get("max_episode_steps") or getattr(source, "max_episode_steps", None)
