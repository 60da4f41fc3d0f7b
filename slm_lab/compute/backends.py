"""The ways to run a step. `device.OnDevice` and `stacked.StackedStep` are two more."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from slm_lab.compute.functional import Batch, Functional

Columns = dict[str, np.ndarray]


def as_batch(columns: Mapping[str, np.ndarray]) -> Batch:
    """Contiguous copies of arrays as tensors, with float64 narrowed to float32."""
    batch = {}
    for name, column in columns.items():
        dtype = torch.float32 if column.dtype == np.float64 else getattr(torch, column.dtype.name)
        batch[name] = torch.empty(column.shape, dtype=dtype)
        batch[name].numpy()[...] = column
    return batch


class Backend:
    """Runs a step on `inputs`, whose shapes, types and strides are fixed.

    Compiled code does not check what it is given, so a caller's arrays are always copied into those.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.inputs = {key: tensor.numpy() for key, tensor in batch.items()}

    def __call__(self, columns: Mapping[str, np.ndarray]) -> Columns:
        """Run on these columns, and on what the other `inputs` hold. The result is valid until the next call."""
        inputs = self.inputs
        for key, column in columns.items():
            inputs[key][...] = column
        return self.run()

    def run(self) -> Columns:
        raise NotImplementedError


class Eager(Backend):
    def __init__(self, batch: Batch, function: Callable[[Batch], Batch]) -> None:
        super().__init__(batch)
        self._function = function

    def run(self) -> Columns:
        return {key: tensor.detach().numpy() for key, tensor in self._function(dict(self.batch)).items()}


class Recorded(Backend):
    """Skips the function's Python code. `repeat` runs its operations, from a trace or as compiled code."""

    def __init__(self, batch: Batch, functional: Functional, repeat: Callable[[], object]) -> None:
        super().__init__(batch)
        self._functional, self._repeat = functional, repeat
        self._results = {key: tensor.numpy() for key, tensor in functional.results.items()}

    def run(self) -> Columns:
        self._functional.count_call()
        self._repeat()
        return self._results
