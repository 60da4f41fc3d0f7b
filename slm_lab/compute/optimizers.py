"""Optimisers over flat weights.

Adam, AdamW, RMSprop and SGD are written out as tensor arithmetic, so that they compile with the loss. They follow
`torch.optim` exactly. Any other optimiser of `torch.optim` runs as it is, eagerly.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import BeforeValidator, ConfigDict, Field, SerializeAsAny
from torch import Tensor, nn

from slm_lab.compute.recording import UntraceableError
from slm_lab.compute.weights import FlatWeights
from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.spec.settings import NonNegative, Real, Settings

Decay = Annotated[Real, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    """An optimiser's name and arguments."""

    moments: ClassVar[int] = 0

    name: str
    lr: NonNegative = 1e-3
    """Learning rate."""

    def descend(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], unbias: Tensor, lr: Tensor) -> None:
        """Take one step in place."""
        raise NotImplementedError

    def unbias(self, count: Tensor) -> Tensor:
        """What corrects the moments of step number `count` for their start at 0."""
        return torch.ones(2)


class Adam(OptimSettings):
    moments = 2

    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    def decay(self, weights: Tensor, gradient: Tensor, lr: Tensor) -> Tensor:
        return gradient.add(weights, alpha=self.weight_decay)

    def descend(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], unbias: Tensor, lr: Tensor) -> None:
        if self.weight_decay:
            gradient = self.decay(weights, gradient, lr)
        (mean, square), (beta1, beta2) = moments, self.betas
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        weights.sub_(lr * unbias[0] * mean / (square.sqrt() * unbias[1] + self.eps))

    def unbias(self, count: Tensor) -> Tensor:
        return torch.stack([1 / (1 - self.betas[0] ** count), (1 - self.betas[1] ** count).rsqrt()]).float()


class AdamW(Adam):
    weight_decay: NonNegative = 0.01

    def decay(self, weights: Tensor, gradient: Tensor, lr: Tensor) -> Tensor:
        weights.mul_(1 - lr * self.weight_decay)
        return gradient


class RMSprop(OptimSettings):
    moments = 2

    alpha: Decay = 0.99
    eps: NonNegative = 1e-8
    momentum: NonNegative = 0.0
    weight_decay: NonNegative = 0.0

    def descend(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], unbias: Tensor, lr: Tensor) -> None:
        if self.weight_decay:
            gradient = gradient.add(weights, alpha=self.weight_decay)
        square, velocity = moments
        direction = gradient / (square.lerp_(gradient * gradient, 1 - self.alpha).sqrt() + self.eps)
        weights.sub_(lr * (velocity.mul_(self.momentum).add_(direction) if self.momentum else direction))


class SGD(OptimSettings):
    moments = 1

    momentum: NonNegative = 0.0
    weight_decay: NonNegative = 0.0

    def descend(self, weights: Tensor, gradient: Tensor, moments: Sequence[Tensor], unbias: Tensor, lr: Tensor) -> None:
        if self.weight_decay:
            gradient = gradient.add(weights, alpha=self.weight_decay)
        weights.sub_(lr * (moments[0].mul_(self.momentum).add_(gradient) if self.momentum else gradient))


