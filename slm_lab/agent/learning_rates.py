"""Learning rates that change with the frame count."""

import inspect
import warnings
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BeforeValidator, ConfigDict, SerializeAsAny

from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.spec.settings import Count, Fraction, NonNegative, Settings


class LRScheduler(Settings):
    """One of those below, or of `torch.optim.lr_scheduler` with its arguments. Steps count frames."""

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


class LinearToMin(LinearToZero):
    min_factor: Fraction = 0.1
    """The share of the learning rate that is left at `frame`, and from there on."""

    def rate(self, lr: float) -> Callable[[int], float]:
        falling = super().rate(lr * (1 - self.min_factor))
        return lambda frame: lr * self.min_factor + falling(frame)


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
    built_in = {kind.__name__: kind for kind in (LinearToZero, LinearToMin, LinearByAge)}
    name, known = str(block["name"]), {*built_in, *torch.optim.lr_scheduler.__all__} - _NOT_BY_FRAME
    if name not in known:
        problem = "cannot follow a frame count" if name in _NOT_BY_FRAME else "is no scheduler"
        raise SpecError(f"{show(name)} {problem}. {suggest(name, known)}", "name")
    if name in built_in:
        return built_in[name].parse(block)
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
