"""Reading what a step or a reset returns: the reward, action masks, Atari's lives, and the numbers of `info_keys`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.env.info_keys import InfoKey
from slm_lab.space.actions import ActionCodec
from slm_lab.space.leaves import choices, leaves
from slm_lab.space.logs import SUCCESS
from slm_lab.space.observations import MASK
from slm_lab.space.rows import Extras, Outcome, Rows
from slm_lab.spec.errors import RunError, SpecError

MASK_METHOD = "action_masks"
FOR_A_TEAM = 'If it has one for each member of a team, add "kind": "pettingzoo".'


@contextmanager
def naming_reset_arguments() -> Iterator[None]:
    """Around a seeded reset: if the environment or a wrapper does not take its arguments, say what to write."""
    try:
        yield
    except TypeError as error:
        if not any(f"reset() got an unexpected keyword argument {key!r}" in str(error) for key in ("seed", "options")):
            raise
        advice = "Write it as def reset(self, *, seed=None, options=None), and draw all that is random from that seed."
        raise SpecError(f"{error}. {advice}") from None


def check_step_result(result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise RunError("step should return five values: observation, reward, terminated, truncated and info")


def as_reward(reward: Any) -> float:
    """A reward of any numeric type, or an array of one, as a float."""
    try:
        return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())
    except (TypeError, ValueError, RuntimeError):
        raise SpecError(
            f"the reward is {reward!r}, and must be one number. Add up or weight its parts in step, or in a wrapper "
            f"such as gymnasium.wrappers.TransformReward. {FOR_A_TEAM}"
        ) from None


def is_missing_at_end(observation: Any, terminated: bool) -> bool:
    """Whether an episode's last observation is None. Nothing is learned from the one at a termination, so it may be."""
    if observation is None and not terminated:
        raise RunError(
            "the observation is None where the episode is truncated, but its value is learned from. Return the real "
            "observation, or end the episode as terminated."
        )
    return observation is None


def has_choices(actions: spaces.Space) -> bool:
    return any(not isinstance(leaf, spaces.Box) for _, leaf in leaves(actions, "action"))


def shows_mask(observations: spaces.Space, actions: spaces.Space, sources: Sequence[str]) -> bool:
    """Whether observations are Dicts that hold the action mask."""
    keyed = isinstance(observations, spaces.Dict) and MASK in observations.spaces
    return keyed and "observation" in sources and has_choices(actions)


def _count_choices(space: spaces.Space) -> int:
    return sum(int(choices(leaf)[0].sum()) for _, leaf in leaves(space, "action") if not isinstance(leaf, spaces.Box))


class MaskJoiner:
    """Makes one flat mask of all that an environment gives. An action is legal only if each of them allows it."""

    def __init__(self, actions: spaces.Space) -> None:
        self._actions, self.size = actions, _count_choices(actions)

    def join(self, masks: Sequence[Any]) -> np.ndarray:
        """Where some fit the action space, the others are taken to describe the actions inside a wrapper."""
        flat = [np.ones(self.size, bool) if mask is None else flat_mask(mask, self._actions) for mask in masks]
        fitting = [mask for mask in flat if mask.size == self.size] or flat[:1]
        return fitting[0] if len(fitting) == 1 else np.logical_and.reduce(fitting)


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
    size = _count_choices(space)
    flat = np.ones(size, bool) if mask is None or not size else flat_mask(mask, space)
    if flat.size != size:
        raise RunError(f"a part of the action mask has {flat.size} entries, but {space} has {size} choices")
    return flat


