"""What every algorithm has in common."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from torch import nn

from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory
from slm_lab.agent.schedules import Hyper
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.weights import FlatWeights, state_tensors
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace
from slm_lab.spec.registry import Registry
from slm_lab.spec.settings import Settings
from slm_lab.storage.state import restore


class AlgorithmSettings(Settings):
    name: str
    """A built-in algorithm, or `package.module:Class`."""

    def updates_per_frame(self, rows: int) -> float:
        """Optimiser steps for each transition, with this many rows acting."""
        return 0.0


class Algorithm(nn.Module):
    """Acts for all of an agent's bodies, and may learn. An algorithm with nets extends `Learner` instead.

    Its parameters, buffers and numpy attributes are its weights. Whatever else changes is named in `saved`.
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    defaults: ClassVar[dict[str, Any]] = {}  # of the agent's `memory` and `net`, where it has them
    saved: tuple[str, ...] = ()
    memory: Memory | None = None

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__()
        self.settings, self.context = settings, context

    @classmethod
    def check_settings(cls, algorithm: Any, memory: Any, net: Any) -> None:
        """Raise SpecError if the agent's blocks cannot work together."""

    @classmethod
    def idle_net_keys(cls, net: Any) -> Iterable[str]:
        """The keys of `net` that this algorithm does not read."""
        return ()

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

    def weights(self) -> Columns:
        """All that has been learned, without the optimisers' state."""
        learned = self._own_arrays()
        for prefix, module in self.named_modules():
            if not isinstance(module, Optimizer | FlatWeights | Hyper):
                for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                    learned[name] = tensor.detach().numpy()
        return learned

    def get_state(self) -> dict[str, Any]:
        tensors = {name: tensor.detach().numpy() for name, tensor in state_tensors(self).items()}
        return {"tensors": tensors, "parts": {name: getattr(self, name) for name in (*self._own_arrays(), *self.saved)}}

    def set_state(self, state: dict[str, Any]) -> None:
        restore(self.get_state()["tensors"], state["tensors"])
        for name, tree in state["parts"].items():
            setattr(self, name, restore(getattr(self, name), tree))

    def _own_arrays(self) -> Columns:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


ALGORITHMS = Registry(
    "algorithm",
    Algorithm,
    {
        "DQN": "slm_lab.agent.algorithm.dqn:DQN",
        "PPO": "slm_lab.agent.algorithm.ppo:PPO",
        "Random": "slm_lab.agent.algorithm.random:Random",
    },
)
