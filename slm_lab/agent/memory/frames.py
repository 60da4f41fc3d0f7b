"""Large states, with each frame stored once."""

from itertools import groupby
from typing import Any

import numpy as np

from slm_lab.compute.device import DeviceColumn
from slm_lab.storage.state import Ring

_BUNDLE_SLOTS = 2**15


class FrameRing:
    """The states of a replay's transitions. A slot keeps only the newest frame of its next state.

    The other frames are found by walking back through the slots of the same episode. A slot with none before it, at
    the start of an episode or because they were overwritten, keeps its whole state in `heads`.
    """

    def __init__(self, capacity: int, state: np.ndarray, frames: int) -> None:
        """`state` is an example."""
        self._shape, self._stacked = state.shape, frames
        self.frames = np.zeros((capacity, state.size // frames), state.dtype)
        self.previous = np.full(capacity, -1, np.int32)
        self.heads: dict[int, np.ndarray] = {}

    def add(self, slots: np.ndarray, previous: np.ndarray, orphans: np.ndarray, state: Any, next_state: Any) -> None:
        """`previous` is the slot before each, or -1. `orphans` are about to lose the slot before them."""
        for slot, window in zip(orphans.tolist(), self._windows(orphans, self.frames), strict=True):
            self.heads[slot] = window[:-1]
        self.previous[orphans] = -1
        for index, slot in enumerate(slots.tolist()):
            self.heads.pop(slot, None)
            if previous[index] < 0:
                self.heads[slot] = state[index].reshape(self._stacked, -1).copy()
        self.previous[slots] = previous
        self.frames[slots] = next_state.reshape(len(slots), self._stacked, -1)[:, -1]

    def read(self, first: np.ndarray, last: np.ndarray, on_device: DeviceColumn | None = None) -> dict[str, np.ndarray]:
        """The states of the `first` slots, and the next states of the `last`. `on_device` is a copy of `frames`."""
        frames = self.frames if on_device is None else on_device
        before = self._windows(first, frames)
        after = before if last is first else self._windows(last, frames)
        shape = (len(first), *self._shape)
        return {"state": before[:, :-1].reshape(shape), "next_state": after[:, 1:].reshape(shape)}

    def state(self, added: int) -> dict[str, Any]:
        """Heads go in bundles of neighbouring slots, most of which are the same from one checkpoint to the next."""
        bundles = [list(slots) for _, slots in groupby(sorted(self.heads), lambda slot: slot // _BUNDLE_SLOTS)]
        heads = [[np.array(slots), np.stack([self.heads[slot] for slot in slots])] for slots in bundles]
        return {"frames": Ring(self.frames, added), "previous": self.previous[:added], "heads": heads}

    def load(self, state: dict[str, Any]) -> None:
        self.frames = state["frames"].with_room(len(self.frames))
        self.previous[: len(state["previous"])] = state["previous"]
        self.heads = {
            slot: head.copy()
            for slots, heads in state["heads"]
            for slot, head in zip(slots.tolist(), heads, strict=True)
        }

    def _windows(self, slots: np.ndarray, frames: Any) -> np.ndarray:
        """For each slot, the frames of its state and then its own."""
        chain = np.empty((len(slots), self._stacked + 1), np.intp)
        chain[:, -1] = slots
        for position in range(self._stacked, 0, -1):
            chain[:, position - 1] = np.where(chain[:, position] < 0, -1, self.previous[chain[:, position]])
        windows = frames.take(chain, axis=0)
        for index in np.flatnonzero(chain[:, 0] < 0):
            missing = np.count_nonzero(chain[index] < 0)
            windows[index, :missing] = self.heads[chain[index, missing]][-missing:]
        return windows
