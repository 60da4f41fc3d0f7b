"""What every algorithm has in common."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from torch import nn

from slm_lab.agent.blocks import AgentBlocks, AlgorithmSettings
from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory
from slm_lab.agent.net.base import NetSettings
from slm_lab.agent.schedules import Hyper
from slm_lab.agent.users_state import PREFIX, UsersState, has_users_parts
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.weights import FlatWeights, registered_tensors
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError
from slm_lab.spec.registry import Registry, is_users
from slm_lab.storage.state import restore, restore_attributes

__all__ = ["ALGORITHMS", "Algorithm", "AlgorithmSettings"]

Report = dict[str, float | np.ndarray]  # columns of train.csv. An array has an entry for each body of a group.


class Algorithm(nn.Module):
    """Acts for all of an agent's bodies, and may learn. An algorithm with nets extends `Learner` instead.

    All of a subclass's attributes are saved, but for those that it names in `transient`.
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    defaults: ClassVar[dict[str, Any]] = {}  # of the agent's `memory`, `net` and `critic_net`, and of a "ConvNet"
    has_critic = False  # whether it reads `critic_net`
    offline = False  # whether it learns from `memory.dataset` alone
    evolves = False  # whether it learns a generation at a time
    shows_policy = False  # whether an environment can be told the chance of each action
    takes_sequences = False  # whether its nets can learn from a replay of sequences
    runs_on_gpu = False
    dense_bfloat16 = False  # whether it is known to learn as well with wide dense layers in bfloat16
    nets_in_an_update = 1  # roughly, for judging whether compiling pays
    unread_net_keys: ClassVar[tuple[str, ...]] = ()
    saved: ClassVar[tuple[str, ...]] = ()  # in the lab's own classes, the attributes that change
    transient: ClassVar[tuple[str, ...]] = ("users_state", "_tensor_shapes")
    memory: Memory | None = None

    def __init__(self, settings: AlgorithmSettings, context: Context) -> None:
        super().__init__()
        self.settings, self.context = settings, context
        self.users_state: UsersState | None = None

    def note_built(self) -> None:
        """Called once its constructor has returned."""
        if has_users_parts(self):
            self._tensor_shapes = {name: tensor.shape for name, tensor in registered_tensors(self).items()}
            self.users_state = UsersState(self, self.context.is_playback)

    @classmethod
    def learns(cls) -> bool:
        """One that does not is an opponent or a partner, and the others' returns are what counts."""
        return cls.evolves or cls.space_update is not Algorithm.space_update

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        """Raise SpecError if the agent's blocks cannot work together."""

    @classmethod
    def idle_net_keys(cls, net: NetSettings) -> Iterable[str]:
        """The keys of `net` that this algorithm does not read."""
        return {*cls.unread_net_keys, *(["polyak_coef"] if net.update_type == "replace" else [])}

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

    def while_stepping(self) -> None:
        """Do any work that needs nothing of the step that is under way. Other processes may be writing the rows."""

    def space_update(self, body_a: DataSpace, frame: int) -> float | None:
        """Take in each body's (or each group's) `transitions`. Return the loss, if there was an update."""
        return None

    def report(self) -> dict[str, float]:
        """Columns for a log point of `train_df`."""
        return {}

    def reports(self, groups: list[Group]) -> list[Report]:
        """`report` for each of some groups."""
        return [Report(self.report())] * len(groups)

    def updates_of(self, group: Group) -> int | np.ndarray:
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
        if self.context.is_playback and self.users_state:  # a user's arrays may have grown since they were built
            known = self._learned_arrays().keys() - self._own_arrays().keys()
            vars(self).update(
                {name: array.copy() for name, array in weights.items() if "." not in name and name not in known}
            )
        arrays = self._learned_arrays()
        for name in sorted(arrays.keys() | {name for name in weights if not name.startswith(PREFIX)}):
            shapes = [f"shape {list(side[name].shape)}" if name in side else "none" for side in (weights, arrays)]
            if shapes[0] != shapes[1]:
                raise SpecError(
                    f"the saved weights do not fit: for {name} they have {shapes[0]}, and the agent {shapes[1]}"
                )
        for name, array in arrays.items():
            array[...] = weights[name]
        if self.users_state:
            self.users_state.load_weights(weights)

    def take_population(self, attributes: dict[str, Any], settings: dict[str, Any]) -> None:
        """After `load_weights`: go on from the `saved` attributes that another run had, with these settings."""
        raise SpecError(f"{self.settings.name} cannot start from a population. Remove this key.", "population")

    def weights(self) -> Columns:
        """All that has been learned, without the memory and the optimisers' state."""
        return self._learned_arrays() | (self.users_state.weights() if self.users_state else {})

    def get_state(self) -> dict[str, Any]:
        declared = [name for kind in type(self).__mro__ if not is_users(kind) for name in vars(kind).get("saved", ())]
        parts = {name: getattr(self, name) for name in (*self._own_arrays(), *declared)}
        return self._tensors_and_optimizers() | {"parts": parts, "attributes": self.users_state}

    def set_state(self, state: dict[str, Any]) -> None:
        for key, part in self._tensors_and_optimizers().items():
            restore(part, state[key])
        restore_attributes(self, state["parts"])
        if self.users_state and state.get("attributes"):  # format 1 has none
            self.users_state.set_state(state["attributes"])

    def _tensors_and_optimizers(self) -> dict[str, Any]:
        """What the spec sets is left out, so that a resumed run may change it."""
        tensors = registered_tensors(self)
        for name, tensor in tensors.items() if self.users_state else ():
            if self._tensor_shapes.get(name) != tensor.shape:
                raise RunError(
                    f"{type(self).__name__} cannot be saved: its {name} is new, or has a new shape. "
                    "Make it in __init__."
                )
        given = {id(module.get_buffer(name)) for module in self.modules() for name in getattr(module, "from_spec", ())}
        return {
            "tensors": {name: tensor.detach().numpy() for name, tensor in tensors.items() if id(tensor) not in given},
            "optimizers": [module for module in self.modules() if isinstance(module, Optimizer)],
        }

    def _learned_arrays(self) -> Columns:
        learned = self._own_arrays()
        tools = (module for module in self.modules() if isinstance(module, Optimizer | FlatWeights | Hyper))
        parts_of_tools = {part for tool in tools for part in tool.modules()}
        for prefix, module in self.named_modules():
            if module not in parts_of_tools:
                for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                    learned[name] = tensor.detach().numpy()
        return learned

    def _own_arrays(self) -> Columns:
        transient = {name for kind in type(self).__mro__ for name in vars(kind).get("transient", ())}
        return {
            name: value for name, value in vars(self).items() if isinstance(value, np.ndarray) and name not in transient
        }


