"""Regression losses for values, by their names in `torch.nn`."""

import inspect
from collections.abc import Callable
from typing import Self

import torch
from pydantic import ConfigDict, model_validator
from torch import Tensor, nn

from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.spec.settings import Settings


class LossSettings(Settings):
    """A loss of `torch.nn` that compares a value with its target, and the loss's own arguments."""

    model_config = ConfigDict(extra="allow")

    name: str = "MSELoss"

    def build(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss of each element."""
        return getattr(nn, self.name)(**(self.model_extra or {}), reduction="none").forward

    @model_validator(mode="after")
    def _fits_values(self) -> Self:
        known = [name for name in dir(nn) if name.endswith("Loss")]
        if self.name not in known:
            raise SpecError(f"unknown loss {show(self.name)}. {suggest(self.name, known)}", "name")
        arguments = inspect.signature(getattr(nn, self.name)).parameters.keys() - {
            "reduction",
            "reduce",
            "size_average",
        }
        for key in (self.model_extra or {}).keys() - arguments:
            raise SpecError(f"{self.name} has no such argument. {suggest(key, arguments)}", key)
        target = torch.tensor([-2.0, 0.5, 3.0])
        try:
            below, on, above = (self.build()(target + error, target) for error in (-0.5, 0.0, 0.5))
            fits = on.shape == target.shape and bool(((on < below) & (on < above)).all())
        except (TypeError, ValueError, RuntimeError, IndexError):
            fits = False
        if not fits:
            raise SpecError(
                f"{self.name}, so set, cannot fit a value to its target. Use MSELoss or SmoothL1Loss.", "name"
            )
        return self
