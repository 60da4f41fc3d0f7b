"""The attributes that a user's algorithm, nets and memory hold. They are saved without being named."""

import json
import logging
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.torch_internals import MODULE_ATTRIBUTES
from slm_lab.space.actions import ActionCodec
from slm_lab.space.body import Body
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import Part, StateCodec
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import RunError
from slm_lab.spec.registry import is_overridden, is_users
from slm_lab.spec.settings import Settings
from slm_lab.storage.attributes.members import StateMethods, View, members_of, users_state_methods
from slm_lab.storage.attributes.snapshots import Attributes, Snapshot, attribute_names

PREFIX = "attributes."  # of the weights that hold them

# What a new session builds anew, or what has no state.
_NO_STATE = (
    *(Context, Settings, Compiler, Group, Body, Clock, StateCodec, ActionCodec, Part),
    *(gymnasium.Space, logging.Logger, np.ufunc, torch.dtype, torch.device),
)
_TRAINING_TOOLS = (Memory, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_ARRAY_TAGS = ('"$numpy"', '"$tensor"', '"$generator"')


class _AgentView(View):
    """Leaves out what the lab saves by other means: registered tensors, and what its own classes declare."""

    def __init__(self, root: nn.Module, with_training_tools: bool) -> None:
        self._root, self._left_out = root, (*_NO_STATE, *(() if with_training_tools else _TRAINING_TOOLS))
        self._buffers = {id(buffer) for buffer in root.buffers()}
        self._layer_settings = WeakKeyDictionary({module: _settings_of(module) for module in root.modules()})

    def members(self, holder: Any) -> dict[Any, Any] | None:
        if isinstance(holder, Tensor):  # of a kind that numpy cannot hold
            return None
        if isinstance(holder, nn.Module):
            members = dict(holder.named_children()) | self._attributes_of(holder)
        elif self.state_methods(holder) or (isinstance(holder, Memory) and is_overridden(type(holder), "get_state")):
            return {}
        elif (found := members_of(holder)) is None:
            return {} if is_users(type(holder)) and hasattr(holder, "__dict__") else None
        else:
            members = found
        declared = _declared_names(type(holder))
        return {
            name: (value.func, value.args, value.keywords) if isinstance(value, partial) else value
            for name, value in members.items()
            if name not in declared and not isinstance(value, self._left_out) and not self._is_covered(holder, value)
        }

    def is_component(self, holder: Any) -> bool:
        return isinstance(holder, nn.Module | Memory) and is_users(type(holder))

    def is_taken_apart(self, value: Any) -> bool:
        if not isinstance(value, list | tuple | dict):
            return False
        return any(
            ((item.requires_grad and item.is_leaf) or id(item) in self._buffers)
            if isinstance(item, Tensor)
            else self.is_taken_apart(item)
            for item in (value.values() if isinstance(value, dict) else value)
        )

    def state_methods(self, holder: Any) -> StateMethods | None:
        if isinstance(holder, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return StateMethods(holder.state_dict, holder.load_state_dict)
        is_own = isinstance(holder, torch.Generator) or is_users(type(holder))
        return (
            users_state_methods(holder)
            if is_own and not isinstance(holder, Memory) and holder is not self._root
            else None
        )

    def _attributes_of(self, module: nn.Module) -> dict[str, Any]:
        if type(module).__module__.startswith("torch."):  # only what has been set since, such as a dropout's rate
            built = self._layer_settings.setdefault(module, now := _settings_of(module))
            return {name: value for name, value in now.items() if built.get(name) != value}
        if not is_users(type(module)):
            return {"memory": module.memory} if hasattr(module, "memory") else {}
        return {name: value for name, value in vars(module).items() if name not in MODULE_ATTRIBUTES}

    def _is_covered(self, holder: Any, value: Any) -> bool:
        """An algorithm's arrays are among its weights. A tensor on the GPU is left over from a step."""
        is_leftover = isinstance(value, Tensor) and not value.is_cpu
        return is_leftover or (holder is self._root and isinstance(value, np.ndarray))


def _settings_of(layer: nn.Module) -> dict[str, object]:
    attributes = {name: value for name, value in vars(layer).items() if name not in MODULE_ATTRIBUTES}
    return {name: value for name, value in attributes.items() if isinstance(value, int | float | str)}


def _declared_names(kind: type) -> set[str]:
    """The attributes that a class calls `transient`, and those that the lab's own classes name in `saved`."""
    is_built_on_lab = issubclass(kind, nn.Module | Memory)
    keys = {
        ancestor: ("transient", "saved") if is_built_on_lab and not is_users(ancestor) else ("transient",)
        for ancestor in kind.__mro__
    }
    return {name for ancestor, own_keys in keys.items() for key in own_keys for name in vars(ancestor).get(key, ())}


class UsersState:
    """Make it once the algorithm is built. Unlike a checkpoint, a policy leaves out the memory and the optimisers."""

    def __init__(self, algorithm: nn.Module, is_playback: bool) -> None:
        self._name, self._is_playback = type(algorithm).__name__, is_playback
        self._saves_itself = is_overridden(type(algorithm), "get_state")
        self._of_policy = Attributes(algorithm, {}, _AgentView(algorithm, with_training_tools=False))
        self._of_checkpoint = Attributes(algorithm, {}, _AgentView(algorithm, with_training_tools=True))

    def is_empty(self) -> bool:
        """Whether all that it has is settings: numbers and strings, as they were built."""
        return all(map(_is_setting, self._of_checkpoint.snapshot({}, with_unchanged=True).entries.values()))

    def get_state(self) -> dict[str, Any]:
        return self._snapshot(self._of_checkpoint).get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        if missed := self._load(self._of_checkpoint, Snapshot.of(state)):
            raise RunError(
                f"{self._name} no longer has a place for its saved {attribute_names(missed)}. Has its code changed?"
            )

    def weights(self) -> Columns:
        snapshot = self._snapshot(self._of_policy)
        if not snapshot.entries:
            return {}
        state = replace(snapshot, lost=[]).get_state()
        return {f"{PREFIX}{name}": array for name, array in (("text", state["text"]), *enumerate(state["blobs"]))}

    def load_weights(self, weights: Columns) -> None:
        """They may be those of another class, whose other attributes then go unused."""
        if f"{PREFIX}text" in weights:
            blobs = [weights[f"{PREFIX}{index}"] for index in range(sum(key.startswith(PREFIX) for key in weights) - 1)]
            self._load(self._of_policy, Snapshot.of({"text": weights[f"{PREFIX}text"], "blobs": blobs, "whole": True}))

    def _snapshot(self, attributes: Attributes) -> Snapshot:
        """What is unchanged is saved too, since a new session may draw it differently."""
        snapshot = attributes.snapshot({}, with_unchanged=True)
        unsaved = [path for path, entry in snapshot.entries.items() if "unsaved" in entry]
        refused = [*snapshot.out_of_reach, *(path for path in unsaved if not _is_unchanged(snapshot.entries[path]))]
        if refused and not self._saves_itself:
            raise RunError(
                f"{self._name} cannot be saved, because of its {attribute_names(refused)}. Keep state in numbers, "
                "arrays, tensors, containers and dataclasses, or in objects that __init__ makes. Or if a resumed run "
                "does not need an attribute, name it in its class's `transient` tuple."
            )
        return snapshot.only([path for path in snapshot.entries if path not in unsaved])

    def _load(self, attributes: Attributes, snapshot: Snapshot) -> list[Any]:
        """A run that is resumed, or that starts from these weights, takes its settings from its own spec."""
        entries = snapshot.entries
        wanted = [path for path, entry in entries.items() if self._is_playback or not _is_setting(entry)]
        return [
            path
            for path in attributes.load(snapshot.only(wanted))
            if path in entries and not _is_unchanged(entries[path])
        ]


def _is_unchanged(entry: dict[str, Any]) -> bool:
    return bool(entry["digest"] == entry["first_digest"])


def _is_setting(entry: dict[str, Any]) -> bool:
    text = json.dumps(entry.get("value")) if _is_unchanged(entry) else None
    return text is not None and not any(tag in text for tag in _ARRAY_TAGS)


def has_users_parts(algorithm: nn.Module) -> bool:
    return any(is_users(type(part)) for part in (*algorithm.modules(), getattr(algorithm, "memory", None)))
