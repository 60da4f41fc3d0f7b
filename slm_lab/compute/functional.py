"""A module's method as a function of tensors alone, which is what can be traced."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from slm_lab.compute.recording import Recording, Watching
from slm_lab.compute.weights import state_tensors, substituted
from slm_lab.spec.errors import RunError

Batch = dict[str, Tensor]


class Functional:
    """Call it with tensors like `arguments`: those of the state, the batch and the results that the function uses.

    It changes them in place. `roles` says which is which, as ("state", name), ("batch", name) or ("result", name).
    Raises UntraceableError if the function is not one of tensors alone, or computes more than `most_bytes`.
    """

    def __init__(
        self,
        name: str,
        owner: nn.Module,
        function: Callable[[Batch], Batch],
        batch: Batch,
        most_bytes: float = math.inf,
    ) -> None:
        self._name, self._owner, self._function = name, owner, function
        self._state, self._batch = state_tensors(owner), batch
        given = [*self._state.values(), *batch.values()]
        results = Watching().watch(lambda *copies: self._evaluate(copies), given, on_copies=True)
        self.results = {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in results.items()}
        self._tensors = [tensor.detach() for tensor in (*given, *self.results.values())]
        recording = self._record(most_bytes)
        self.digest, self._used, self.program = recording.digest, recording.used, recording.program
        parts = {"state": self._state, "batch": batch, "result": self.results}
        roles = [(role, name) for role, names in parts.items() for name in names]
        self.roles = [roles[position] for position in self._used]
        self.arguments = [self._tensors[position] for position in self._used]
        self._calls, self._next_audit = 0, 8

    def __call__(self, *arguments: Tensor) -> tuple[()]:
        used = dict(zip(self._used, arguments, strict=True))
        self._in_place(*(used.get(position, tensor) for position, tensor in enumerate(self._tensors)))
        return ()

    def audit(self) -> None:
        """Python values freeze in a trace. Called on each use, this notices at ever longer intervals if one moves."""
        self._calls += 1
        if self._calls == self._next_audit:
            self._next_audit *= 32
            if self._record().digest != self.digest:
                raise RunError(
                    f"{self._name} depends on a Python value that has changed since it was traced. Keep that value "
                    "in a buffer or a schedule, or set meta.compile and meta.trace to false."
                )

    def _evaluate(self, tensors: Sequence[Tensor]) -> Batch:
        state = dict(zip(self._state, tensors, strict=False))
        batch = dict(zip(self._batch, tensors[len(state) :], strict=False))
        with substituted(self._owner, state):
            return self._function(batch)

    def _in_place(self, *tensors: Tensor) -> None:
        results = self._evaluate(tensors)
        for key, destination in zip(self.results, tensors[len(tensors) - len(self.results) :], strict=True):
            destination.copy_(results[key].detach())

    def _record(self, most_bytes: float = math.inf) -> Recording:
        return Recording(self._in_place, self._tensors, most_bytes)
