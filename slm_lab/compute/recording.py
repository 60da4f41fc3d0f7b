"""A fingerprint of what a function computes: its operations, constants, shapes and data flow.

The compile cache is keyed by it. Any edit that changes the arithmetic changes the key, in whatever module it was
made, and no other edit does. Recording takes milliseconds, where an FX graph must first import the compiler.
"""

import hashlib
import math
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slm_lab.compute.program import LITERAL, Name, Operation, Program
from slm_lab.compute.torch_internals import DispatchMode
from slm_lab.spec.registry import is_users_module


class UntraceableError(Exception):
    """A step cannot be compiled. The message completes "it runs eagerly, because"."""

    def __init__(self, reason: str, is_located: bool = False) -> None:
        super().__init__(reason)
        self._is_located = is_located

    def __str__(self) -> str:
        """With the line of the user's code that it came from, if there is one."""
        frames = [
            f" ({Path(frame.f_code.co_filename).name}, line {line})"
            for frame, line in traceback.walk_tb(self.__traceback__)
            if is_users_module(str(frame.f_globals.get("__name__")))
        ]
        return super().__str__() + (frames[-1] if frames and not self._is_located else "")


class TooLargeError(UntraceableError):
    """A trace would gain nothing."""


def failure_of(work: str, error: Exception) -> UntraceableError:
    summary = next(iter(str(error).strip().splitlines()), "")
    failure = UntraceableError(f"{work} it failed ({type(error).__name__}: {summary})")
    return failure.with_traceback(error.__traceback__)


class Watching(DispatchMode):
    """Has `operate` run each of a function's operations, those of its backward pass too."""

    _one_at_a_time = threading.RLock()  # torch notes that a mode is on for all threads alike

    def watch(self, function: Callable[..., Any], inputs: Sequence[Tensor], on_copies: bool = False) -> Any:
        """It is the same whatever mode the caller has torch in, and leaves the random generator where it was."""
        self._random_state: Tensor | None = None
        try:
            with self._one_at_a_time, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                inputs = [tensor.detach().clone() for tensor in inputs] if on_copies else inputs
                self.begin(inputs)
                with self:
                    return function(*inputs)
        finally:
            if self._random_state is not None:  # and only then, since other threads may be drawing
                torch.set_rng_state(self._random_state)

    def begin(self, inputs: Sequence[Tensor]) -> None:
        """Be shown the tensors that the function gets."""

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._random_state is None and torch.Tag.nondeterministic_seeded in func.tags:
            self._random_state = torch.get_rng_state()
        return self.operate(func, args, kwargs or {})


class StepRecording(Watching):
    """Runs `function` on copies of `inputs`. `digest` is its fingerprint, and `used` the positions of those it needs.

    `program` does what it did, given only those.
    It gives up on a function that computes more than `most_bytes`.
    """

    def __init__(self, function: Callable[..., object], inputs: Sequence[Tensor], most_bytes: float = math.inf) -> None:
        super().__init__()
        self._order: dict[int, int] = {}  # tensors renumbered by first use, so that unused inputs do not count
        self._hash, self._room = hashlib.sha256(), most_bytes
        self._operations: list[Operation] = []
        self.watch(function, inputs, on_copies=True)
        self.digest = self._hash.hexdigest()
        self.used = [number for number in self._order if number < len(inputs)]
        self.program = Program([Name(number) for number in self.used], self._operations)

    def begin(self, inputs: Sequence[Tensor]) -> None:
        self._seen = list(inputs)  # keeps every tensor alive, so that no id is reused
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _depends_on_values(func, args):
            raise UntraceableError(f"its Python code depends on a tensor's value ({func})")
        if func is torch.ops.aten.lift_fresh.default:  # a literal, as in torch.tensor([1, 2])
            self._hash.update(repr(args[0].tolist()).encode())
            self._number(args[0])
            literal = [args[0].tolist()], {"dtype": args[0].dtype}
            self._operations.append(Operation(LITERAL, *literal, [self._named(args[0])]))
        self._hash.update(repr((str(func), self._describe(args), self._describe(list(kwargs.items())))).encode())
        result = func(*args, **kwargs)
        returned = result if isinstance(result, list | tuple) else [result]
        for tensor in returned:
            if isinstance(tensor, Tensor):
                self._room -= 0 if func.is_view or id(tensor) in self._numbers else tensor.nbytes
                self._number(tensor)
        if func is not torch.ops.aten.lift_fresh.default:
            names = [self._named(tensor) if isinstance(tensor, Tensor) else None for tensor in returned]
            named = {key: self._named(value) for key, value in kwargs.items()}
            self._operations.append(Operation(str(func), self._named(args), named, names))
        if self._room < 0:
            raise TooLargeError("it is too large")
        return result

    def _number(self, tensor: Tensor) -> None:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self._seen)
            self._order[len(self._seen)] = len(self._order)
            self._seen.append(tensor)

    def _named(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._named(item) for item in value]
        return Name(self._numbers[id(value)]) if isinstance(value, Tensor) else value

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._numbers:
            raise UntraceableError("it uses a tensor that is neither a parameter, a buffer nor in the batch")
        order = self._order.setdefault(self._numbers[id(value)], len(self._order))
        return order, value.dtype, tuple(value.shape), value.stride()


def _depends_on_values(func: Any, args: Any) -> bool:
    """Whether it hands a value to Python, or its result's shape depends on one."""
    if func is torch.ops.aten.index.Tensor:  # only a mask picks an unknown number of entries
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
