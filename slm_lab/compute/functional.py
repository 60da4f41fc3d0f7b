"""A module's method as a function of tensors alone, which is what can be traced."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slm_lab.compute.python_values import PythonValues, has_users_code
from slm_lab.compute.recording import StepRecording, UntraceableError, Watching
from slm_lab.compute.torch_internals import unchecked_distributions
from slm_lab.compute.weights import state_tensors, substituted
from slm_lab.spec.errors import RunError

Batch = dict[str, Tensor]


class _UncheckedOneHot(TorchFunctionMode):
    """Torch's `one_hot` checks its indices in Python, which no recording can do."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is nn.functional.one_hot
            and (classes := args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0
        ):
            return (args[0].unsqueeze(-1) == torch.arange(classes)).long()
        return func(*args, **kwargs)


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
        self.name, self._owner, self._function = name, owner, function
        self._state, self._batch = state_tensors(owner), batch
        given = [*self._state.values(), *batch.values()]
        values = self.python_values = PythonValues(owner) if has_users_code(owner) else None
        with self._leaving_no_mark():
            with values.watching() if values else nullcontext():
                results = Watching().watch(lambda *copies: self._evaluate(copies), given, on_copies=True)
            if values:
                values.refuse_changes()
            self.results = {key: _blank_like(key, result) for key, result in results.items()}
            self._tensors = [tensor.detach() for tensor in (*given, *self.results.values())]
            recording = self._record(most_bytes)
        if values and values.has_scratch and self._record().digest != recording.digest:
            raise UntraceableError("it reads an attribute that its previous call has set")
        self.digest, self._used, self.program = recording.digest, recording.used, recording.program
        parts = {"state": self._state, "batch": batch, "result": self.results}
        roles = [(role, name) for role, names in parts.items() for name in names]
        self.roles = [roles[position] for position in self._used]
        self.arguments = [self._tensors[position] for position in self._used]
        self._calls, self._next_audit = 0, 8

    def __call__(self, *arguments: Tensor) -> tuple[()]:
        used = dict(zip(self._used, arguments, strict=True))
        with self._leaving_no_mark():
            self._in_place(*(used.get(position, tensor) for position, tensor in enumerate(self._tensors)))
        return ()

    def count_call(self) -> None:
        """Audit the function at ever longer intervals."""
        self._calls += 1
        if self._calls == self._next_audit:
            self._next_audit *= 8
            self.audit()

    def audit(self) -> None:
        """Record the function again, in case it reads a Python value in a way that `python_values` cannot see."""
        if self.python_values and not self.python_values.changed() and self._record().digest != self.digest:
            raise RunError(
                f"{self.name} depends on a Python value that has changed since it was traced. Keep that value "
                "in a tensor or a schedule, or set meta.compile and meta.trace to false."
            )

    def _evaluate(self, tensors: Sequence[Tensor]) -> Batch:
        state = dict(zip(self._state, tensors, strict=False))
        batch = dict(zip(self._batch, tensors[len(state) :], strict=False))
        with substituted(self._owner, state), _UncheckedOneHot() if self.python_values else nullcontext():
            return self._function(batch)

    def _in_place(self, *tensors: Tensor) -> None:
        results = self._evaluate(tensors)
        for key, destination in zip(self.results, tensors[len(tensors) - len(self.results) :], strict=True):
            destination.copy_(results[key].detach())

    def _record(self, most_bytes: float = math.inf) -> StepRecording:
        with self._leaving_no_mark():
            return StepRecording(self._in_place, self._tensors, most_bytes)

    @contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        with unchecked_distributions(), self.python_values.undone() if self.python_values else nullcontext():
            yield


def _blank_like(key: str, result: object) -> Tensor:
    if not isinstance(result, Tensor):
        raise RunError(f'a step returns tensors, but its "{key}" is a {type(result).__name__}')
    return torch.zeros(result.shape, dtype=result.dtype)
