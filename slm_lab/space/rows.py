"""The dense buffers through which an environment and its agents talk."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec

Columns = dict[str, np.ndarray]
Allocator = Callable[[tuple[int, ...], Any], np.ndarray]
Extras = dict[str, tuple[tuple[int, ...], Any]]
# The flags of a row that is due, and to which nothing else has happened.
ORDINARY = (True, False, False, False)


class Outcome:
    """What an episode's last step says of its success."""

    UNTOLD, FAILED, SUCCEEDED = range(3)


class Rows:
    """One tick's data for some rows: one row per body and copy of the environment.

    The environment writes:
        percept     what each row sees now: "state", and any extras such as "mask"
        final       the same at the moment an episode ended, valid for the rows where one did
        reward      earned on this tick, whether or not the row acted
        due         whether the row is to act on `percept`
        terminated, truncated
        life_lost   the transition counts as terminated, but the episode goes on
        info        the value so far of each `info_keys` entry in the row's episode; `final_info` as for `final`
        outcome     an `Outcome`, where an episode has just ended
        life        which occupant the row's body has, where they change

    The agent writes `decision`: "action", and any extras such as "log_prob". It is read only for due rows. Where
    the environment has given them a `log_policy`, the agent also writes the log-probability of each choice there.
    That is no part of the decision, so no memory holds it.
    """

    saved = ("arrays",)
    log_policy: np.ndarray | None = None

    def __init__(self, arrays: Columns) -> None:
        self.arrays = arrays
        self.percept, self.final, self.decision = (
            {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
            for prefix in ("percept.", "final.", "decision.")
        )
        self.state, self.action = self.percept["state"], self.decision["action"]
        self.reward, self.info, self.final_info = arrays["reward"], arrays["info"], arrays["final_info"]
        self.flags, self.life, self.outcome = arrays["flags"], arrays["life"], arrays["outcome"]
        self.due, self.terminated, self.truncated, self.life_lost = self.flags.T

    @classmethod
    def allocate(
        cls,
        count: int,
        states: StateCodec,
        actions: ActionCodec,
        extras: Extras | None = None,
        infos: int = 0,
        zeros: Allocator = np.zeros,
    ) -> Self:
        """`extras` gives the shape and type of each entry of a percept besides the state."""
        percept: Extras = {"state": (states.shape, states.dtype), **(extras or {})}
        layout = {
            **{f"{moment}.{name}": entry for moment in ("percept", "final") for name, entry in percept.items()},
            "decision.action": ((actions.width,), actions.dtype),
            "reward": ((), np.float64),
            "info": ((infos,), np.float64),
            "final_info": ((infos,), np.float64),
            "lives": ((), np.int64),
            "life": ((), np.int64),
            "outcome": ((), np.int8),
            "flags": ((len(ORDINARY),), np.bool_),
        }
        return cls({name: zeros((count, *shape), dtype) for name, (shape, dtype) in layout.items()})

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice) -> "Rows":
        """A view of some of the rows."""
        return Rows({name: array[rows] for name, array in self.arrays.items()})


def join(blocks: Sequence[Columns]) -> Columns:
    """Blocks with the same columns, one after another."""
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