ALGORITHMS = Registry(
    "algorithm",
    Algorithm,
    {
        "A2C": "slm_lab.agent.algorithm.actor_critic:ActorCritic",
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
        "PPOSIL": "slm_lab.agent.algorithm.sil:PPOSIL",
        "PQN": "slm_lab.agent.algorithm.pqn:PQN",
        "QMIX": "slm_lab.agent.algorithm.qmix:QMIX",
        "Rainbow": "slm_lab.agent.algorithm.rainbow:Rainbow",
        "Random": "slm_lab.agent.algorithm.random:Random",
        "Reinforce": "slm_lab.agent.algorithm.reinforce:Reinforce",
        "SAC": "slm_lab.agent.algorithm.sac:SoftActorCritic",
        "SARSA": "slm_lab.agent.algorithm.sarsa:SARSA",
        "Scripted": "slm_lab.agent.algorithm.scripted:Scripted",
        "SIL": "slm_lab.agent.algorithm.sil:SIL",
        "SoftActorCritic": "slm_lab.agent.algorithm.sac:SoftActorCritic",
        "TD3": "slm_lab.agent.algorithm.td3:TD3",
        "TPG": "slm_lab.agent.evolution.tpg.algorithm:TPG",
        "TQC": "slm_lab.agent.algorithm.tqc:TQC",
        "VDN": "slm_lab.agent.algorithm.qmix:VDN",
        "VanillaDQN": "slm_lab.agent.algorithm.dqn:VanillaDQN",
    },
)
