"""From logged rows to a curve across seeds, with a bounded number of points."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from slm_lab.analysis.metrics import MIN_SEEDS, interquartile_interval, interquartile_mean

MAX_POINTS = 150


@dataclass(frozen=True)
class Curve:
    frames: np.ndarray  # (points,)
    seeds: np.ndarray  # (seeds, points), NaN where a seed has no value

    def centre(self) -> np.ndarray:
        return np.array([interquartile_mean(values) for values in self._points()])

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        return np.fmin.reduce(self.seeds), np.fmax.reduce(self.seeds)

    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre's 95% interval, or the seeds' range where they are too few for one."""
        if len(self.seeds) < MIN_SEEDS:
            return self.extent()
        low, high = np.transpose([interquartile_interval(values) for values in self._points()])
        return low, high

    def _points(self) -> list[np.ndarray]:
        return [values[~np.isnan(values)] for values in self.seeds.T]


def across_seeds(rows: pd.DataFrame, column: str, hold: bool = False) -> Curve | None:
    """Each session's mean over bodies, at frames common to all. None if the column is empty.

    With `hold`, a session that ended early keeps its last value. Otherwise the seeds that reach `stop_return` first
    would leave the curve to the slow ones.
    """
    known = rows[column].notna().to_numpy()
    if not known.any():
        return None
    sessions, frames, values = (rows[name].to_numpy()[known] for name in ("session", "frame", column))
    grid = np.unique(frames)
    if len(grid) > MAX_POINTS:
        grid = np.linspace(grid[0], grid[-1], MAX_POINTS)
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, frames)
    seeds = []
    for session in np.unique(sessions):
        is_session = sessions == session
        counts, sums = np.bincount(nearest[is_session]), np.bincount(nearest[is_session], values[is_session])
        at = np.flatnonzero(counts)
        seeds.append(np.interp(grid, grid[at], sums[at] / counts[at], left=np.nan, right=None if hold else np.nan))
    return Curve(grid, np.array(seeds))
