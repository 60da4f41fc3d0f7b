"""Layers that the built-in nets share."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from slm_lab.agent.net.base import LayerSettings, Net
from slm_lab.compute.memory import require_trainable

# Below this many multiplications, converting to bfloat16 costs more than it saves.
_BFLOAT16_WORK = 2**22


class Dense(nn.Linear):
    """A linear layer that may do a large product in bfloat16. Its weights and outputs are float32."""

    def __init__(self, inputs: int, outputs: int, bfloat16: bool) -> None:
        super().__init__(inputs, outputs)
        self.bfloat16_allowed = bfloat16

    def forward(self, input: Tensor) -> Tensor:
        if self.bfloat16_allowed and input.numel() * self.out_features >= _BFLOAT16_WORK:
            return (input.bfloat16() @ self.weight.bfloat16().T).float() + self.bias
        return nn.functional.linear(input.float(), self.weight, self.bias)


class Convolution(nn.Conv2d):
    """A convolution in the precision of its input. Its weights are float32."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input.dtype, memory_format=torch.channels_last)
        return self._conv_forward(input, weight, self.bias.to(input.dtype))  # type: ignore[union-attr]


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over axis 1 of images."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.float().movedim(1, -1)).movedim(-1, 1).to(input.dtype)


class BatchRenorm(nn.Module):
    """Batch normalisation over axis 1 that, once warm, corrects towards the running statistics.

    Ioffe 2017, arXiv:1702.03275. Plain batch normalisation is unstable over long runs of reinforcement learning.
    """

    MOMENTUM, WARM_UP, MAX_RATIO, MAX_SHIFT, EPS = 0.01, 100_000, 3.0, 5.0, 1e-3

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(features)), nn.Parameter(torch.zeros(features))
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, input: Tensor) -> Tensor:
        x = input.float().movedim(1, -1)
        running_std = (self.variance + self.EPS).sqrt()
        if self.training:
            axes = list(range(x.dim() - 1))
            mean = x.mean(axes)
            variance = (x - mean).square().mean(axes)
            std = (variance + self.EPS).sqrt()
            with torch.no_grad():
                warm = self.count >= self.WARM_UP
                ratio = torch.where(warm, (std / running_std).clamp(1 / self.MAX_RATIO, self.MAX_RATIO), 1.0)
                offset = torch.where(
                    warm, ((mean - self.mean) / running_std).clamp(-self.MAX_SHIFT, self.MAX_SHIFT), 0.0
                )
                rate = (1 / self.count.add_(1)).clamp(min=self.MOMENTUM)  # a plain average at first
                self.mean.lerp_(mean, rate)
                self.variance.lerp_(variance, rate)
            normal = (x - mean) * (ratio / std) + offset
        else:
            normal = (x - self.mean) / running_std
        return (normal * self.scale + self.shift).movedim(-1, 1).to(input.dtype)


def dense_stack(net: Net, inputs: int, widths: list[int], normalize_input: bool = True) -> tuple[nn.Sequential, int]:
    """Hidden layers as the net's settings describe them, and the width of their output."""
    settings = cast(LayerSettings, net.settings)
    require_trainable(sum(before * after for before, after in pairwise([inputs, *widths])))
    layers = nn.Sequential(*[BatchRenorm(inputs)] if settings.batch_norm and normalize_input else [])
    for outputs in widths:
        layers.append(net.initialized(Dense(inputs, outputs, settings.precision == "bfloat16")))
        layers.extend([nn.LayerNorm(outputs)] if settings.layer_norm else [])
        layers.append(settings.activation())
        layers.extend([BatchRenorm(outputs)] if settings.batch_norm else [])
        inputs = outputs
    return layers, inputs
