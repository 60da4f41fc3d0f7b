"""A step: one function of a module's state and a batch, run eagerly or compiled whole."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.compute.compiler import Compiler
from slm_lab.compute.recording import Recording, UntraceableError
from slm_lab.compute.weights import state_tensors, substituted
from slm_lab.spec.errors import RunError

log = logging.getLogger(__name__)

Batch = dict[str, Tensor]
Columns = dict[str, np.ndarray]


def as_batch(columns: Mapping[str, np.ndarray]) -> Batch:
    """Contiguous copies of arrays as tensors, with float64 narrowed to float32."""
    batch = {}
    for name, column in columns.items():
        dtype = torch.float32 if column.dtype == np.float64 else getattr(torch, column.dtype.name)
        batch[name] = torch.empty(column.shape, dtype=dtype)
        batch[name].numpy()[...] = column
    return batch


class Step:
    """Runs `function(batch)`, which may read the owner's parameters and buffers and change them in place.

    Compiled code does not check its inputs, so a step never sees the caller's arrays. They are copied into
    `inputs`, whose shapes, types and strides are fixed by the example.
    """

    def __init__(
        self,
        name: str,
        owner: nn.Module,
        function: Callable[[Batch], Batch],
        example: Columns,
        compiler: Compiler | None,
    ) -> None:
        self.name, self._owner, self._function = name, owner, function
        self._batch = as_batch(example)
        self.inputs = {key: tensor.numpy() for key, tensor in self._batch.items()}
        self._runner: Any = None
        if compiler is None or not compiler.enabled:
            return
        started = time.perf_counter()
        try:
            self._compile(compiler)
        except UntraceableError as reason:
            log.warning("%s runs eagerly, because %s.", name, reason)
        finally:
            compiler.seconds += time.perf_counter() - started

    def __call__(self, columns: Mapping[str, np.ndarray]) -> Columns:
        """Run on these columns, and on what the other `inputs` hold. The result is valid until the next call."""
        inputs = self.inputs
        for key, column in columns.items():
            inputs[key][...] = column
        if self._runner is None:
            return {key: tensor.detach().numpy() for key, tensor in self._function(dict(self._batch)).items()}
        self._calls += 1
        if self._calls == self._next_audit:
            self._audit()
        self._runner.run(self._arguments)
        return self._outputs

    def _compile(self, compiler: Compiler) -> None:
        self._state = state_tensors(self._owner)
        given = [*self._state.values(), *self._batch.values()]
        self._results: Batch = {}
        with torch.random.fork_rng(devices=[]):
            results = self._evaluate([tensor.detach().clone() for tensor in given])
        self._results = {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in results.items()}
        self._outputs = {key: tensor.numpy() for key, tensor in self._results.items()}
        self._tensors = [tensor.detach() for tensor in (*given, *self._results.values())]
        recording = self._record()
        self._digest, self._calls, self._next_audit = recording.digest, 0, 8
        self._arguments = [self._tensors[position] for position in recording.used]

        def traced(*arguments: Tensor) -> tuple[()]:
            used = dict(zip(recording.used, arguments, strict=True))
            self._in_place(*(used.get(position, tensor) for position, tensor in enumerate(self._tensors)))
            return ()

        try:
            self._runner = compiler.load(self.name, self._digest, traced, self._arguments)
        except Exception as error:
            log.debug("Compiling failed", exc_info=True)
            summary = next(iter(str(error).strip().splitlines()), "")
            raise UntraceableError(f"compiling it failed ({type(error).__name__}: {summary})") from error

    def _evaluate(self, tensors: Any) -> Batch:
        """The function, with every tensor that it may touch passed in: the state, then the batch."""
        state = dict(zip(self._state, tensors, strict=False))
        batch = dict(zip(self._batch, tensors[len(state) :], strict=False))
        with substituted(self._owner, state):
            return self._function(batch)

    def _in_place(self, *tensors: Tensor) -> None:
        results = self._evaluate(tensors)
        for key, destination in zip(self._results, tensors[len(tensors) - len(self._results) :], strict=True):
            destination.copy_(results[key].detach())

    def _record(self) -> Recording:
        return Recording(self._in_place, [tensor.clone() for tensor in self._tensors])

    def _audit(self) -> None:
        """Python values freeze when a step is compiled. Notice, at ever longer intervals, if one has moved since."""
        self._next_audit *= 32
        if self._record().digest != self._digest:
            raise RunError(
                f"{self.name} depends on a Python value that has changed since it was compiled. Keep that value "
                "in a buffer or a schedule, or run with --set meta.compile=false."
            )
