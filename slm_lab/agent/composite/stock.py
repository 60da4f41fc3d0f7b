"""Stored starts for new lives, which spare the cost of building a learner for each."""

import copy

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.storage.state import capture, restore


class Stock:
    """All that a new learner holds: its weights, and the blank state of its optimisers, memory and statistics."""

    def __init__(self, new: Learner) -> None:
        self._arrays = {name: array.copy() for name, array in new.arrays.items()}
        self._parts = copy.deepcopy(capture(new)["parts"])
        self._renews = (
            new.memory.on_policy
            and self._parts.keys() == set(new.saved)
            and not any(optimizer.torch_optimizer for optimizer in new.optimizers)
        )

    def renew(self, used: Learner, context: Context) -> bool:
        """Make a learner as if it had just been built. Returns False if it may hold something that this would miss."""
        used.born = 0
        if not (self._renews and used.is_as_built()):
            return False
        for name, array in used.arrays.items():
            array[...] = self._arrays[name]
        for name, part in copy.deepcopy(self._parts).items():
            setattr(used, name, restore(getattr(used, name), part))
        used.context, used.rng = context, context.rng("learn")
        return True
