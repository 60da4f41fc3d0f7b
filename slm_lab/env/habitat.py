"""The base of environments that are never reset, and whose bodies are born and die."""

from collections.abc import Mapping, Sequence
from typing import Any

from slm_lab.env.base import Env
from slm_lab.space.rows import Columns

SCORE = "policy_score"


class Habitat(Env):
    """Nothing can be evaluated apart from it, so it scores its occupants as they live. A lower score is better."""

    has_seats = open_seats = True
    has_episodes = False
    watched = False  # it runs none of the user's code, and its first step may compile kernels
    tables: Mapping[str, Sequence[str]]  # the columns of each table of its own

    @property
    def extinct(self) -> bool:
        raise NotImplementedError

    @property
    def spent(self) -> bool:
        return self.clock.spent or self.extinct

    def take_rows(self, closing: bool = False) -> dict[str, Columns]:
        """Each table's new rows. They are no part of its state. `closing` adds those that only a run's end has."""
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        """For the summary. SCORE is the population's, or None if it has none."""
        raise NotImplementedError

    def occupants(self) -> Columns:
        """The `life`, `age` and SCORE of each body's occupant, by `b`. A vacancy has NaN."""
        raise NotImplementedError

    def as_text(self) -> str:
        raise NotImplementedError

    def show(self) -> None:
        """Draw it in a window."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        return {"extinct": self.extinct}
