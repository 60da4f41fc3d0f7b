"""Direct Residuals Sparse Coding and Increasing Dictionary VQ (Cuccu et al. 2019).

An image is a flat array of bytes: a downsampled grey screen. All arithmetic is on integers, and so is exact.
"""

import math

import numba
import numpy as np

from slm_lab.agent.evolution.nes.settings import CompressorSettings
from slm_lab.space.observations import StateCodec
from slm_lab.spec.errors import SpecError

_BYTE = 255
_MOST_PIXELS = 2**31 // _BYTE  # sums over an image have 32 bits, which is what makes them fast
_TAKEN = 2**62


class Compressor:
    """It holds nothing that changes. A dictionary is [centroid, row, column], and so are backgrounds."""

    def __init__(self, settings: CompressorSettings, states: StateCodec) -> None:
        self.settings, self.repeats = settings, settings.coding == "paper"
        sources = _pixels(states)[:, :: settings.downsample[0], :: settings.downsample[1]]
        self.shape = (sources.shape[0] * sources.shape[1], sources.shape[2])  # stacked frames lie one under another
        self.size = math.prod(self.shape)
        if self.size > _MOST_PIXELS:
            raise SpecError(f"it leaves {self.size:,} pixels, and the most is {_MOST_PIXELS:,}", "downsample")
        self._white = states.parts[0].highest
        self.sources = np.ascontiguousarray(sources.reshape(self.size, -1), np.uint32)

    def images(self, states: np.ndarray, rows: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
        """Of some rows of states, each less the nearest of the backgrounds, if there are any."""
        flat = np.ascontiguousarray(states).reshape(len(states), -1)
        return _images(flat, rows, self.sources, backgrounds.reshape(-1, self.size))

    def encode(self, images: np.ndarray, dictionary: np.ndarray) -> np.ndarray:
        """A code of 0s and 1s for each image. The images are left holding what their codes do not account for."""
        return _encode(images, dictionary.reshape(-1, self.size), *self.limits(len(dictionary)), self.repeats)

    def limits(self, centroids: int) -> tuple[int, float]:
        """The most picks in a code, and the sum of a residual at which coding stops."""
        most = min(self.settings.max_active or max(1 if self.repeats else 2, centroids // 3), centroids)
        return most, self.settings.tolerance * self._white * self.size

    def first_dictionary(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        share = self.settings.seed_proportion
        centroid = share * image + (1 - share) * rng.uniform(0, self._white, self.size)
        return centroid.round().astype(np.uint8).reshape(1, *self.shape)

    def train(self, images: np.ndarray, dictionary: np.ndarray) -> np.ndarray:
        """The dictionary with what is new in each image appended. Each image sees the additions before it."""
        for image in images:
            if len(dictionary) >= self.settings.max_centroids:
                break
            [code] = self.encode(image[None].copy(), dictionary)
            explained = dictionary[code > 0].sum(0, dtype=np.int64).ravel()  # each once, however often it was picked
            residual = np.maximum(image - explained, 0).astype(np.uint8)
            if residual.sum() >= self.settings.novelty * self._white * self.size:
                dictionary = np.concatenate([dictionary, residual.reshape(1, *self.shape)])
        return dictionary


def _pixels(states: StateCodec) -> np.ndarray:
    """Where each byte lies in a flat state, as [frame, row, column, channel]."""
    shape = states.shape
    if states.dtype != np.uint8 or len(shape) not in (2, 3):
        raise SpecError(f"it needs a uint8 image, but the observation is {states.space}. Remove it.")
    index = np.arange(states.frames * math.prod(shape)).reshape(states.frames, *shape)
    if len(shape) == 2:
        return index[..., None]
    return index if states.parts[0].channels_last else np.moveaxis(index, 1, 3)


@numba.njit(cache=True)
def _distance(first: np.ndarray, second: np.ndarray) -> int:
    """L1. Each step is cast back to 32 bits, so that the loop compiles to sums of absolute byte differences."""
    total = np.int32(0)
    for pixel in range(len(first)):
        total = np.int32(total + abs(np.int32(np.int32(first[pixel]) - np.int32(second[pixel]))))
    return int(total)


@numba.njit(cache=True)
def _subtract(image: np.ndarray, other: np.ndarray) -> int:
    """In place, down to 0. Returns the sum of what is left."""
    total = np.int32(0)
    for pixel in range(len(image)):
        left = np.uint8(image[pixel] - min(image[pixel], other[pixel]))
        image[pixel], total = left, np.int32(total + left)
    return int(total)


@numba.njit(cache=True)
def _images(states: np.ndarray, rows: np.ndarray, sources: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
    pixels, channels = sources.shape
    images = np.empty((len(rows), pixels), np.uint8)
    grey = (np.arange(_BYTE * channels + 1) // channels).astype(np.uint8)  # by the channels' sum
    for index, row in enumerate(rows):
        state, image = states[row], images[index]
        for pixel in range(pixels):
            total = np.uint64(0)
            for channel in range(channels):
                total += state[sources[pixel, channel]]
            image[pixel] = grey[total]
        if len(backgrounds):
            distances = np.array([_distance(image, background) for background in backgrounds])
            _subtract(image, backgrounds[distances.argmin()])
    return images


@numba.njit(cache=True)
def _encode(images: np.ndarray, centroids: np.ndarray, most: int, tolerance: float, repeats: bool) -> np.ndarray:
    """Take the nearest centroid away from the residual, again and again. Unless it `repeats`, each goes only once.

    A centroid's distance less the residual's sum only rises as the residual shrinks. So an old value of that `cost`
    is a lower bound, and only the lowest needs measuring again.
    """
    codes = np.zeros((len(images), len(centroids)))
    for index in range(len(images)):
        residual = images[index]
        left = int(np.int64(residual.sum()))
        cost, measured = np.full(len(centroids), -_TAKEN), np.full(len(centroids), -1)
        for pick in range(most):
            nearest = cost.argmin()
            while measured[nearest] != pick:
                cost[nearest], measured[nearest] = _distance(residual, centroids[nearest]) - left, pick
                nearest = cost.argmin()
            codes[index, nearest] = 1
            if not repeats:
                cost[nearest] = _TAKEN
            left = _subtract(residual, centroids[nearest])
            if left <= tolerance:
                break
    return codes
