"""Where a program's inputs lie in a state. Nothing is converted but what an instruction reads."""

import math

import numpy as np

from slm_lab.space.observations import Part, StateCodec

FLOAT, BYTE, RGB = range(1, 4)  # what becomes of the mode INPUT


def is_rgb(part: Part) -> bool:
    return bool(part.highest) and len(part.shape) == 3 and part.shape[-1] == 3


class Inputs:
    """Numbered frame by frame, oldest first: a frame's float entries, then its bytes or pixels."""

    def __init__(self, states: StateCodec, pack_rgb: bool) -> None:
        parts = []
        for part in states.parts:
            size, offset = part.stop - part.start, 3 * states.floats + part.start
            if not part.highest:
                parts.append((FLOAT, size, 4 * part.start, 4))
            elif pack_rgb and is_rgb(part):
                parts.append((RGB, size // 3, offset, 3))
            else:
                parts.append((BYTE, size, offset, 1))
        self._kinds, sizes, self._offsets, self._strides = np.array(parts).T  # the last two in bytes
        self._firsts, self._per_frame = np.cumsum(sizes) - sizes, int(sizes.sum())
        self._frame_bytes = math.prod(states.shape) * states.dtype.itemsize
        self._no_floats = None if states.floats else np.zeros((0, 0), np.float32)
        self.count = states.frames * self._per_frame

    def locate(self, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kind of each source's input, and its column in the matching one of the `views`."""
        frame, entry = np.divmod(sources % self.count, self._per_frame)
        part = np.searchsorted(self._firsts, entry, "right") - 1
        offset = frame * self._frame_bytes + self._offsets[part] + (entry - self._firsts[part]) * self._strides[part]
        kinds = self._kinds[part]
        return kinds, np.where(kinds == FLOAT, offset // 4, offset)

    def views(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a state as float32, and as bytes."""
        flat = np.ascontiguousarray(state).reshape(len(state), -1)
        return flat.view(np.float32) if self._no_floats is None else self._no_floats, flat.view(np.uint8)
