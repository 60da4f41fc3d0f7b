"""A net's parameters as one flat tensor, so that an optimiser step or a target sync is a few operations."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from slm_lab.compute.recording import UntraceableError


class FlatWeights(nn.Module):
    """Owns the storage of some modules' parameters. They stay ordinary parameters, viewing `flat`."""

    flat: Tensor

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        slots = {
            parameter: (owner, name)
            for module in modules
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        # Odd sizes go last, which keeps the large matrices aligned for vector loads.
        parameters = sorted(slots, key=lambda parameter: parameter.numel() % 16 != 0)
        self._slots = [slots[parameter] for parameter in parameters]
        self._shapes = [parameter.shape for parameter in parameters]
        self.register_buffer("flat", torch.cat([parameter.detach().flatten() for parameter in parameters]))
        for parameter, view in zip(parameters, self.split(self.flat), strict=True):
            parameter.data = view

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat tensor, in the order and shapes of `current()`."""
        pieces = flat.split([shape.numel() for shape in self._shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def current(self) -> list[Tensor]:
        """The tensors that the modules compute with now: their parameters, or stand-ins during a trace."""
        return [getattr(owner, name) for owner, name in self._slots]


class Target(nn.Module):
    """A lagging copy of a net, which takes no gradients and is always in evaluation mode."""

    def __init__(self, net: nn.Module, weights: FlatWeights) -> None:
        """`weights` must hold exactly the parameters of `net`."""
        super().__init__()
        self.net = copy.deepcopy(net).eval()
        self.weights = FlatWeights(self.net)
        self.net.requires_grad_(False)
        self._followed = (weights, list(zip(self.net.buffers(), net.buffers(), strict=True)))

    def forward(self, *inputs: object) -> Tensor:
        return self.net(*inputs)

    def follow(self, fraction: float, live: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        """Move this fraction of the way to the online net. Running statistics are copied whole.

        `live` gives the tensor that steps use in place of each.
        """
        online, buffers = self._followed
        live(self.weights.flat).lerp_(live(online.flat), fraction)
        for own, followed in buffers:
            live(own).copy_(live(followed))


def state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """All that a module keeps, each storage once: its buffers, and any parameter outside a FlatWeights."""
    flattened = {id(tensor) for part in module.modules() if isinstance(part, FlatWeights) for tensor in part.current()}
    loose = {name: parameter for name, parameter in module.named_parameters() if id(parameter) not in flattened}
    return dict(module.named_buffers()) | loose


@contextmanager
def substituted(module: nn.Module, state: dict[str, Tensor]) -> Iterator[None]:
    """Have a module compute with these tensors in place of `state_tensors(module)`.

    `torch.func.functional_call` would do, but it does not restore a submodule that has two parents.
    """
    stand_in = {id(tensor): state[name] for name, tensor in state_tensors(module).items()}
    for part in module.modules():
        if isinstance(part, FlatWeights):
            for parameter, view in zip(part.current(), part.split(stand_in[id(part.flat)]), strict=True):
                stand_in[id(parameter)] = view.detach().requires_grad_(parameter.requires_grad)
    tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    originals = [dict(table) for table in tables]
    for table in tables:
        table.update({name: stand_in[id(tensor)] for name, tensor in table.items() if tensor is not None})
    try:
        yield
        if any(
            table[name] is not stand_in.get(id(tensor))
            for table, own in zip(tables, originals, strict=True)
            for name, tensor in own.items()
        ):
            raise UntraceableError("it assigns to a buffer, where it should change it in place")
    finally:
        for table, own in zip(tables, originals, strict=True):
            table.update(own)
