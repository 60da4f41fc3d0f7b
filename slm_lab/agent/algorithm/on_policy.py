"""The base of algorithms that learn from each rollout once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.learner import Learner, following
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError


class OnPolicy(Learner):
    """Its settings have a `horizon`: the length of a rollout."""

    @classmethod
    def check_settings(cls, algorithm: Any, memory: Any, net: Any) -> None:
        if not MEMORIES.find(memory.name).on_policy:
            raise SpecError(
                f"{algorithm.name} is on-policy, and cannot learn from {memory.name}. Use OnPolicyBatchReplay.",
                "memory",
                "name",
            )

    @classmethod
    def idle_net_keys(cls, net: Any) -> Iterable[str]:
        return "update_type", "update_frequency", "polyak_coef"

    def ready(self) -> bool:
        return self.memory.ready()

    def percepts(self, rollout: Columns) -> Columns:
        """The columns that nets read."""
        return {name: rollout[name] for name in following(rollout)}

    def values(self, critic: Callable[[Batch], Tensor], rollout: Columns) -> tuple[np.ndarray, np.ndarray]:
        """The value of each state and of each next state. Only at a cut is the latter not simply the next row's."""
        value, cut = self.infer(critic, self.percepts(rollout)), rollout["cut"]
        next_value = np.roll(value, -1)
        next_value[cut] = self.infer(critic, {name: column[cut] for name, column in following(rollout).items()})
        return value, next_value

    def minibatches(self, columns: Columns, size: int) -> Iterator[Columns]:
        """One pass in random order. A short last minibatch is filled up from the first, so all have one shape."""
        count = len(columns["state"])
        size = min(size, count)
        order = np.resize(self.rng.permutation(count), -(-count // size) * size)
        shuffled = {name: column.take(order, axis=0) for name, column in columns.items()}
        for start in range(0, len(order), size):
            yield {name: column[start : start + size] for name, column in shuffled.items()}
