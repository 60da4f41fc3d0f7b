"""A learner's counters, and the statistics of its updates."""

import math
from dataclasses import dataclass, field

from slm_lab.space.rows import Columns


@dataclass(slots=True)
class Progress:
    """They are kept off the module, whose attributes are slow to set."""

    frame: int = 0
    trained_at: int = 0  # the frame of the latest training phase
    transitions: int = 0
    updates: int = 0
    loss: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)  # of each statistic, since the last log point
    counts: dict[str, int] = field(default_factory=dict)

    saved = ("frame", "trained_at", "transitions", "updates", "loss", "sums", "counts")

    def add(self, results: Columns) -> str | None:
        """Note the single numbers among some results. Returns the name of one that is not finite."""
        for name, result in results.items():
            if not result.ndim:
                if not math.isfinite(value := float(result)):
                    return name
                self.sums[name] = self.sums.get(name, 0.0) + value
                self.counts[name] = self.counts.get(name, 0) + 1
        self.loss = float(results.get("loss", self.loss))
        return None

    def take_means(self) -> dict[str, float]:
        means = {name: total / self.counts[name] for name, total in self.sums.items()}
        self.sums, self.counts = {}, {}
        return means
