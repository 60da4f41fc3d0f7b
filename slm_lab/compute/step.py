"""A step: one function of a module's state and a batch, run eagerly, from a trace, or compiled whole."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slm_lab.compute import trace
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.device import DeviceStep
from slm_lab.compute.functional import Batch, Functional
from slm_lab.compute.recording import UntraceableError

log = logging.getLogger(__name__)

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
    `inputs`, whose shapes, types and strides are fixed by the example. An owner with `twins` runs on their device.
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
    ) -> None:
        """Where the compiler is enabled, the step is compiled from the frame `compiled_from` on."""
        self.name, self._function, self._owner = name, function, owner
        self._compiler, self._compiled_from = compiler, compiled_from
        self._batch = as_batch({key: np.asarray(column) for key, column in example.items()})
        self.inputs = {key: tensor.numpy() for key, tensor in self._batch.items()}
        self._run: Callable[[], object] | None = None
        twins = getattr(owner, "twins", None)
        self._on_device = twins and DeviceStep(name, twins, function, self._batch)
        self._awaits_build = compiler.enabled and not twins
        if self._awaits_build and compiler.now() >= compiled_from:
            self._compile()
            return
        if self._awaits_build:
            with suppress(UntraceableError):  # it is explained when the step is due
                compiler.prepare(Functional(name, owner, function, self._batch))
        if compiler.traces and not twins and trace.is_built_in(owner):
            with suppress(UntraceableError):
                functional = Functional(name, owner, function, self._batch, trace.MOST_BYTES)
                self._bind(functional, trace.Trace(functional, functional.arguments).run)

    @property
    def is_traced(self) -> bool:
        """Whether its function's Python code is skipped, for a trace or for compiled code."""
        return self._run is not None

    def __call__(self, columns: Mapping[str, np.ndarray]) -> Columns:
        """Run on these columns, and on what the other `inputs` hold. The result is valid until the next call."""
        if self._on_device:
            return self._on_device(columns)
        inputs = self.inputs
        for key, column in columns.items():
            inputs[key][...] = column
        if self._awaits_build and self._compiler.now() >= self._compiled_from:
            self._compile()
        if self._run is None:
            return {key: tensor.detach().numpy() for key, tensor in self._function(dict(self._batch)).items()}
        self._functional.audit()
        self._run()
        return self._outputs

    def _bind(self, functional: Functional, run: Callable[[], object]) -> None:
        self._functional, self._run = functional, run
        self._outputs = {key: tensor.numpy() for key, tensor in functional.results.items()}

    @torch.inference_mode(False)
    def _compile(self) -> None:
        self._awaits_build, started = False, time.perf_counter()
        try:
            functional = Functional(self.name, self._owner, self._function, self._batch)
            self._bind(functional, partial(self._load(functional).run, functional.arguments))
        except UntraceableError as reason:
            log.warning("%s runs eagerly, because %s.", self.name, reason)
        finally:
            self._compiler.seconds += time.perf_counter() - started

    def _load(self, functional: Functional) -> Any:
        try:
            return self._compiler.load(self.name, functional)
        except Exception as error:
            log.debug("Compiling failed", exc_info=True)
            summary = next(iter(str(error).strip().splitlines()), "")
            raise UntraceableError(f"compiling it failed ({type(error).__name__}: {summary})") from error
