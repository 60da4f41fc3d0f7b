"""A function's operations as plain data, which another process can run without the code that made them."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Name:
    """Stands for a tensor: an input, or what an earlier operation has returned."""

    number: int


class Operation(NamedTuple):
    function: str  # as in "aten.add.Tensor"
    args: Any
    kwargs: dict[str, Any]
    results: list[Name | None]


@dataclass(frozen=True)
class Program:
    """Call it with tensors like its `inputs`, which it changes in place."""

    inputs: list[Name]
    operations: list[Operation]

    def __call__(self, *inputs: Tensor) -> tuple[()]:
        tensors = dict(zip(self.inputs, inputs, strict=True))

        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return [filled(item) for item in value]
            return tensors[value] if isinstance(value, Name) else value

        for function, args, kwargs, names in self.operations:
            if function == LITERAL:
                results = torch.tensor(*args, **kwargs)
            else:
                operation: Any = reduce(getattr, function.split("."), torch.ops)
                results = operation(*filled(args), **{key: filled(value) for key, value in kwargs.items()})
            returned = results if isinstance(results, list | tuple) else [results]
            tensors |= {name: tensor for name, tensor in zip(names, returned, strict=True) if name}
        return ()


LITERAL = "literal"  # the function of an operation that makes a tensor from a list of numbers
