"""A body: one agent's seat in one environment."""

from typing import TYPE_CHECKING, Any

from slm_lab.space.logs import GroupLog
from slm_lab.space.rows import Columns

if TYPE_CHECKING:
    import pandas as pd


class Body:
    """A handle on one body's share of its group. It holds no data of its own."""

    def __init__(self, log: GroupLog, index: int) -> None:
        self.group, self.index, self._log = log.group, index, log
        self.aeb = (self.group.a, self.group.e, self.group.slots[index])
        self.seat = self.group.seats[index] if self.group.seats else None

    @property
    def agent(self) -> Any:
        return self.group.agent

    @property
    def env(self) -> Any:
        return self.group.env

    @property
    def memory(self) -> Any:
        """Bodies that share weights share their memory too."""
        return self.agent and self.agent.memory_of(self.group, self.index)

    @property
    def train_df(self) -> "pd.DataFrame":
        """A row for each log point."""
        return self._log.dataframe("train", self.index)

    @property
    def eval_df(self) -> "pd.DataFrame":
        """A row for each evaluation."""
        return self._log.dataframe("eval", self.index)

    @property
    def transitions(self) -> Columns | None:
        """This body's share of the transitions that the latest tick completed, if it has any."""
        transitions = self.group.transitions
        if transitions is None:
            return None
        in_body = (transitions["row"] - self.group.first_row) // self.group.copies == self.index
        return {name: column[in_body] for name, column in transitions.items()} if in_body.any() else None

    @property
    def eval_columns(self) -> list[str]:
        return list(self._log.eval[-1]) if self._log.eval else []

    def latest(self, table: str, column: str) -> float | None:
        """The last value in a column of `train_df` or `eval_df`, if there is one."""
        blocks = getattr(self._log, table)
        value = blocks[-1][column][self.index].item() if blocks and column in blocks[-1] else None
        return value if value == value else None

    def __repr__(self) -> str:
        return f"Body{self.aeb}"
