"""Hyperparameters that change with the frame count."""

from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from slm_lab.agent.learning_rates import LRScheduler
from slm_lab.spec.errors import SpecError, show
from slm_lab.spec.settings import Fraction, NonNegative, Settings, Whole


class Schedule(Settings):
    """A plain number, or a value that moves between two frames."""

    name: Literal["no_decay", "linear_decay", "rate_decay"] = "linear_decay"
    """`no_decay` holds `start_val`. `linear_decay` may rise too. `rate_decay` falls by 10% twenty times."""
    start_val: NonNegative
    """The value up to `start_step`."""
    end_val: NonNegative | None = None
    """The value from `end_step` on. For `rate_decay`, the floor."""
    start_step: Whole = 0
    """The frame at which it starts to move."""
    end_step: Whole | None = None
    """The frame at which it stops. By default, `end_fraction` of the way from `start_step` to `max_frame`."""
    end_fraction: Fraction = 1.0
    """Used where there is no `end_step`."""

    @classmethod
    def constant(cls, value: float) -> Self:
        return cls(name="no_decay", start_val=value)

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            return {"name": "no_decay", "start_val": value}
        if not isinstance(value, dict | Schedule):
            raise SpecError(f"should be a number or a schedule, got {show(value)}")
        return value

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if self.name != "no_decay" and self.end_val is None:
            raise SpecError(f"{self.name} needs this key", "end_val")
        if self.name != "no_decay" and self.end_step is not None and self.end_step < self.start_step:
            raise SpecError(f"{self.end_step} is before start_step, {self.start_step}", "end_step")
        if self.name == "rate_decay" and (self.end_val or 0) > self.start_val:
            raise SpecError("rate_decay only falls. Use linear_decay to rise.", "end_val")
        return self

    def resolved(self, max_frame: int) -> Self:
        if self.name == "no_decay" or self.end_step is not None:
            return self
        return self.replace(end_step=self.start_step + round(self.end_fraction * max(max_frame - self.start_step, 0)))

    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value that it names."""
        ends = [self.start_val] if self.name == "no_decay" else [self.start_val, self.end_val or 0.0]
        return min(ends), max(ends)

    def at(self, frame: int) -> float:
        start, end, last = self.start_val, self.end_val or 0.0, self.end_step or 0
        if self.name == "no_decay" or frame < self.start_step:
            return start
        if frame >= last:
            return end
        progress = (frame - self.start_step) / (last - self.start_step)
        return (
            start + (end - start) * progress
            if self.name == "linear_decay"
            else max(start * 0.9 ** (20 * progress), end)
        )


class ScheduledSettings(Settings):
    """A block that may hold schedules."""

    def timed(self, max_frame: int) -> Self:
        """A copy whose schedules all have an end, for an agent with this budget."""
        timed = {key: value for key, value in self if isinstance(value, Schedule | LRScheduler)}
        return self.replace(**{key: value.resolved(max_frame) for key, value in timed.items()})


class Hyper(nn.Module):
    """Each float and schedule of some settings as a tensor, under its name less any `_spec`.

    A step that reads these takes them as inputs, so runs that differ only in them share compiled code.
    An algorithm's subclass only declares the names that it reads, so that a type checker knows them.
    """

    gamma: Tensor
    explore_var: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.scheduled: dict[str, float] = {}  # the current value of each schedule
        self._moving = []
        for key, value in settings:
            name = key.removesuffix("_spec")
            if isinstance(value, float):
                self.register_buffer(name, torch.tensor(value))
            elif isinstance(value, Schedule):
                self.scheduled[name] = value.at(0)
                self.register_buffer(name, torch.tensor(value.at(0)))
                if value.name != "no_decay":
                    self._moving.append((name, value.at, self.get_buffer(name).numpy()))

    @property
    def from_spec(self) -> list[str]:
        return list(self._buffers)

    def advance(self, frame: int) -> None:
        for name, schedule, buffer in self._moving:
            self.scheduled[name] = buffer[()] = schedule(frame)
