"""Observations that also say which seat they are for, so that seats which share weights can take roles."""

from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.space.leaves import Path

SEAT = "_seat"  # the key that is added to a Dict observation
_BARE = "_observation"  # any other observation goes into a Dict, under this key


def space_with_seat(space: spaces.Space, seats: int) -> spaces.Dict:
    entries = dict(space.spaces) if isinstance(space, spaces.Dict) else {_BARE: space}
    return spaces.Dict(entries | {SEAT: spaces.Discrete(seats)})


def bare_space(space: spaces.Space) -> spaces.Space:
    """The space as the environment has it, whether or not a seat has been added."""
    if not (isinstance(space, spaces.Dict) and SEAT in space.spaces):
        return space
    return space[_BARE] if _BARE in space.spaces else spaces.Dict({key: space[key] for key in space if key != SEAT})


def with_seat(space: Any, observation: Any, index: int | np.ndarray) -> dict[str, Any]:
    """An environment's observation, as one of the `space` that has the seat."""
    return {_BARE: observation, SEAT: index} if _BARE in space.spaces else {**observation, SEAT: index}


def bare_path(path: Path) -> Path:
    """Where a part other than the seat lies in the environment's own observation."""
    return path[1:] if path[:1] == (_BARE,) else path
