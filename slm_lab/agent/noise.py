"""Exploration noise that is correlated in time (Eberhard et al. 2023, "Pink noise is all you need")."""

import numpy as np
import torch

from slm_lab.space.group import Group
from slm_lab.space.seeds import stream

_TICKS, _MOST_VALUES = 256, 2**22  # in one block, which is drawn whole


def colored_normal(rng: np.random.Generator, length: int, count: int, color: float) -> np.ndarray:
    """`count` standard normal sequences, of shape [length, count], whose power at frequency f is f to the -`color`."""
    deviation = np.maximum(np.fft.rfftfreq(length), 1 / length) ** (-color / 2)
    spectrum = np.fft.rfft(rng.standard_normal((count, length), np.float32)) * deviation.astype(np.float32)
    variance = np.fft.irfft(deviation**2, length)[0]
    return (np.fft.irfft(spectrum, length) / np.float32(np.sqrt(variance))).T


class ColoredNoise:
    """Noise that is uniform in [0, 1) on each tick, with a sequence for each row and column.

    It depends only on the seed and the group's clock, so a checkpoint need not hold it.
    """

    def __init__(self, seed: int, group: Group, columns: int, color: float) -> None:
        self._seed, self._group, self._color = seed, group, color
        self._shape = len(group.rows), columns
        self._ticks = int(np.clip(_MOST_VALUES // max(len(group.rows) * columns, 1), 2, _TICKS))
        self._number = -1

    def now(self) -> np.ndarray:
        group = self._group
        number, tick = divmod(group.clock.frame // group.clock.copies, self._ticks)
        if number != self._number:
            rng = stream(self._seed, "colored noise", group.a, group.e, group.first_row, number)
            normal = colored_normal(rng, self._ticks, self._shape[0] * self._shape[1], self._color)
            uniform = torch.special.ndtr(torch.from_numpy(np.ascontiguousarray(normal))).clamp(max=1 - 2**-24)
            self._number, self._block = number, uniform.numpy().reshape(self._ticks, *self._shape)
        return self._block[tick]
