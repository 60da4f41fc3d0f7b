"""K-FAC: natural gradients from Kronecker factors of the Fisher matrix (Martens and Grosse 2015, arXiv:1503.05671).

Convolutions follow Grosse and Martens 2016, arXiv:1602.01407. The trust region is that of Wu et al. 2017.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from slm_lab.compute.optimizers import SGD, Optimizer


class KFACHyper(Protocol):
    stat_decay: Tensor
    damping: Tensor
    kl_clip: Tensor


class Factor(nn.Module):
    """A running second-moment matrix, and its latest eigendecomposition."""

    moment: Tensor
    basis: Tensor
    spectrum: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moment", torch.zeros(size, size))
        self.register_buffer("basis", torch.eye(size))
        self.register_buffer("spectrum", torch.ones(size))

    def decompose(self) -> None:
        spectrum, basis = torch.linalg.eigh(self.moment.double())  # float32 may fail to converge on dead units
        self.spectrum.copy_(spectrum * (spectrum > 1e-6))
        self.basis.copy_(basis)


def _as_rows(layer: Any, inputs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A row for each use of the layer's weights: each sample, and each position in an image or a sequence."""
    inputs, gradient = inputs.float(), gradient.float()
    if isinstance(layer, nn.Conv2d):
        patches = nn.functional.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)  # type: ignore[arg-type]
        inputs, gradient = patches.movedim(1, -1), gradient.movedim(1, -1)
    return inputs.flatten(0, -2), gradient.flatten(0, -2)


class KFAC(Optimizer):
    """Momentum SGD along the natural gradient, shortened so that the policy moves by about `kl_clip` at most.

    Call `measure` before each step, and `decompose` now and then.
    """

    measured: Tensor

    def __init__(self, modules: Sequence[nn.Module], settings: SGD, max_norm: float | None, hyper: KFACHyper) -> None:
        super().__init__(modules, settings, max_norm)
        parts = dict.fromkeys(part for module in modules for part in module.modules())
        self._layers = [part for part in parts if isinstance(part, nn.Linear | nn.Conv2d)]
        self._hyper, self._momentum = [hyper], settings.momentum
        self.inputs: Any = nn.ModuleList(Factor(layer.weight[0].numel()) for layer in self._layers)
        self.outputs: Any = nn.ModuleList(Factor(len(layer.weight)) for layer in self._layers)
        self.register_buffer("measured", torch.zeros(()))

    def measure(self, log_likelihood: Callable[[], Tensor]) -> None:
        """Update the factors. The function runs the nets, and gives the log-likelihood [N] of draws from them."""
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []
        hooks = [
            layer.register_forward_hook(lambda layer, given, result: calls.append((layer, given[0], result)))
            for layer in self._layers
        ]
        try:
            likelihood = log_likelihood()
        finally:
            for hook in hooks:
                hook.remove()
        gradients = torch.autograd.grad(likelihood.sum(), [result for _, _, result in calls])
        with torch.no_grad():
            rate = torch.where(self.measured.add_(1) == 1, 1.0, 1 - self._hyper[0].stat_decay)
            for layer, into, out_of in zip(self._layers, self.inputs, self.outputs, strict=True):
                uses = [
                    _as_rows(layer, given, g)
                    for (called, given, _), g in zip(calls, gradients, strict=True)
                    if called is layer
                ]
                inputs, gradient = (torch.cat(rows) for rows in zip(*uses, strict=True))
                into.moment.lerp_(inputs.T @ inputs / len(inputs), rate)
                out_of.moment.lerp_(gradient.T @ gradient / len(likelihood), rate)

    def decompose(self) -> None:
        for factor in (*self.inputs, *self.outputs):
            factor.decompose()

    def natural_gradient(self, gradient: Tensor) -> Tensor:
        """(F + damping)⁻¹ times a flat gradient. Weights and biases are separate blocks of F."""
        damping = self._hyper[0].damping
        parts_by_id = {
            id(p): part for p, part in zip(self.weights.current(), self.weights.split(gradient), strict=True)
        }
        # What belongs to no layer is a Gaussian's log deviation, whose Fisher information is exactly 2.
        natural = {key: part / (2 + damping) for key, part in parts_by_id.items()}
        for layer, into, out_of in zip(self._layers, self.inputs, self.outputs, strict=True):
            rotated = out_of.basis.T @ parts_by_id[id(layer.weight)].flatten(1) @ into.basis
            scaled = rotated / (out_of.spectrum[:, None] * into.spectrum + damping)
            natural[id(layer.weight)] = out_of.basis @ scaled @ into.basis.T
            if layer.bias is not None:
                natural[id(layer.bias)] = out_of.basis @ (
                    parts_by_id[id(layer.bias)] @ out_of.basis / (out_of.spectrum + damping)
                )
        return torch.cat([part.flatten() for part in natural.values()])

    def descend(self, gradient: Tensor) -> None:
        natural = self.natural_gradient(gradient)
        divergence = self.lr**2 * (natural * gradient).sum()
        shrink = (self._hyper[0].kl_clip / divergence.clamp(min=1e-30)).sqrt().clamp(max=1)
        super().descend(natural * shrink * (1 - self._momentum))
