"""What every kind of recording has in common."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slm_lab.space.actions import ActionCodec
from slm_lab.space.group import Group
from slm_lab.space.leaves import outlines
from slm_lab.space.observations import StateCodec
from slm_lab.space.seat_ids import bare_space
from slm_lab.spec.errors import SpecError


class Steps(NamedTuple):
    """One episode of T steps, as the lab encodes it. It has T + 1 states and masks. If not terminated, it was cut."""

    states: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    lives: np.ndarray | None = None  # an Atari game's, at each state


class Recording:
    path: Path
    observation_space: Any
    action_space: Any
    steps: int
    masked: bool

    def episodes(self, states: StateCodec, actions: ActionCodec, seat_ids: Sequence[str] = ()) -> Iterator[Steps]:
        """Encoded for an environment whose spaces fit. `seat_ids` are the seats that `states` tells apart."""
        raise NotImplementedError

    def require_spaces(self, group: Group) -> None:
        seen = bare_space(group.states.space)
        if outlines(self.observation_space, self.action_space) != outlines(seen, group.actions.space):
            raise SpecError(
                f"{self.path} has the observations {self.observation_space} and the actions {self.action_space}, "
                f"but {group.env_name} has {seen} and {group.actions.space}"
            )
