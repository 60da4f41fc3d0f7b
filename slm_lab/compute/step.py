"""A step: one function of a module's state and a batch, on the quickest backend that gives the right result."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import nn

from slm_lab.compute import trace
from slm_lab.compute.backends import Backend, Columns, Eager, Recorded, as_batch
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.device import DeviceCopy, OnDevice
from slm_lab.compute.functional import Batch, Functional
from slm_lab.compute.python_values import PythonValues, has_users_code
from slm_lab.compute.recording import TooLargeError, UntraceableError, failure_of
from slm_lab.spec.errors import RunError

__all__ = ["Batch", "Columns", "Step", "as_batch"]


class Step:
    """Runs `function(batch)`, which may read the owner's tensors and change them in place.

    Once a Python value that it reads has changed, it runs eagerly, and so follows that value.
    """

    @torch.inference_mode(False)  # a saved policy may first act within it
    def __init__(
        self,
        name: str,
        owner: nn.Module,
        function: Callable[[Batch], Batch],
        example: Columns,
        compiler: Compiler,
        compiled_from: int = 0,
        device_copy: DeviceCopy | None = None,
    ) -> None:
        """Where the compiler is enabled, the step is compiled from the frame `compiled_from` on."""
        self.name, self._function, self._owner = name, function, owner
        self._compiler, self._compiled_from, self._device_copy = compiler, compiled_from, device_copy
        self._batch = as_batch({key: np.asarray(column) for key, column in example.items()})
        self._backend = self._eager()
        self.inputs = self._backend.inputs
        self._functional: Functional | None = None
        self._python_values: PythonValues | None = None
        self._awaits_build = compiler.enabled and not device_copy
        try:
            self._choose_backend()
        except UntraceableError as reason:
            self._run_eagerly(reason)
        except Exception as error:
            if isinstance(error, RunError) or not has_users_code(owner):
                raise
            self._run_eagerly(failure_of("tracing", error))  # if the fault is in the code, that raises it again

    @property
    def is_traced(self) -> bool:
        """Whether its function's Python code is skipped, for a trace or for compiled code."""
        return isinstance(self._backend, Recorded)

    def __call__(self, columns: Mapping[str, np.ndarray]) -> Columns:
        """Run on these columns, and on what the other `inputs` hold. The result is valid until the next call."""
        try:
            if self._python_values and (
                name := self._python_values.changed() or self._compiler.changing.get(self.name)
            ):
                self._compiler.refuse_changing(self.name, name)
            if self._awaits_build and self._compiler.now() >= self._compiled_from:
                self._compile()
        except UntraceableError as reason:
            self._run_eagerly(reason)
        return self._backend(columns)

    def _choose_backend(self) -> None:
        if self._device_copy:
            if has_users_code(self._owner):  # a CUDA graph freezes Python values too
                self._record()
            self._backend = OnDevice(self.name, self._device_copy, self._function, self._batch)
        elif self._awaits_build and self._compiler.now() >= self._compiled_from:
            self._compile()
        else:
            if self._awaits_build:
                self._compiler.prepare(self._record())
            if self._compiler.traces:
                self._trace()

    def _eager(self) -> Backend:
        if self._device_copy:
            return OnDevice(self.name, self._device_copy, self._function, self._batch, captures=False)
        return Eager(self._batch, self._function)

    def _run_eagerly(self, reason: UntraceableError) -> None:
        self._backend, self._awaits_build = self._eager(), False
        self._functional = self._python_values = None
        self._compiler.explain(f"{self.name} runs eagerly, because {reason}.")

    def _record(self, most_bytes: float = math.inf) -> Functional:
        functional = Functional(self.name, self._owner, self._function, self._batch, most_bytes)
        self._compiler.keep_watch(self.name, functional)
        self._functional, self._python_values = functional, functional.python_values
        return functional

    def _trace(self) -> None:
        try:
            functional = self._record(trace.MOST_BYTES)
        except TooLargeError:
            return
        traced = trace.Trace(functional, functional.arguments, rehearses=bool(functional.python_values))
        self._backend = Recorded(self._batch, functional, traced.run)

    @torch.inference_mode(False)
    def _compile(self) -> None:
        self._awaits_build, started = False, time.perf_counter()
        try:
            functional = self._record()
            repeat = partial(self._compiler.load(self.name, functional), functional.arguments)
            self._backend = Recorded(self._batch, functional, repeat)
        finally:
            self._compiler.seconds += time.perf_counter() - started
