"""What the lab reads from an `info` dict: action masks, Atari's lives, and the numbers named in `info_keys`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.space.actions import ActionCodec
from slm_lab.space.leaves import choices, leaves
from slm_lab.space.rows import Extras, Rows
from slm_lab.spec.errors import RunError


def flat_mask(mask: Any, space: Any) -> np.ndarray:
    """A mask for all branches at once, from one array or from a tuple or dict laid out like the action space."""
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        parts = [(mask.get(key), inner) for key, inner in space.items()]
    elif isinstance(mask, list | tuple) and not all(np.isscalar(part) for part in mask):
        inners: Any = space if isinstance(space, spaces.Tuple) and len(space) == len(mask) else [None] * len(mask)
        parts = list(zip(mask, inners, strict=True))
    else:
        return np.ravel(mask).astype(bool)
    return np.concatenate([_part_of_mask(part, inner) for part, inner in parts])


def _part_of_mask(mask: Any, space: Any) -> np.ndarray:
    """A part with no mask is all legal. A continuous part has no entries."""
    if space is None:
        return flat_mask(mask, space)
    size = sum(int(choices(leaf)[0].sum()) for _, leaf in leaves(space, "action") if not isinstance(leaf, spaces.Box))
    flat = np.ones(size, bool) if mask is None or not size else flat_mask(mask, space)
    if flat.size != size:
        raise RunError(f'a part of info["action_mask"] has {flat.size} entries, but {space} has {size} choices')
    return flat


class InfoReader:
    """Copies from `info` into rows."""

    def __init__(self, keys: Sequence[str], actions: ActionCodec, masked: bool, lives: bool) -> None:
        self.keys, self.masked, self.lives = list(keys), masked, lives
        self.needed = masked or lives or bool(keys)
        self.extras: Extras = {"mask": ((sum(actions.branches),), np.bool_)} if masked else {}
        self._discrete = bool(actions.branches)
        self._space, self._starts = actions.space, np.cumsum([0, *actions.branches[:-1]])

    def check_step(self, info: Mapping[str, Any]) -> None:
        if "action_mask" in info and not self.masked and self._discrete:
            raise RunError('step gives info["action_mask"], but reset does not. Give it there too.')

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
        mask = flat_mask(info["action_mask"], self._space) if "action_mask" in info else np.ones_like(out)
        if mask.shape != out.shape:
            raise RunError(f'info["action_mask"] has {mask.size} entries, but there are {out.size} choices')
        open_branches = np.logical_or.reduceat(mask, self._starts)
        if not open_branches.all():
            if not ended:
                raise RunError('info["action_mask"] allows no action, but the episode goes on')
            mask |= np.repeat(~open_branches, np.diff([*self._starts, len(mask)]))
        out[...] = mask
