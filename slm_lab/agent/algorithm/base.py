"""What every algorithm has in common."""

from collections import deque
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from torch import nn

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory
from slm_lab.agent.schedules import Hyper, ScheduledSettings
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.weights import FlatWeights, state_tensors
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError
from slm_lab.spec.registry import Registry
from slm_lab.storage.state import restore

_CONTAINERS = (dict, list, set, deque)


class AlgorithmSettings(ScheduledSettings):
    name: str
    """A built-in algorithm, or `package.module:Class`."""

    def idle_keys(self) -> Iterable[str]:
        """Keys that were set, but that other settings leave with no effect."""
        return ()

    def updates_per_frame(self, rows: int, episodic: bool) -> float | None:
        """Optimiser steps for each transition, with this many rows acting. None if the settings do not fix it."""
        return None


class Algorithm(nn.Module):
    """Acts for all of an agent's bodies, and may learn. An algorithm with nets extends `Learner` instead.

    Its parameters, buffers and numpy attributes are its weights. Attributes that are numbers or generators are saved
    too, and whatever else changes is named in `saved`.
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    defaults: ClassVar[dict[str, Any]] = {}  # of the agent's `memory`, `net` and `critic_net`, and of a "ConvNet"
    has_critic = False  # whether it reads `critic_net`
    offline = False  # whether it learns from `memory.dataset` alone
    evolves = False  # whether it learns a generation at a time
    dense_bfloat16 = False  # whether it is known to learn as well with wide dense layers in bfloat16
    unread_net_keys: tuple[str, ...] = ()
    saved: tuple[str, ...] = ()
    memory: Memory | None = None

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__()
        self.settings, self.context = settings, context
        self._as_built: dict[str, Any] = {}

    def note_built(self) -> None:
        """Called once it is built. What has changed since is its state, and the rest is the spec's to set."""
        self._as_built = self._plain_attributes()

    def is_as_built(self) -> bool:
        """Whether its own numbers and containers are. Its tensors and other parts may have changed."""
        return self._plain_attributes() == self._as_built

    @classmethod
    def check_settings(cls, agent: Any) -> None:
        """Raise SpecError if the agent's blocks cannot work together."""

    @classmethod
    def idle_net_keys(cls, net: Any) -> Iterable[str]:
        """The keys of `net` that this algorithm does not read."""
        return cls.unread_net_keys

    @property
    def updates(self) -> int:
        """Optimiser steps so far."""
        return 0

    @property
    def explore_var(self) -> float | None:
        """The current exploration setting, such as epsilon, if there is one."""
        return None

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        """Fill `action_a`, drawing only from `rng`. A `greedy` call is evaluation, and must change nothing."""
        raise NotImplementedError

    def space_update(self, body_a: DataSpace, frame: int) -> float | None:
        """Take in each body's (or each group's) `transitions`. Return the loss, if there was an update."""
        return None

    def report(self) -> dict[str, float]:
        """Columns for a log point of `train_df`."""
        return {}

    def reports(self, groups: list[Group]) -> list[dict[str, Any]]:
        """`report` for each of some groups. A value may be an array, with an entry for each body."""
        return [self.report()] * len(groups)

    def updates_of(self, group: Group) -> Any:
        """The optimiser steps behind a group's weights: one number, or one for each body."""
        return self.updates

    def learner_of(self, group: Group, index: int = 0) -> "tuple[str, Algorithm]":
        """What acts for one body, and the label that its weights carry. Without one, they are all the agent's."""
        return "", self

    def add_group(self, group: Group) -> None:
        """Be told of bodies that are added while the session runs."""
        self.context.groups.append(group)

    def abandon(self, group: Group) -> None:
        """Be told that a group's open episodes end at their latest transitions, as if truncated there."""

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def load_weights(self, weights: Columns) -> None:
        """Take what `weights` gave."""
        own = self.weights()
        for name in sorted(own.keys() | weights.keys()):
            shapes = [f"shape {list(side[name].shape)}" if name in side else "none" for side in (weights, own)]
            if shapes[0] != shapes[1]:
                raise SpecError(
                    f"the saved weights do not fit: for {name} they have {shapes[0]}, and the agent {shapes[1]}"
                )
        for name, array in own.items():
            array[...] = weights[name]

    def weights(self) -> Columns:
        """All that has been learned, without the optimisers' state."""
        learned = self._own_arrays()
        tools = {
            part
            for tool in self.modules()
            if isinstance(tool, Optimizer | FlatWeights | Hyper)
            for part in tool.modules()
        }
        for prefix, module in self.named_modules():
            if module not in tools:
                for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                    learned[name] = tensor.detach().numpy()
        return learned

    def get_state(self) -> dict[str, Any]:
        # What the spec sets is left out, so that a resumed run may change it.
        given = [module.get_buffer(name) for module in self.modules() for name in getattr(module, "from_spec", ())]
        tensors = {name: own for name, own in state_tensors(self).items() if not any(own is other for other in given)}
        changed = [name for name, own in self._plain_attributes().items() if own != self._as_built.get(name)]
        numbers = [name for name in changed if not isinstance(getattr(self, name), _CONTAINERS)]
        generators = [name for name, own in vars(self).items() if isinstance(own, np.random.Generator)]
        return {
            "unsaved": sorted(set(changed) - {*numbers, *self.saved}),
            "tensors": {name: tensor.detach().numpy() for name, tensor in tensors.items()},
            "optimizers": [module for module in self.modules() if isinstance(module, Optimizer)],
            "parts": {name: getattr(self, name) for name in (*self._own_arrays(), *numbers, *generators, *self.saved)},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for name, part in restore(self.get_state(), state)["parts"].items():
            setattr(self, name, part)

    def _plain_attributes(self) -> dict[str, Any]:
        """The value of each public number, and the length of each public container."""
        public = {name: own for name, own in vars(self).items() if not name.startswith("_") and name != "training"}
        kept = {name: own for name, own in public.items() if isinstance(own, (int, float, np.number, *_CONTAINERS))}
        return {name: len(own) if isinstance(own, _CONTAINERS) else own for name, own in kept.items()}

    def _own_arrays(self) -> Columns:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


ALGORITHMS = Registry(
    "algorithm",
    Algorithm,
    {
        "ACKTR": "slm_lab.agent.algorithm.acktr:ACKTR",
        "ActorCritic": "slm_lab.agent.algorithm.actor_critic:ActorCritic",
        "BehaviorCloning": "slm_lab.agent.algorithm.cloning:BehaviorCloning",
        "CrossQ": "slm_lab.agent.algorithm.crossq:CrossQ",
        "DQN": "slm_lab.agent.algorithm.dqn:DQN",
        "DoubleDQN": "slm_lab.agent.algorithm.dqn:DoubleDQN",
        "HydraDQN": "slm_lab.agent.algorithm.dqn:HydraDQN",
        "IQL": "slm_lab.agent.algorithm.iql:IQL",
        "MAPPO": "slm_lab.agent.algorithm.ppo:MAPPO",
        "MultitaskDQN": "slm_lab.agent.algorithm.dqn:HydraDQN",
        "NES": "slm_lab.agent.evolution.nes.algorithm:NES",
        "PPO": "slm_lab.agent.algorithm.ppo:PPO",
        "Random": "slm_lab.agent.algorithm.random:Random",
        "Reinforce": "slm_lab.agent.algorithm.reinforce:Reinforce",
        "SARSA": "slm_lab.agent.algorithm.sarsa:SARSA",
        "SoftActorCritic": "slm_lab.agent.algorithm.sac:SoftActorCritic",
        "TD3": "slm_lab.agent.algorithm.td3:TD3",
        "TPG": "slm_lab.agent.evolution.tpg.algorithm:TPG",
        "VanillaDQN": "slm_lab.agent.algorithm.dqn:VanillaDQN",
    },
)
