"""Turning a function of tensors into a native library, with AOTInductor."""

import hashlib
import os
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import torch
from torch import Tensor

from slm_lab.compute.torch_internals import clear_inductor_caches, compile_package, stored

_THIN = 32
_TINY = 2**16  # multiplications that take less time than a call to BLAS, whose code has left the cache by the next tick
OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",  # a multiplication and an addition in one instruction
    "cpp.vec_isa_ok": True,  # skips test compiles, which take seconds
    "aot_inductor.precompile_headers": False,  # for one run's steps, they take longer to make than they save
}


def _tanh(x: Tensor) -> Tensor:
    """A ratio of polynomials, fitted on [-8, 8] and within 4e-7 everywhere. It needs no call to a library."""
    if x.dtype != torch.float32:
        return NotImplemented
    x = x.clamp(-8, 8)
    s = x * x
    odd = 1 + s * (0.134467949 + s * (0.00357431286 + s * (2.19391165e-05 + s * 1.529245e-08)))
    even = 1 + s * (0.467801242 + s * (0.026174802 + s * (0.000341571784 + s * 8.54768997e-07)))
    return x * odd / even


def _mm(left: Tensor, right: Tensor) -> Tensor:
    """Thin products, single or batched, which BLAS does slowly as they stand: those of first and last layers."""
    if left.dtype != torch.float32:
        return NotImplemented
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    few = rows <= _THIN and left.numel() * columns <= _TINY
    if few or min(rows, inner, columns) == 1:  # as a loop, which fuses with its neighbours
        if inner > 1 and columns > 1:  # `left` is stored, or else the loop would compute it anew for each column
            left = stored(left)
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    if columns < _THIN <= min(rows, inner) and right.stride(-1) == 1:
        return left @ right.mT.contiguous().mT if left.stride(-1) == 1 else (right.mT @ left.mT).mT.contiguous()
    return NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _mm(left, right) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def ensure_built(function: Callable[..., object], inputs: Sequence[Tensor], path: Path) -> None:
    """Processes that want the same library wait for one build."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not is_intact(path):
            build_package(function, inputs, path)


def build_package(function: Callable[..., object], inputs: Sequence[Tensor], path: Path) -> None:
    """Compile a function that works in place on its inputs, and move the library to `path` in one step."""
    aten = torch.ops.aten
    rewrites: Any = {
        aten.tanh.default: _tanh,
        aten.mm.default: _mm,
        aten.bmm.default: _mm,
        aten.addmm.default: _addmm,
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        # Inductor's own caches are large, and pickled.
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=scratch),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        from torch.fx.experimental.proxy_tensor import make_fx

        clear_inductor_caches()  # they remember the folder of the last build
        # On fake tensors, a function that reads values into Python fails instead of freezing them.
        graph = make_fx(lambda *given: function(*given), rewrites, tracing_mode="fake")(*inputs)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        program = torch.export.export(graph, tuple(inputs))
        package = Path(scratch) / "step.pt2"
        compile_package(program, package, dict(OPTIONS))
        # Torch's loader would unpack the package into a temporary folder, which a worker that is ended leaves behind.
        with zipfile.ZipFile(package) as archive:
            [library] = [name for name in archive.namelist() if name.endswith((".so", ".pyd"))]
            path.with_suffix(".partial").write_bytes(archive.read(library))
    path.with_suffix(".partial").replace(path)
    path.with_suffix(".sha256").write_text(hashlib.sha256(path.read_bytes()).hexdigest())


def is_intact(path: Path) -> bool:
    """Whether a library is there as it was built. Loading one that is cut short would crash the process."""
    try:
        return path.with_suffix(".sha256").read_bytes() == hashlib.sha256(path.read_bytes()).hexdigest().encode()
    except FileNotFoundError:
        return False
