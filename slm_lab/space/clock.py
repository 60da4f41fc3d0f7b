"""Time in one environment."""

from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    """Counts frames: steps of single copies of the environment. A reset is not a frame."""

    max_frame: int
    speed: int = 1
    frame: int = 0

    saved = ("frame",)

    @property
    def spent(self) -> bool:
        return self.frame >= self.max_frame

    def next_multiple(self, period: int) -> int:
        """The first multiple of `period` that is still to come."""
        return (self.frame // period + 1) * period
