"""Time in one environment."""

from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    """Counts frames: steps of single copies of the environment. A reset is not a frame."""

    max_frame: int
    speed: int = 1
    frame: int = 0
    copies: int = 1  # the frames in a tick
    per_frame: float = 1  # the most transitions that one frame gives, on average

    @property
    def spent(self) -> bool:
        return self.frame >= self.max_frame

    def get_state(self) -> dict[str, int]:
        return {"frame": self.frame, "budget": self.max_frame}

    def set_state(self, state: dict[str, int]) -> None:
        self.frame = state["frame"]
