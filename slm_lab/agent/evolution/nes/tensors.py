"""A champion's step as operations on tensors, which ONNX can hold. It follows the kernels, in float64."""

import torch
from torch import Tensor, nn

from slm_lab.agent.evolution.base import Genomes
from slm_lab.agent.evolution.nes.compressor import Compressor
from slm_lab.agent.evolution.nes.controller import layer_sizes, layer_widths
from slm_lab.agent.evolution.nes.settings import NESSettings
from slm_lab.compute.step import Batch
from slm_lab.space.group import Group


class ChampionNet(nn.Module):
    """Takes a batch's "state" and any "mask". A recurrent one reads "neurons", and leaves "next_neurons"."""

    def __init__(self, settings: NESSettings, champion: Genomes, group: Group) -> None:
        super().__init__()
        self._settings, self._actions = settings, group.actions
        self._coder = _Coder(settings, champion, group) if settings.compressor else None
        self._widths = layer_widths(settings, group.actions)
        inputs = len(champion["dictionary"]) if self._coder else group.states.width
        layers = torch.tensor(champion["weights"][0]).split(layer_sizes(settings, inputs, group.actions))
        self._matrices = [layer.reshape(-1, width).clone() for layer, width in zip(layers, self._widths, strict=True)]
        self.carries = {"neurons": sum(self._widths)} if settings.recurrent else {}

    def forward(self, batch: Batch) -> Tensor:
        values, neurons = batch["state"].double(), []
        values = self._coder(values) if self._coder else values
        earlier = batch["neurons"].double().split(self._widths, 1) if self.carries else ()
        for layer, matrix in enumerate(self._matrices):
            sums = torch.cat([values, *earlier[layer : layer + 1]], 1) @ matrix[:-1] + matrix[-1]
            values = sums.sigmoid() if self._settings.activation == "logistic" else sums.tanh()
            neurons.append(values)
        batch["next_neurons"] = torch.cat(neurons, 1).float()
        return self._choose(sums, batch.get("mask"))

    def _choose(self, sums: Tensor, mask: Tensor | None) -> Tensor:
        actions, parts = self._actions, []
        scores, entries = sums.split([sum(actions.branches), actions.continuous], 1)
        if actions.branches:
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            parts += [branch.argmax(1, keepdim=True).double() for branch in scores.split(list(actions.branches), 1)]
        if actions.continuous:
            parts.append(torch.where(torch.tensor(actions.bounded), entries.tanh(), entries))
        return torch.cat(parts, 1)


class _Coder(nn.Module):
    """From a screen's features to its code. Every number is whole, and so exact."""

    def __init__(self, settings: NESSettings, champion: Genomes, group: Group) -> None:
        super().__init__()
        assert settings.compressor
        compressor, self._divisor = Compressor(settings.compressor, group.states), group.states.parts[0].divisor
        self._sources = torch.tensor(compressor.sources.astype("int64"))
        self._centroids, self._backgrounds = (
            torch.tensor(champion[name].reshape(-1, compressor.size)).double() for name in ("dictionary", "backgrounds")
        )
        self._most, self._tolerance = compressor.limits(len(self._centroids))
        self._repeats = compressor.repeats

    def forward(self, features: Tensor) -> Tensor:
        channels = (features * self._divisor).round()[:, self._sources]
        residual = (channels.sum(2).long() // channels.shape[2]).double()
        if len(self._backgrounds):
            residual = (residual - self._backgrounds[_distances(residual, self._backgrounds).argmin(1)]).clamp(min=0)
        indices, is_open = torch.arange(len(self._centroids)), residual[:, :1] >= 0
        code = (indices < 0) & is_open
        for _ in range(self._most):
            distances = _distances(residual, self._centroids)
            nearest = (distances if self._repeats else distances.masked_fill(code, torch.inf)).argmin(1)
            code = code | ((indices == nearest[:, None]) & is_open)
            residual = (residual - self._centroids[nearest]).clamp(min=0)
            is_open = is_open & (residual.sum(1, keepdim=True) > self._tolerance)
        return code.double()


def _distances(images: Tensor, others: Tensor) -> Tensor:
    return (images[:, None] - others).abs().sum(2)
