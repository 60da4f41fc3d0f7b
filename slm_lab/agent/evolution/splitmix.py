"""SplitMix64 (Steele et al. 2014), for kernels in which each row has a stream of its own."""

import numba
import numpy as np

INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # of the state, for each draw


@numba.njit(cache=True)
def output(state: np.uint64) -> np.uint64:
    """It looks uniform, and unrelated to that of the next state."""
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
