"""A net whose layers a TorchArc spec describes, as in SLM Lab 5. The `torcharc` package builds it."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError, field_validator
from torch import Tensor, nn

from slm_lab.agent.net.base import Net, NetSettings
from slm_lab.agent.net.layers import BatchRenorm
from slm_lab.compute.memory import require_trainable
from slm_lab.compute.step import Batch
from slm_lab.space.observations import StateCodec
from slm_lab.spec.credentials import named_strings
from slm_lab.spec.errors import SpecError, show, under
from slm_lab.spec.yaml_syntax import parse_yaml

_INSTALL = (
    'TorchArcNet needs an extra: pip install ".[torcharc]". On Python 3.11, which that package does not list, use: '
    'pip install --ignore-requires-python "torcharc>=2.1"'
)


class TorchArcSettings(NetSettings):
    arc: dict[str, Any]
    """Its `modules` and their `graph`. `arc_file` may name a YAML file that holds them instead."""
    precision: Literal["auto", "float32"] = "float32"
    """Its layers always compute in float32."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        if file := block.pop("arc_file", None):
            with under("arc_file"):
                block.setdefault("arc", _read_arc(file))
        return super().rewrite(block | ({"precision": "float32"} if block.get("precision") == "auto" else {}))

    @field_validator("arc")
    @classmethod
    def _only_computes(cls, arc: dict[str, Any]) -> dict[str, Any]:
        """torcharc writes the graph's names into Python code, and calls any function of torch that it is told to."""
        graph = arc.get("graph", {})
        names = [*_keys(graph), *(text for _, text in named_strings(graph))]
        if wrong := [name for name in names if not all(part.isidentifier() for part in name.split("~"))]:
            raise SpecError(f"{show(wrong[0])} cannot name a node. Use letters, digits and underscores.", "graph")
        for name in _values_of("name", arc.get("modules")):
            if not isinstance(name, str) or name.startswith("_") or not hasattr(Tensor, name):
                raise SpecError(f"{show(name)} is no operation on tensors", "modules")
        if {"TorchFn", "Reduce"} & set(_values_of("type", arc.get("modules"))):
            raise SpecError("TorchFn and Reduce cannot be the layer of a compact block", "modules")
        return arc

    @property
    def has_convolutions(self) -> bool:
        return any("Conv2d" in name for name in (*_keys(self.arc), *map(str, _values_of("type", self.arc))))

    def multiplications(self) -> int:
        widths = [width for width in _values_of("out_features", self.arc) if isinstance(width, int)]
        return 10**7 if self.has_convolutions else sum(inputs * outputs for inputs, outputs in pairwise(widths))


class LazyBatchRenorm1d(nn.Module):
    def __init__(self, momentum: float = 0.01, eps: float = 1e-3, warmup_steps: int = 100_000) -> None:
        super().__init__()
        self._constants = {"MOMENTUM": momentum, "EPS": eps, "WARM_UP": warmup_steps}

    def forward(self, input: Tensor) -> Tensor:
        if not hasattr(self, "layer"):
            self.layer = BatchRenorm(input.shape[1]).train(self.training)
            vars(self.layer).update(self._constants)
        return self.layer(input)


class WeightNormLinear(nn.Linear):
    """Each unit's weights are a direction and a length (Salimans and Kingma 2016, arXiv:1602.07868)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.length = nn.Parameter(self.weight.detach().norm(dim=1, keepdim=True))

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.length * nn.functional.normalize(self.weight, dim=1), self.bias)


class TorchArcNet(Net):
    """With convolutions it is given an image, whose frames are channels. Otherwise it is given the flat state."""

    Settings = TorchArcSettings

    def __init__(self, settings: TorchArcSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        self._image = states.parts[0] if settings.has_convolutions else None
        if self._image and (len(states.parts) > 1 or len(self._image.shape) < 2):
            raise SpecError(f"has convolutions, but the observation is no single image: it is {states.space}", "arc")
        require_trainable(0 if self._image else settings.multiplications())
        try:
            self.body = _build(settings.arc).eval()
            with torch.no_grad():  # which sizes the lazy layers
                self.width = self({"state": torch.zeros(2, states.width)}).shape[1]
        except (TypeError, ValueError, LookupError, RuntimeError, AttributeError) as error:
            if isinstance(error, SpecError):
                raise
            detail = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise SpecError(f"torcharc cannot build this for {states.space}: {detail}", "arc") from None
        for layer in self.body.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                self.initialized(layer)

    def forward(self, batch: Batch) -> Tensor:
        if not self._image:
            return self.body(batch["state"]).flatten(1)
        frames, appended = self.split(batch["state"])
        image = frames.unflatten(2, self._image.shape)
        features = self.body((image.movedim(-1, -3) if self._image.channels_last else image).flatten(1, -3)).flatten(1)
        return features if appended is None else torch.cat([features, appended], 1)


def _build(arc: dict[str, Any]) -> nn.Module:
    try:
        is_usable = int(version("torcharc").partition(".")[0]) >= 2
    except PackageNotFoundError:
        is_usable = False
    if not is_usable:
        raise SpecError(_INSTALL, "type")
    import torcharc

    for layer in (LazyBatchRenorm1d, WeightNormLinear):
        if not hasattr(nn, layer.__name__):
            torcharc.register_nn(layer)
    return torcharc.build(arc)


def _read_arc(file: str) -> Any:
    try:
        return parse_yaml(Path(file).expanduser().read_text("utf-8-sig"), dict)
    except (OSError, TypeError, UnicodeError) as error:
        raise SpecError(f"cannot read {show(file)}: {error}") from None


def _entries(tree: Any) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield from [(key, value)] if isinstance(key, str) else []
        yield from _entries(value)


def _keys(tree: Any) -> list[str]:
    return [key for key, _ in _entries(tree)]


def _values_of(wanted: str, tree: Any) -> list[Any]:
    return [value for key, value in _entries(tree) if key == wanted]
