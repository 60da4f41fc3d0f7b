"""One step for many modules of one shape at once, each with its own state."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.compute.backends import Backend
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.functional import Batch, Functional
from slm_lab.compute.python_values import PythonValues
from slm_lab.compute.step import Columns, Step, as_batch
from slm_lab.compute.trace import quick_tanh

# By fingerprint, width and whether it is to be compiled: a stacked graph, and the positions of what it changes.
_graphs: dict[tuple[str, int, bool], tuple[Callable[..., object], list[int]]] = {}
_MOST_GRAPHS = 64


class StackedStep(Backend):
    """`function` of one module, traced and then run under `vmap` over `width` places.

    `state`, `inputs` and `results` have the place as their first axis. A module's state is copied into a place, and
    what the step changes is copied back, so any modules can run together. Raises UntraceableError as Functional does.
    """

    def __init__(
        self,
        name: str,
        example_owner: nn.Module,
        function: Callable[[Batch], Batch],
        example: Columns,
        width: int,
        compiler: Compiler,
        compiled: bool = True,
    ) -> None:
        """Making its graph counts as the compiler's time, even if not `compiled`."""
        started = time.perf_counter()
        self._single = Functional(name, example_owner, function, as_batch(example))
        compiler.keep_watch(name, self._single)
        self._name, self._compiler = name, compiler
        self._python_values: WeakKeyDictionary[nn.Module, PythonValues] = WeakKeyDictionary()
        holder, arrays = nn.Module(), {}
        for index, (role, tensor) in enumerate(zip(self._single.roles, self._single.arguments, strict=True)):
            holder.register_buffer(
                str(index), stacked := tensor.expand(width, *tensor.shape).clone(memory_format=torch.contiguous_format)
            )
            arrays[role] = stacked.numpy()
        self.state, inputs, self.results = (
            {name: array for (role, name), array in arrays.items() if role == wanted}
            for wanted in ("state", "batch", "result")
        )
        super().__init__({key: torch.from_numpy(array) for key, array in inputs.items()})
        builder = compiler if compiled else compiler.without_builds()
        if (key := (self._single.digest, width, builder.enabled)) not in _graphs:
            if len(_graphs) == _MOST_GRAPHS:
                del _graphs[next(iter(_graphs))]
            graph, changed = _pure_graph(self._single)
            _graphs[key] = _stack(graph, list(holder.buffers()), builder.enabled), changed
        stacked_graph, changed = _graphs[key]
        self._changed = [name for role, name in (self._single.roles[index] for index in changed) if role == "state"]
        compiler.seconds += time.perf_counter() - started

        def run(_: Batch) -> Batch:
            stacked_graph(*holder.buffers())
            return {}

        self._step = Step(f"{name} × {width}", holder, run, {}, builder)

    def require_alike(self, owners: Iterable[nn.Module]) -> None:
        """Raise UntraceableError unless these modules have the Python values that the step was recorded with."""
        if not (recorded := self._single.python_values):
            return
        for owner in owners:
            if owner not in self._python_values:
                values, expected = recorded.of_another(owner), recorded.checksums()
                for name, checksum in values.checksums().items():
                    if expected.get(name) != checksum:
                        self._compiler.refuse_changing(self._name, name)
                self._python_values[owner] = values
            if changed := self._python_values[owner].changed():
                self._compiler.refuse_changing(self._name, changed)

    def load(self, place: int, state: Mapping[str, np.ndarray]) -> None:
        for name, stacked in self.state.items():
            stacked[place] = state[name]

    def store(self, place: int, state: Mapping[str, np.ndarray]) -> None:
        for name in self._changed:
            state[name][...] = self.state[name][place]

    def run(self) -> Columns:
        self._single.count_call()
        self._step({})
        return self.results


def _pure_graph(function: Functional) -> tuple[Any, list[int]]:
    """The function as a graph that changes only its arguments, and only at its end; and their positions.

    A function that calls autograd cannot go under `vmap`, but the operations that it runs can.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    aten = torch.ops.aten
    rewrites: Any = {aten.copy.default: lambda old, new, *_: new.to(old.dtype).expand(old.shape)}  # `vmap` lacks it
    examples: list[Tensor] = [tensor.clone() for tensor in function.arguments]
    with torch.random.fork_rng(devices=[]):
        pure = torch.func.functionalize(make_fx(lambda *given: function(*given))(*examples))
        graph = make_fx(pure, rewrites)(*examples)
    graph.graph.eliminate_dead_code()
    for node in graph.graph.nodes:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "memory_format"}
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # under `vmap` the strides are not those of the trace
    graph.recompile()
    written = {node.args[0] for node in graph.graph.find_nodes(op="call_function", target=aten.copy_.default)}
    return graph, [index for index, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node in written]


def _stack(graph: Any, stacked: list[Tensor], compiled: bool) -> Callable[..., object]:
    """The graph under `vmap`, traced once more, so that running it costs only its batched operations."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def run(*tensors: Tensor) -> tuple[()]:
        torch.vmap(lambda *arguments: (graph(*arguments), arguments[0])[1], randomness="different")(*tensors)
        return ()

    traced = make_fx(run, {} if compiled else {torch.ops.aten.tanh.default: quick_tanh}, tracing_mode="fake")(*stacked)
    for node in traced.graph.nodes:
        if _does_nothing(node):
            node.replace_all_uses_with(node.args[0])
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced.forward


def _does_nothing(node: Any) -> bool:
    """Half of what `vmap` leaves is a view in the same shape, or a product with 1."""
    aten = torch.ops.aten
    if node.target in (aten.detach.default, aten.view.default, aten._unsafe_view.default, aten.expand.default):
        return bool(node.meta["val"].shape == node.args[0].meta["val"].shape)
    return node.target is aten.mul.Scalar and type(node.args[1]) is int and node.args[1] == 1