class InfoReader:
    """Copies from `info` into rows."""

    def __init__(
        self, keys: Sequence[InfoKey], actions: ActionCodec, masked: bool, lives: bool, wants_mask: bool = True
    ) -> None:
        self.masked, self.lives = masked, lives
        self.needed = masked or lives or bool(keys)
        self.extras: Extras = {"mask": ((sum(actions.branches),), np.bool_)} if masked else {}
        self._keys = [(entry.key, entry.key.split("."), entry.reduce) for entry in keys]
        self._reduces = any(entry.reduce != "last" for entry in keys)
        self._sums = [column for column, entry in enumerate(keys) if entry.reduce == "sum"]
        # A row's info has each key's value. To reduce them, it then has the count of steps that have given each.
        self.width = len(keys) * (1 + self._reduces)
        self._wants_mask = wants_mask and bool(actions.branches)
        self._space, self._starts = actions.space, np.cumsum([0, *actions.branches[:-1]])

    def check_step(self, info: Mapping[str, Any]) -> None:
        if "action_mask" in info and not self.masked and self._wants_mask:
            raise RunError('step gives info["action_mask"], but reset does not. Give it there too.')

    def read(self, info: Mapping[str, Any], rows: Rows, row: int) -> None:
        """Take the info of a reset, or of a step after which the episode goes on."""
        if self._keys:
            self._read_numbers(info, rows.info[row], is_last=False)
        if self.lives:
            lives = rows.arrays["lives"]
            rows.life_lost[row], lives[row] = info["lives"] < lives[row], info["lives"]
        if self.masked:
            self._read_mask(info, rows.percept["mask"][row], ended=False)

    def read_final(self, info: Mapping[str, Any], rows: Rows, row: int) -> None:
        """Take the info of an episode's last step."""
        if SUCCESS in info and info[SUCCESS] is not None:
            rows.outcome[row] = Outcome.SUCCEEDED if np.all(info[SUCCESS]) else Outcome.FAILED
        if not self.needed:
            return
        self._read_numbers(info, rows.info[row], is_last=True)
        rows.final_info[row], rows.info[row] = rows.info[row], np.nan
        rows.arrays["lives"][row] = 0
        if self.masked:
            self._read_mask(info, rows.final["mask"][row], ended=True)

    def _read_numbers(self, info: Mapping[str, Any], out: np.ndarray, is_last: bool) -> None:
        counts, is_reset = out[len(self._keys) :], False
        if self._reduces and math.isnan(counts[0]):
            counts[:], out[self._sums], is_reset = 0, 0, not is_last
        for column, (key, path, reduction) in enumerate(self._keys):
            value = info[key] if key in info else _nested(info, path)
            if value is None or (is_reset and reduction != "last"):
                continue
            number = _as_number(key, value)
            counts[column : column + 1] += 1
            if reduction != "last":
                number = _reduced(reduction, out[column], number, counts[column])
            out[column] = number

    def _read_mask(self, info: Mapping[str, Any], out: np.ndarray, ended: bool) -> None:
        """After an episode's last step, a branch may have nothing legal. It then counts as all legal."""
        if "action_mask" not in info and not ended:
            raise RunError('info has no "action_mask", though it had one after the first reset')
        mask = flat_mask(info["action_mask"], self._space) if "action_mask" in info else np.ones_like(out)
        if mask.shape != out.shape:
            advice = "If it is not meant for these actions, set env.mask_sources to []"
            raise RunError(f"the action_mask has {mask.size} entries, but there are {out.size} choices. {advice}.")
        open_branches = np.logical_or.reduceat(mask, self._starts)
        if not open_branches.all():
            if not ended:
                raise RunError("the action_mask allows no action, but the episode goes on")
            mask |= np.repeat(~open_branches, np.diff([*self._starts, len(mask)]))
        out[...] = mask


def _nested(info: Any, path: list[str]) -> Any:
    """It runs on every step, where pydash would take longer than a quick environment does."""
    for key in path:
        info = info.get(key) if isinstance(info, dict) else None
    return info


def _as_number(key: str, value: Any) -> float:
    try:
        return float(value) if isinstance(value, float | int) else np.asarray(value, dtype=np.float64).item()
    except (TypeError, ValueError):
        advice = f' Name one, as in "{key}.{next(iter(value))}".' if isinstance(value, Mapping) and value else ""
        raise RunError(f"info[{key!r}] is {value!r}, but info_keys takes only single numbers.{advice}") from None


def _reduced(reduction: str, so_far: float, number: float, count: float) -> float:
    """The sum, mean or maximum, once the `count`-th number has come."""
    if count == 1:
        return number
    if reduction == "mean":
        return so_far + (number - so_far) / count
    return so_far + number if reduction == "sum" else max(so_far, number)
