"""Stored starts for new lives, which spare the cost of building a learner for each."""

import copy

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.storage.state import capture, restore_attributes


class InitialState:
    """All that a new learner holds: its weights, and the blank state of its optimisers, memory and statistics."""

    def __init__(self, new: Learner) -> None:
        self._arrays = {name: array.copy() for name, array in new.trainer.steps.arrays.items()}
        self._parts = copy.deepcopy(capture(new)["parts"])
        self._renews = new.memory.on_policy and not any(optimizer.torch_optimizer for optimizer in new.optimizers)

    def renew(self, used: Learner, context: Context) -> bool:
        """Make a learner as if it had just been built. Returns False if it may hold something that this would miss."""
        if not self._renews or (used.users_state and not used.users_state.is_empty()):
            return False
        for name, array in used.trainer.steps.arrays.items():
            array[...] = self._arrays[name]
        restore_attributes(used, copy.deepcopy(self._parts))
        used.context, used.rng = context, context.rng("learn")
        return True
