"""What brings an open episode back: a seeded reset, and all that has happened since.

A copy is reset with a seed of its own now and then, at an episode's end. That is its anchor. A snapshot would not
do: most environments have none, and those of MuJoCo and ALE leave something out. A replay starts at the latest anchor
before which the copy's attributes were marked.
"""

from typing import Any

import numpy as np

# Steps between anchors, at least. A seeded reset of an Atari game takes as long as 300 of its steps.
ANCHOR_STEPS, ATARI_ANCHOR_STEPS = 500, 5000
# An episode that is longer than this is not brought back.
MAX_STEPS = 1_000_000


class Tape:
    """The actions and rewards of some rows that step together, back to the oldest of their anchors."""

    def __init__(self, action: np.ndarray, reward: np.ndarray, limit: int = MAX_STEPS) -> None:
        self._action, self._reward, self._limit = action, reward, limit
        self.rewind()

    def rewind(self) -> None:
        self.ticks = self._first = 0
        self.anchors = np.zeros(len(self._reward), np.int64)  # the tick at which each row's replay starts
        self._actions, self._rewards = bytearray(), bytearray()

    def record(self) -> None:
        """Add the tick that has just been stepped."""
        self._actions += self._action.tobytes()
        self._rewards += self._reward.tobytes()
        self.ticks += 1
        if not self.ticks % 256:
            first = max(self.anchors[self.anchors >= self.ticks - self._limit].min(initial=self.ticks), self._first)
            del self._actions[: (first - self._first) * self._action.nbytes]
            del self._rewards[: (first - self._first) * self._reward.nbytes]
            self._first = int(first)

    def tracks(self) -> list[dict[str, Any]]:
        """For each row, its anchor and what followed. The arrays are too short if that is no longer kept."""
        actions = np.frombuffer(bytes(self._actions), self._action.dtype).reshape(-1, *self._action.shape)
        rewards = np.frombuffer(bytes(self._rewards)).reshape(-1, len(self._reward))
        starts = np.where(self.anchors < self._first, len(actions), self.anchors - self._first)
        return [
            {"anchor": anchor, "ticks": self.ticks, "actions": actions[start:, row], "rewards": rewards[start:, row]}
            for row, (anchor, start) in enumerate(zip(self.anchors.tolist(), starts, strict=True))
        ]

    @staticmethod
    def is_whole(track: dict[str, Any]) -> bool:
        return bool(len(track["rewards"]) == track["ticks"] - track["anchor"])

    def load(self, tracks: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray] | None:
        """Take `tracks()` back. Returns all rows' actions and rewards from the oldest anchor on, if they are whole."""
        self.ticks, self.anchors = tracks[0]["ticks"], np.array([track["anchor"] for track in tracks])
        whole = [self.is_whole(track) for track in tracks]
        self._first = int(self.anchors[whole].min(initial=self.ticks))
        actions = np.zeros((self.ticks - self._first, *self._action.shape), self._action.dtype)
        rewards = np.zeros((len(actions), len(tracks)))
        for row, track in enumerate(tracks):
            if whole[row]:
                start = track["anchor"] - self._first
                actions[start:, row], rewards[start:, row] = track["actions"], track["rewards"]
        self._actions, self._rewards = bytearray(actions.tobytes()), bytearray(rewards.tobytes())
        return (actions, rewards) if all(whole) else None
