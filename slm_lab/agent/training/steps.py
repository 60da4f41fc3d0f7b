"""Running one learner's methods as steps: eagerly, from a trace, compiled or on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.agent.normalize import StateReader
from slm_lab.agent.training.parameters import ParameterWatch
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.device import DeviceColumn, DeviceCopy
from slm_lab.compute.step import Batch, Columns, Step, as_batch
from slm_lab.compute.weights import Target, state_tensors

Update = Callable[[Batch], Batch]
Estimate = Callable[[Batch], Tensor]

_INFERENCE_BYTES = 2**21  # of states in one pass: more would fall out of the processor's cache


class Steps:
    """An agent with several learners gives each a subclass, which runs its updates together with the others'."""

    def __init__(self, owner: nn.Module, reader: StateReader, compiler: Compiler, on_policy: bool) -> None:
        self.owner, self.reader, self._compiler, self._on_policy = owner, reader, compiler, on_policy
        self.updates: dict[tuple[Update, int, int], Step] = {}
        self.device_copy: DeviceCopy | None = None
        self._mirrors = False
        self._parameters: ParameterWatch | None = None

    def watch_parameters(self) -> None:
        """For a learner with a user's code, once it is built."""
        self._parameters = ParameterWatch(self.owner)
        self.reattach()

    def reattach(self) -> None:
        """A user's code may have given a parameter other memory than that which its optimiser changes."""
        if self._parameters:
            self._parameters.reattach()

    def move_to(self, device: torch.device, mirrors: bool) -> None:
        """If it `mirrors`, the learner's own tensors are kept current, for code that uses them between steps."""
        self.device_copy, self._mirrors = DeviceCopy(self.owner, device), mirrors

    def update(self, method: Update, columns: Columns) -> Columns:
        return self.update_alone(method, columns)

    def update_each(self, method: Update, batches: Iterator[Columns]) -> Iterable[Columns]:
        return (self.update(method, columns) for columns in batches)

    def estimate(self, method: Estimate, columns: Columns, most_rows: int) -> np.ndarray:
        """As `infer`, for a method of the learner that is always given `most_rows` or fewer."""
        return self.infer(method, columns)

    def update_alone(self, method: Update, columns: Columns) -> Columns:
        key = method, len(columns), len(columns.get("state", ()))
        if key not in self.updates:
            self.updates[key] = self.new_step(method.__name__, self.prepared(method), columns, self._compiler)
        if not self._mirrors:
            return self.updates[key](columns)
        self.send()
        results = self.updates[key](columns)
        self.fetch()
        return results

    def new_step(self, name: str, function: Update, example: Columns, compiler: Compiler, turn: int = 1) -> Step:
        """Builds take turns in the background, so a later `turn` changes over to compiled code at a later frame."""
        name = f"{type(self.owner).__name__}.{name}"
        return Step(name, self.owner, function, example, compiler, turn * compiler.from_frame, self.device_copy)

    def prepared(self, method: Update) -> Update:
        """An update method as a function of stored columns."""

        def run(batch: Batch) -> Batch:
            # On-policy, an update must see the very policy that acted.
            with nullcontext() if self._on_policy else self.in_mode(training=True), torch.enable_grad():
                return method(self.reader.read(batch))

        return run

    def infer(self, function: Estimate, columns: Columns) -> np.ndarray:
        copy = None if self._mirrors else self.device_copy
        size = min(max(_INFERENCE_BYTES * (32 if copy else 1) // columns["state"][0].nbytes, 1), 4096)

        def run(chunk: Batch) -> Tensor:
            return function(self.reader.read(chunk))

        if copy:
            copy.refresh()
        with torch.inference_mode():
            chunks = (
                as_batch({name: column[start : start + size] for name, column in columns.items()})
                for start in range(0, len(columns["state"]), size)
            )
            results = (copy.evaluate(run, chunk).cpu() if copy else run(chunk) for chunk in chunks)
            return np.concatenate([result.numpy() for result in results])

    @contextmanager
    def in_mode(self, training: bool, net: nn.Module | None = None) -> Iterator[None]:
        modules = self._online_modules if net is None else list(net.modules())
        _set_training(modules, training)
        try:
            yield
        finally:
            _set_training(modules, not training)

    def before_training(self) -> None:
        self.reattach()
        if self._mirrors:
            self.fetch()

    def after_training(self) -> None:
        self.reattach()
        if self._mirrors:
            self.send()

    def live(self, tensor: Tensor) -> Tensor:
        """The tensor to change in place of one of the learner's: that one, or on a GPU its copy."""
        return self.device_copy.of(tensor) if self.device_copy and not self._mirrors else tensor

    def kept_on_device(self, columns: Columns) -> Columns:
        """Columns that many minibatches are to be taken from."""
        if not self.device_copy or self._mirrors:
            return columns
        device = self.device_copy.device
        return cast(Columns, {name: DeviceColumn(tensor.to(device)) for name, tensor in as_batch(columns).items()})

    def fetch(self) -> None:
        """Bring the learner's tensors up to date with the GPU's."""
        self.reattach()
        if self.device_copy:
            self.device_copy.fetch()

    def send(self) -> None:
        if self.device_copy:
            self.device_copy.send()

    @cached_property
    def arrays(self) -> Columns:
        """Live views of all that its steps may read or change."""
        return {name: tensor.detach().numpy() for name, tensor in state_tensors(self.owner).items()}

    @cached_property
    def _online_modules(self) -> list[nn.Module]:
        modules = list(self.owner.modules())
        targets = {part for module in modules if isinstance(module, Target) for part in module.modules()}
        return [module for module in modules if module not in targets]


def _set_training(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        vars(module)["training"] = training  # `nn.Module.train` is too slow for every update