class TorchOptim(OptimSettings):
    """Any optimiser of `torch.optim`, with its own arguments."""

    model_config = ConfigDict(extra="allow")

    def build(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return getattr(torch.optim, self.name)(parameters, lr=self.lr, **(self.model_extra or {}))


def _parse_optimizer(block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    block = {"name": "Adam", **block}
    name = str(block["name"])
    known = {key: kind for key, kind in vars(torch.optim).items() if isinstance(kind, type) and key != "Optimizer"}
    if name == "Lookahead":
        inner = block.get("optimizer", "Adam")
        raise SpecError(f'the lab has no Lookahead. Use its inner optimiser alone: {{"name": {show(inner)}}}', "name")
    if name not in known:
        raise SpecError(f"unknown optimiser {show(name)}. {suggest(name.removeprefix('Global'), known)}", "name")
    parameters = inspect.signature(known[name]).parameters
    block = {"lr": parameters["lr"].default, **block}
    written_out = {kind.__name__: kind for kind in (Adam, AdamW, RMSprop, SGD)}.get(name)
    if written_out and block.keys() <= written_out.model_fields.keys():
        return written_out.parse(block)
    arguments = parameters.keys() - {"params"}
    for key in block.keys() - arguments - {"name"}:
        raise SpecError(f"{name} has no such argument. {suggest(key, arguments)}", key)
    settings = TorchOptim.parse(block)
    bias = torch.zeros(2)
    bias.grad = torch.ones(2)
    try:
        settings.build([bias]).step()
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise SpecError(f"{name} cannot train these nets: {error}") from None
    return settings


OptimSpec = Annotated[SerializeAsAny[OptimSettings], BeforeValidator(_parse_optimizer)]


class Optimizer(nn.Module):
    """Trains the parameters of some modules. Its state is in buffers, so a compiled step takes it as input."""

    count: Tensor
    unbias: Tensor
    lr: Tensor
    max_norm: Tensor
    accumulated: Tensor
    pieces: Tensor
    from_spec = ("lr", "max_norm")

    def __init__(self, modules: Sequence[nn.Module], settings: OptimSettings, max_norm: float | None) -> None:
        super().__init__()
        self.settings = settings
        self.weights = FlatWeights(*modules)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("unbias", settings.unbias(self.count + 1))
        self.register_buffer("lr", torch.tensor(settings.lr))
        self.register_buffer("max_norm", torch.tensor(max_norm or torch.inf))
        self.register_buffer("accumulated", torch.zeros_like(self.weights.flat))
        self.register_buffer("pieces", torch.zeros(()))
        self._clips = max_norm is not None
        for index in range(settings.moments):
            self.register_buffer(f"moment{index}", torch.zeros_like(self.weights.flat))
        self.torch_optimizer = settings.build(self.weights.current()) if isinstance(settings, TorchOptim) else None
        self._own_flat = [self.weights.flat]
        self.loss_checks: list[Callable[[Tensor], None]] = []  # each is shown a loss before its gradient is taken

    def get_state(self) -> list[dict[str, Any]]:
        """What a torch optimiser keeps for each parameter. All else is in buffers."""
        state = self.torch_optimizer.state if self.torch_optimizer else {}
        return [
            {key: value.numpy() if isinstance(value, Tensor) else value for key, value in state[parameter].items()}
            for parameter in (self.weights.current() if state else ())
        ]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        for parameter, saved in zip(self.weights.current(), state, strict=False):
            assert self.torch_optimizer
            self.torch_optimizer.state[parameter] = {
                key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in saved.items()
            }

    def minimize(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        """Take one step down the loss's gradient, clipped by its norm. Returns the norm before clipping."""
        return self._clip_and_descend(self._gradient(loss, retain_graph))

    def accumulate(self, loss: Tensor) -> None:
        self.accumulated.add_(self._gradient(loss, retain_graph=True))
        self.pieces.add_(1)

    def apply_accumulated(self) -> Tensor:
        """As `minimize`, on the mean of the losses given to `accumulate`."""
        norm = self._clip_and_descend(self.accumulated / self.pieces)
        self.accumulated.zero_()
        self.pieces.zero_()
        return norm

    def _gradient(self, loss: Tensor, retain_graph: bool) -> Tensor:
        for check in self.loss_checks:
            check(loss)
        parts = torch.autograd.grad(loss, self.weights.current(), retain_graph=retain_graph, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def _clip_and_descend(self, gradient: Tensor) -> Tensor:
        with torch.no_grad():
            norm = torch.linalg.vector_norm(gradient)
            self.descend(gradient * (self.max_norm / (norm + 1e-6)).clamp(max=1) if self._clips else gradient)
        return norm

    def descend(self, gradient: Tensor) -> None:
        """Take one step along a flat gradient."""
        self.count.add_(1)
        if self.torch_optimizer is None:
            moments = [getattr(self, f"moment{index}") for index in range(self.settings.moments)]
            self.settings.descend(self.weights.flat, gradient, moments, self.unbias, self.lr)
            # Kept for the next step: worked out within a step, it would be compiled into the loop over the weights.
            self.unbias.copy_(self.settings.unbias(self.count + 1))
            return
        if self.weights.flat is not self._own_flat[0]:
            raise UntraceableError(f"it uses torch's own {self.settings.name}")
        for parameter, part in zip(self.weights.current(), self.weights.split(gradient), strict=True):
            parameter.grad = part
        self.torch_optimizer.param_groups[0]["lr"] = self.lr.item()
        self.torch_optimizer.step()
