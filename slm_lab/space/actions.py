"""From an agent's actions, one dense array whatever the space, to what an environment accepts."""

from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.space.leaves import choices, leaves, nest, pick
from slm_lab.spec.errors import SpecError

# A bound this large stands for "none", as float32's largest value often does.
_NO_BOUND = 1e30
_FEW = 32  # rows that Python checks sooner than numpy starts up


class ActionCodec:
    """Decodes actions of one space.

    An action is a row: an index from 0 for each discrete branch, then the continuous entries. Those with two
    finite bounds run from -1 to 1, and the others are in the environment's own units. All are clipped.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._leaves = [leaf for _, leaf in leaves(space, "action")]
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, spaces.Box)]
        discrete = [choices(leaf) for leaf in self._leaves if not isinstance(leaf, spaces.Box)]
        self.branches: tuple[int, ...] = tuple(int(count) for counts, _ in discrete for count in counts)
        self._counts = np.array(self.branches, np.uint64)
        self.first = np.array([start for _, starts in discrete for start in starts], np.int64)
        self.low = np.array([bound for box in boxes for bound in box.low.flat], np.float64)
        self.high = np.array([bound for box in boxes for bound in box.high.flat], np.float64)
        self.has_low, self.has_high = self.low > -_NO_BOUND, self.high < _NO_BOUND
        self.bounded = self.has_low & self.has_high
        low, high = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.middle, self.radius = (high + low) / 2, (high - low) / 2
        self._rescaled = bool(self.middle.any() or (self.radius != 1).any())
        self.continuous = len(self.low)
        self.width = len(self.branches) + self.continuous
        if not self.width:
            raise SpecError("its action space is empty")
        self.dtype = np.dtype(np.float32 if self.continuous else np.int64)
        self._plain_index = isinstance(space, spaces.Discrete) and space.start == 0 and space.dtype == np.int64
        self._flat = isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary) and space.shape != ()

    def invalid_rows(self, actions: np.ndarray) -> np.ndarray | None:
        """The rows that are not finite or name a choice that does not exist, if there are any."""
        if self._plain_index and 0 < len(actions) <= _FEW:
            chosen = actions.ravel().tolist()
            if min(chosen) >= 0 and max(chosen) < self.branches[0]:
                return None
        if not self.continuous:
            wrong = actions.view(np.uint64) >= self._counts
        else:
            wrong = ~np.isfinite(actions)
            if self.branches:
                indices = actions[:, : len(self.branches)]
                wrong[:, : len(self.branches)] |= (indices < 0) | (indices >= self._counts)
        return np.flatnonzero(wrong.any(axis=1)) if np.count_nonzero(wrong) else None

    def decode_batch(self, actions: np.ndarray) -> Any:
        """Actions as a vector environment takes them. The arrays are new, so the environment may keep them."""
        if self._plain_index:
            return actions[:, 0].copy()
        return nest(self.space, iter(self._decode_leaves(actions)))

    def decode_rows(self, actions: np.ndarray) -> Any:
        """One action a row, as a single environment takes it."""
        if self._plain_index:
            return actions[:, 0]
        decoded = self._decode_leaves(actions)
        if self._flat:
            return decoded[0]
        arrays = [isinstance(leaf, spaces.Box) for leaf in self._leaves]  # a Box of shape () still wants an array
        return [
            nest(
                self.space,
                (leaf[row, ...] if array else leaf[row] for leaf, array in zip(decoded, arrays, strict=True)),
            )
            for row in range(len(actions))
        ]

    def encode_batch(self, actions: Any) -> np.ndarray:
        """The reverse of `decode_batch`. What lies outside the bounds is clipped, as it would have been."""
        parts = [(leaf, np.asarray(pick(actions, path))) for path, leaf in leaves(self.space, "action")]
        ordered = sorted(parts, key=lambda part: isinstance(part[0], spaces.Box))
        rows = np.concatenate([values.reshape(len(values), -1) for _, values in ordered], 1, dtype=np.float64)
        indices, values = np.split(rows, [len(self.branches)], axis=1)
        values = (values.clip(self.low, self.high) - self.middle) / np.where(self.radius, self.radius, 1)
        return np.concatenate([indices - self.first, values], 1).astype(self.dtype)

    def _decode_leaves(self, actions: np.ndarray) -> list[np.ndarray]:
        indices = values = actions
        if self.branches:
            indices, values = (
                actions[:, : len(self.branches)].astype(np.int64) + self.first,
                actions[:, len(self.branches) :],
            )
        if self.continuous:
            values = values * self.radius + self.middle if self._rescaled else values
            values = np.minimum(np.maximum(values, self.low), self.high)
        decoded = []
        for leaf in self._leaves:
            size = leaf.low.size if isinstance(leaf, spaces.Box) else int(np.prod(leaf.shape))
            if isinstance(leaf, spaces.Box):
                taken, values = values[:, :size], values[:, size:]
                taken = taken if leaf.dtype.kind == "f" else taken.round()
            else:
                taken, indices = indices[:, :size], indices[:, size:]
            decoded.append(taken.astype(leaf.dtype).reshape(len(actions), *leaf.shape))
        return decoded


def draw_into(action: np.ndarray, actions: ActionCodec, mask: np.ndarray | None, rng: np.random.Generator) -> None:
    """Uniform over the legal choices and between finite bounds, and standard normal where a bound is missing."""
    branches = len(actions.branches)
    if mask is not None:
        scores = np.split(np.where(mask, rng.random(mask.shape), -1), np.cumsum(actions.branches)[:-1], axis=1)
        action[:, :branches] = np.stack([branch.argmax(1) for branch in scores], axis=1)
    elif branches:
        action[:, :branches] = np.floor(rng.random((len(action), branches)) * actions.branches)
    if actions.continuous:
        shape = len(action), actions.continuous
        action[:, branches:] = rng.uniform(-1, 1, shape)
        if not actions.bounded.all():
            normal = rng.standard_normal(shape)
            one_sided = np.where(actions.has_low, actions.low + abs(normal), actions.high - abs(normal))
            free = np.where(actions.has_low | actions.has_high, one_sided, normal)
            np.copyto(action[:, branches:], free, where=~actions.bounded)
