"""Transition assembly: from what happens to rows, tick by tick, to transitions and episodes.

A row's percept and decision are held from when it acts until it is next due or its episode ends. Its rewards add
up meanwhile. That one rule serves turn-taking, next-step autoreset, slower clocks, and births and deaths.
"""

from collections.abc import Callable

import numpy as np

from slm_lab.space.rows import ORDINARY, Columns, Rows, join


class Assembler:
    """Call `open` when the agent has acted, and `close` when the environment has stepped.

    Transitions are columns: the percept (`state`, ...), the decision (`action`, ...), `reward`, the following
    percept (`next_state`, ...), `terminated`, `truncated` and `row`. They are valid until the next tick.
    """

    saved = ("held", "waiting", "pending", "total_reward", "length", "episodes", "_lockstep", "_all_due")

    def __init__(self, rows: Rows, first_row: int = 0) -> None:
        """`first_row` is the number of this group's first row among all the rows of its agent."""
        self.rows = rows
        count = len(rows)
        self.held: Columns = {}
        self.waiting = np.zeros(count, bool)  # acted, and has not yet seen the outcome
        self.pending = np.zeros(count)  # reward since the row acted
        self.total_reward = np.zeros(count)  # of the open episode
        self.length = np.zeros(count)
        self.episodes: list[Columns] = []  # finished, until someone takes them
        self.ignored = np.zeros(count, bool)  # the rows whose episodes are an opponent's, and are not recorded
        self.listener: Callable[[Columns], None] | None = None  # is shown each block of them as it comes
        self._row = np.arange(first_row, first_row + count)
        self._ones = np.ones(count)
        self._ordinary = bytes(ORDINARY) * count
        self._all_due = False
        self._lockstep = False  # all rows acted on this tick, so no reward is pending
        self._sources: list[tuple[np.ndarray, np.ndarray]] = []
        self._whole: Columns = {}
        self._bind()

    def open(self) -> None:
        """Hold the percept and decision of each due row."""
        rows = self.rows
        if len(self._sources) != len(rows.percept) + len(rows.decision):
            self._bind()
        self._lockstep = self._all_due or np.count_nonzero(rows.due) == len(rows)
        if self._lockstep:
            for held, source in self._sources:
                held[...] = source
            self.length += self._ones
            return
        acting = rows.due.nonzero()[0]
        for held, source in self._sources:
            held[acting] = source.take(acting, axis=0)
        self.length += rows.due
        self.waiting |= rows.due
        self.pending[acting] = 0

    def close(self, frame: int) -> Columns | None:
        """The transitions that this tick completes, if any."""
        rows = self.rows
        self.total_reward += rows.reward
        self._all_due = rows.flags.tobytes() == self._ordinary
        if self._lockstep:
            if self._all_due:
                return self._whole
            self.waiting[:] = True
            self.pending[:] = rows.reward
        else:
            self.pending += rows.reward
        ended = rows.terminated | rows.truncated
        closing = (self.waiting & (rows.due | ended)).nonzero()[0]
        self.waiting[closing] = False
        transitions = {name: column.take(closing, axis=0) for name, column in self._whole.items()}
        transitions["reward"] = self.pending[closing]
        transitions["terminated"] |= rows.life_lost[closing]
        if np.count_nonzero(ended):
            last = ended[closing].nonzero()[0]
            for name, final in rows.final.items():
                transitions[f"next_{name}"][last] = final.take(closing[last], axis=0)
            self.end_episodes(ended.nonzero()[0], frame)
        return transitions if len(closing) else None

    def take_episodes(self) -> Columns | None:
        """The episodes that have ended since the last call, in order."""
        self.merge_episodes()
        return self.episodes.pop() if self.episodes else None

    def merge_episodes(self) -> None:
        self.episodes = [join(self.episodes)] if self.episodes else []

    def abandon(self, frame: int) -> None:
        """End the open episodes where they are, as truncated. An action whose outcome is unknown is forgotten."""
        rows = self.rows
        rows.terminated[:], rows.final_info[:] = False, rows.info
        if self.length.any():
            self.end_episodes(np.flatnonzero(self.length), frame)
        self.total_reward[:] = self.waiting[:] = self._lockstep = self._all_due = False

    def end_episodes(self, ended: np.ndarray, frame: int) -> None:
        """Record the open episodes of these rows as over."""
        kept = ended[~self.ignored[ended]]
        self.add_episodes(
            {
                "row": kept,
                "frame": np.full(len(kept), frame),
                "length": self.length[kept],
                "total_reward": self.total_reward[kept],
                "terminated": self.rows.terminated[kept],
                "life": self.rows.life[kept],
                "info": self.rows.final_info[kept],
                "outcome": self.rows.outcome[kept],
            }
        )
        self.total_reward[ended] = self.length[ended] = self.rows.outcome[ended] = 0

    def add_episodes(self, block: Columns) -> None:
        self.episodes.append(block)
        if self.listener:
            self.listener(block)

    def _bind(self) -> None:
        """Make room for each column. An agent adds its extras when it first acts."""
        rows = self.rows
        sources = rows.percept | rows.decision
        for name, source in sources.items():
            self.held.setdefault(name, np.zeros_like(source))
        self._sources = [(self.held[name], source) for name, source in sources.items()]
        following = {f"next_{name}": column for name, column in rows.percept.items()}
        outcome = {"reward": rows.reward, "terminated": rows.terminated, "truncated": rows.truncated}
        self._whole = self.held | following | outcome | {"row": self._row}


class Tally(Assembler):
    """Counts episodes and makes no transitions, so that no state is ever copied."""

    def open(self) -> None:
        self.length += self.rows.due

    def close(self, frame: int) -> None:
        self.total_reward += self.rows.reward
        if len(ended := (self.rows.terminated | self.rows.truncated).nonzero()[0]):
            self.end_episodes(ended, frame)
