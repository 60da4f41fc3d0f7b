"""A net's parameters as one flat tensor, so that an optimiser step or a target sync is a few operations."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from slm_lab.compute.recording import UntraceableError
from slm_lab.compute.torch_internals import tensor_tables
from slm_lab.spec.registry import is_users
from slm_lab.spec.values import is_tensor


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
        self._views = self.split(self.flat)
        for parameter, view in zip(parameters, self._views, strict=True):
            parameter.data = view

    def reattach(self) -> None:
        """Take in the value of any parameter whose `data` has been assigned to, and make it a view again."""
        for parameter, view in zip(self.current(), self._views, strict=True):
            if isinstance(parameter, nn.Parameter) and parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())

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
        # Where each running statistic is kept in the two nets. A user's code may assign new tensors there.
        self._followed = (
            weights,
            [
                (table, online_table, name)
                for module, online in zip(self.net.modules(), net.modules(), strict=True)
                for table, online_table in (
                    (tensor_tables(module)[1], tensor_tables(online)[1]),
                    (vars(module), vars(online)),
                )
                for name, value in table.items()
                if is_tensor(value) and not value.requires_grad
            ],
        )

    def forward(self, *inputs: object) -> Tensor:
        return self.net(*inputs)

    def follow(self, fraction: float, live: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        """Move this fraction of the way to the online net. Running statistics are copied whole.

        `live` gives the tensor that steps use in place of each.
        """
        online, statistics = self._followed
        live(self.weights.flat).lerp_(live(online.flat), fraction)
        for table, online_table, name in statistics:
            live(table[name]).copy_(live(online_table[name]).detach())


def registered_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's buffers, and any parameter outside a FlatWeights. So each storage is there once."""
    flattened = {id(tensor) for part in module.modules() if isinstance(part, FlatWeights) for tensor in part.current()}
    loose = {name: parameter for name, parameter in module.named_parameters() if id(parameter) not in flattened}
    return dict(module.named_buffers()) | loose


def state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """All that a step may read or change: the registered tensors, and those that are plain attributes."""
    tensors = registered_tensors(module)
    known = {id(tensor) for tensor in tensors.values()}
    for prefix, part in module.named_modules():
        for name, value in vars(part).items() if is_users(type(part)) else ():
            if is_tensor(value) and value.is_leaf and id(value) not in known:
                tensors[f"{prefix}.{name}".lstrip(".")] = value
                known.add(id(value))
    return tensors


@contextmanager
def substituted(module: nn.Module, state: dict[str, Tensor]) -> Iterator[None]:
    """Have a module compute with these tensors in place of `state_tensors(module)`.

    `torch.func.functional_call` would do, but it does not restore a submodule that has two parents.
    """
    stand_in = {
        id(tensor): state[name].detach().requires_grad_() if tensor.requires_grad else state[name]
        for name, tensor in state_tensors(module).items()
        if name in state
    }
    for part in module.modules():
        if isinstance(part, FlatWeights):
            for parameter, view in zip(part.current(), part.split(stand_in[id(part.flat)]), strict=True):
                stand_in[id(parameter)] = view.detach().requires_grad_(parameter.requires_grad)
    tables = [table for part in module.modules() for table in (*tensor_tables(part), vars(part))]
    places = [(table, name, tensor) for table in tables for name, tensor in table.items() if id(tensor) in stand_in]
    addresses = {key: tensor.data_ptr() for key, tensor in stand_in.items()}
    for table, name, tensor in places:
        table[name] = stand_in[id(tensor)]
    try:
        yield
        for table, name, tensor in places:
            if table[name] is not stand_in[id(tensor)] or table[name].data_ptr() != addresses[id(tensor)]:
                raise UntraceableError(f"it assigns to the tensor {name}, where it should change it in place")
    finally:
        for table, name, tensor in places:
            table[name] = tensor


def leaves_behind(loss: Tensor) -> set[int]:
    """The identities of the tensors that get a gradient from a loss."""
    nodes, waiting = set[Node](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}
