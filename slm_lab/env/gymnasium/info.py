"""What the lab reads from an `info` dict: action masks, Atari's lives, and the numbers named in `info_keys`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slm_lab.space.rows import Rows
from slm_lab.spec.errors import RunError


def flat_mask(mask: Any) -> np.ndarray:
    """A mask for all branches at once, from one array or from a tuple or dict of them. Continuous parts have None."""
    parts = [mask[key] for key in sorted(mask)] if isinstance(mask, Mapping) else mask
    if isinstance(parts, list | tuple) and not all(np.isscalar(part) for part in parts):
        return np.concatenate([flat_mask(part) for part in parts if part is not None])
    return np.ravel(parts).astype(bool)


class InfoReader:
    """Copies from `info` into rows."""

    def __init__(self, keys: Sequence[str], branches: Sequence[int], masked: bool, lives: bool) -> None:
        self.keys, self.masked, self.lives = list(keys), masked, lives
        self.needed = masked or lives or bool(keys)
        self._starts = np.cumsum([0, *branches[:-1]])

    def read(self, info: Mapping[str, Any], rows: Rows, row: int) -> None:
        """Take the info of a reset, or of a step after which the episode goes on."""
        self._read_numbers(info, rows.info[row])
        if self.lives:
            lives = rows.arrays["lives"]
            rows.life_lost[row], lives[row] = info["lives"] < lives[row], info["lives"]
        if self.masked:
            self._read_mask(info, rows.percept["mask"][row], ended=False)

    def read_final(self, info: Mapping[str, Any], rows: Rows, row: int) -> None:
        """Take the info of an episode's last step."""
        self._read_numbers(info, rows.info[row])
        rows.final_info[row], rows.info[row] = rows.info[row], np.nan
        rows.arrays["lives"][row] = 0
        if self.masked:
            self._read_mask(info, rows.final["mask"][row], ended=True)

    def _read_numbers(self, info: Mapping[str, Any], out: np.ndarray) -> None:
        for column, key in enumerate(self.keys):
            if key in info:
                try:
                    out[column] = np.asarray(info[key], dtype=np.float64).item()
                except (TypeError, ValueError):
                    raise RunError(f"info[{key!r}] is {info[key]!r}, but info_keys takes only single numbers") from None

    def _read_mask(self, info: Mapping[str, Any], out: np.ndarray, ended: bool) -> None:
        """After an episode's last step, a branch may have nothing legal. It then counts as all legal."""
        if "action_mask" not in info and not ended:
            raise RunError('info has no "action_mask", though it had one after the first reset')
        mask = flat_mask(info["action_mask"]) if "action_mask" in info else np.ones_like(out)
        if mask.shape != out.shape:
            raise RunError(f'info["action_mask"] has {mask.size} entries, but there are {out.size} choices')
        open_branches = np.logical_or.reduceat(mask, self._starts)
        if not open_branches.all():
            if not ended:
                raise RunError('info["action_mask"] allows no action, but the episode goes on')
            mask |= np.repeat(~open_branches, np.diff([*self._starts, len(mask)]))
        out[...] = mask
