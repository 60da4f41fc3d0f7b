"""Values that change with the frame count: hyperparameters and learning rates."""

import inspect
import warnings
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BeforeValidator, ConfigDict, SerializeAsAny, model_validator
from torch import Tensor, nn

from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.spec.settings import Count, Fraction, NonNegative, Settings, Whole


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
    """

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

    def __getattr__(self, name: str) -> Tensor:
        return super().__getattr__(name)  # type: ignore[return-value]


class LRScheduler(Settings):
    """`LinearToZero`, `LinearByAge`, or one of `torch.optim.lr_scheduler` with its arguments. Steps count frames."""

    model_config = ConfigDict(extra="allow")
    by_age: ClassVar[bool] = False  # whether frames count from the start of each learner's life

    name: str

    def resolved(self, max_frame: int) -> Self:
        return self

    def rate(self, lr: float) -> Callable[[int], float]:
        """The learning rate as a function of the frame."""
        kind, arguments = getattr(torch.optim.lr_scheduler, self.name), dict(self.model_extra or {})
        if "cycle_momentum" in inspect.signature(kind).parameters:
            arguments.setdefault("cycle_momentum", False)
        scheduler = kind(torch.optim.SGD([torch.zeros(1)], lr=lr), **arguments)
        last = getattr(scheduler, "total_steps", torch.inf) - 1

        def at(frame: int) -> float:
            with warnings.catch_warnings(action="ignore"):  # torch would rather be stepped one by one
                scheduler.step(min(frame, last))
            return float(scheduler.get_last_lr()[0])

        return at


class LinearToZero(LRScheduler):
    model_config = ConfigDict(extra="forbid")

    frame: Count | None = None
    """The frame at which the learning rate reaches 0. By default, `max_frame`."""

    def resolved(self, max_frame: int) -> Self:
        return self.replace(frame=self.frame or max_frame)

    def rate(self, lr: float) -> Callable[[int], float]:
        last = self.frame or 1
        return lambda frame: lr * max(1 - frame / last, 0.0)


class LinearByAge(LRScheduler):
    model_config = ConfigDict(extra="forbid")
    by_age = True

    age: Count
    """The frames of a learner's own life in which the learning rate would fall to 0."""
    min_lr: NonNegative = 0.0
    """The rate at which it stops falling."""

    def rate(self, lr: float) -> Callable[[int], float]:
        return lambda age: max(lr * (1 - age / self.age), min(self.min_lr, lr))


# These are driven by a metric, a Python function or other schedulers, not by a frame count.
_NOT_BY_FRAME = {"LRScheduler", "ReduceLROnPlateau", "LambdaLR", "MultiplicativeLR", "SequentialLR", "ChainedScheduler"}


def _parse_scheduler(block: Any) -> Any:
    if not isinstance(block, dict) or "name" not in block:
        return block
    own = {kind.__name__: kind for kind in (LinearToZero, LinearByAge)}
    name, known = str(block["name"]), {*own, *torch.optim.lr_scheduler.__all__} - _NOT_BY_FRAME
    if name not in known:
        problem = "cannot follow a frame count" if name in _NOT_BY_FRAME else "is no scheduler"
        raise SpecError(f"{show(name)} {problem}. {suggest(name, known)}", "name")
    if name in own:
        return own[name].parse(block)
    arguments = inspect.signature(getattr(torch.optim.lr_scheduler, name)).parameters.keys() - {
        "optimizer",
        "last_epoch",
    }
    for key in block.keys() - arguments - {"name"}:
        raise SpecError(f"{name} has no such argument. {suggest(key, arguments)}", key)
    counts = {
        key: int(value) for key, value in block.items() if isinstance(value, float) and value > 1 and value % 1 == 0
    }
    scheduler = LRScheduler.parse(block | counts)
    try:
        scheduler.rate(1.0)(1)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise SpecError(f"{name} cannot take these arguments: {error}") from None
    return scheduler


LRSchedulerSpec = Annotated[SerializeAsAny[LRScheduler] | None, BeforeValidator(_parse_scheduler)]
