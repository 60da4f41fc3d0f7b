"""Every private name of torch that the lab uses. They are why `pyproject.toml` has an upper bound on torch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

NATIVE_LIBRARY = torch._C.__file__
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # that torch keeps in every module


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second


def schema_of(operation: Any) -> Any:
    return operation._schema


def python_binding(name: str) -> Callable[..., object] | None:
    return getattr(torch._C._VariableFunctions, name, None)


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's parameters and its buffers."""
    return module._parameters, module._buffers


def run_plainly(calls: Iterable[Callable[[], object]]) -> None:
    """Without autograd or autocast. The public context managers take several times as long."""
    with torch._C._InferenceMode(True), torch._C._DisableAutocast():
        for call in calls:
            call()


@contextmanager
def unchecked_distributions() -> Iterator[None]:
    """Torch's distributions check their arguments' values, which no recording can do."""
    checks = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checks)


def load_library(path: Path) -> Callable[[list[Tensor]], object]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def import_inductor() -> None:
    import torch._inductor.compile_fx  # noqa: F401


def clear_inductor_caches() -> None:
    from torch._inductor.utils import clear_caches

    clear_caches()


def compile_package(program: torch.export.ExportedProgram, path: Path, options: dict[str, Any]) -> None:
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def stored(tensor: Tensor) -> Tensor:
    """In compiled code, have a tensor written to memory, and not computed anew wherever it is read."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.new_empty(tensor.shape).stride())
