"""Repeating a function's operations on the same memory: the idea of a CUDA graph, on the CPU and with no compiler.

With small nets, most of an eager step is Python, autograd, views and allocation. A trace has none of those.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from slm_lab.compute.recording import Watching
from slm_lab.compute.torch_internals import python_binding, run_plainly, schema_of, tree_leaves, tree_map_only

aten = torch.ops.aten

MOST_BYTES = 2**25  # of all that a traced step computes. Beyond that, arithmetic outweighs what a trace saves.
_QUICK_TANH_SIZE = 2048  # from which its four operations are quicker than the library's one
_ARITHMETIC = {"add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_"}
_WRITING_INTO = {
    *("mm", "addmm", "bmm", "mv", "sum", "mean", "std", "amax", "amin", "argmax", "linalg_vector_norm"),
    *("cat", "stack", "gather", "scatter_add", "_log_softmax", "_log_softmax_backward_data", "softplus_backward"),
}


def quick_tanh(x: Tensor) -> Tensor:
    """On a large tensor, several times faster than the library's tanh, and within 2e-7 of it."""
    return 2 * torch.sigmoid(2 * x) - 1 if x.dtype == torch.float32 else NotImplemented


class Trace(Watching):
    """Of a function that works in place on its `inputs`. Making it leaves them as they were."""

    def __init__(self, function: Callable[..., object], inputs: Sequence[Tensor], rehearses: bool = False) -> None:
        """One that `rehearses` runs once, so that an operation which cannot be repeated fails here."""
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        before = [tensor.clone() for tensor in inputs]
        try:
            self.watch(function, inputs)
            if rehearses:
                Watching().watch(self.run, [])
        finally:
            for tensor, kept in zip(inputs, before, strict=True):
                tensor.copy_(kept)

    def run(self) -> None:
        run_plainly(self._calls)

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.tanh.default and args[0].numel() >= _QUICK_TANH_SIZE and args[0].dtype == torch.float32:
            with self:
                return quick_tanh(*args)
        result = func(*args, **kwargs)
        if not _only_views(func, args, result):
            # Aliases keep the shapes that the tensors have now.
            self._calls.append(_call(func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result


def _only_views(func: Any, args: Any, result: Any) -> bool:
    if (
        schema_of(func).is_mutable or func is aten.lift_fresh.default
    ):  # a literal, which the function may go on to change
        return torch.Tag.inplace_view in func.tags
    given = {argument.untyped_storage() for argument in args if isinstance(argument, Tensor)}
    return any(leaf.untyped_storage() in given for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def _call(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[], object]:
    """The quickest way to run an operation again, into `result`. Torch's functions take half as long as `func`."""
    name = func.overloadpacket.__name__
    if _is_constant(func, name, args):
        return partial(result.copy_, result.clone())
    if name in ("clone", "_to_copy"):
        return partial(result.copy_, args[0])
    if name == "relu":
        return partial(torch.clamp_min, args[0], 0, out=result)
    if name in _ARITHMETIC and isinstance(args[1], int | float) and args[0].dtype in (torch.float32, torch.float64):
        args = args[0], args[0].new_tensor(args[1]), *args[2:]  # which torch would do on every call
        func = func.overloadpacket.Tensor_mode if "rounding_mode" in kwargs else func.overloadpacket.Tensor
    if schema_of(func).is_mutable:
        return partial(getattr(Tensor, name, func) if name.endswith("_") else func, *args, **kwargs)
    if isinstance(result, Tensor) and _can_write_into(func, name, result) and (into := _out_variant(func)):
        function, key = into
        return partial(function, *args, **kwargs, **{key: result})
    kept = [(place, leaf) for place, leaf in enumerate(tree_leaves(result)) if leaf is not None]

    def run_and_copy() -> None:
        new = func(*args, **kwargs)
        for place, destination in kept:
            destination.copy_(new if isinstance(new, Tensor) else new[place])

    return run_and_copy


def _can_write_into(func: Any, name: str, result: Tensor) -> bool:
    """Some other operations use their `out` as scratch space, and then give a wrong result in it."""
    is_loss_of_each = name.removesuffix("_backward") in ("mse_loss", "smooth_l1_loss") and result.dim() > 0
    return torch.Tag.pointwise in func.tags or name in _WRITING_INTO or is_loss_of_each


def _is_constant(func: Any, name: str, args: Any) -> bool:
    reads_shape_alone = name == "lift_fresh" or name.startswith("new_") or name.endswith("_like")
    reads_nothing = not any(isinstance(argument, Tensor) for argument in tree_leaves(args))
    return (reads_shape_alone or reads_nothing) and torch.Tag.nondeterministic_seeded not in func.tags


@cache
def _out_variant(func: Any) -> tuple[Callable[..., object], str] | None:
    """The form of an operation that writes into a given tensor, and the name of that argument."""
    packet = func.overloadpacket
    signature = [(argument.name, argument.type) for argument in schema_of(func).arguments]
    for other in (getattr(packet, overload) for overload in packet.overloads()):
        *given, last = schema_of(other).arguments or [None]
        matches = last and last.is_out and [(argument.name, argument.type) for argument in given] == signature
        if matches and torch.Tag.generated not in other.tags:  # a generated one only copies
            return python_binding(packet.__name__) or other, last.name
    return None
