"""Compact per-body logs, kept a group at a time. DataFrames are made from them on demand."""

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from slm_lab.space.group import Group
from slm_lab.space.rows import Columns, Outcome
from slm_lab.spec.errors import SpecError, show

if TYPE_CHECKING:
    import pandas as pd

MOVING_AVERAGE_EPISODES = 100
EPISODE_COLUMNS = ("a", "e", "b", "frame", "length", "total_reward", "terminated")
TRAIN_COLUMNS = (
    "a",
    "e",
    "b",
    "frame",
    "epi",
    "wall_t",
    "fps",
    "opt_step",
    "total_reward",
    "total_reward_ma",
    "loss",
    "lr",
    "explore_var",
    "length",
)
EVAL_COLUMNS = ("a", "e", "b", "frame", "episodes", "total_reward", "total_reward_std", "length", "opt_step", "wall_t")
SUCCESS = "is_success"  # the key of `info` that is logged unasked
AGAINST = "against_"  # starts the name of a column of returns against one opponent


def check_column_name(name: str, taken: Container[str] = ()) -> None:
    """For a column that a user adds."""
    if name in (*EPISODE_COLUMNS, *TRAIN_COLUMNS, *EVAL_COLUMNS, "life") or name in taken:
        raise SpecError(f"there is already a column named {show(name)}")
    if not name.strip() or name.lstrip()[0] in "=+-@":
        raise SpecError(f"{show(name)} cannot head a column: a spreadsheet would not read it as text")


def episode_metrics(episodes: Columns, info_keys: Sequence[str], has_success: bool = False) -> Columns:
    """The user's own numbers for each episode, by name.

    Once an environment is known to tell of success, an episode that does not tell of it has failed.
    """
    metrics = dict(zip(info_keys, episodes["info"].T, strict=False))
    if has_success or episodes["outcome"].any():
        metrics.setdefault(SUCCESS, (episodes["outcome"] == Outcome.SUCCEEDED).astype(float))
    return metrics | {name: column for name, column in episodes.items() if name.startswith(AGAINST)}


def given_keys(episodes: Columns, info_keys: Sequence[str]) -> set[str]:
    """Those that any of these episodes has given. A sum is 0 even where none has, so counts follow the values."""
    values, counts = np.split(episodes["info"], [len(info_keys)], axis=1)
    is_given = counts > 0 if counts.size else ~np.isnan(values)
    return {info_keys[column] for column in np.flatnonzero(is_given.any(axis=0)).tolist()}


def mean_by_body(body: np.ndarray, values: np.ndarray, bodies: int) -> np.ndarray:
    """The mean of each body's values, leaving out NaN. It is NaN for a body with none."""
    given = ~np.isnan(values)
    counts = np.bincount(body[given], minlength=bodies)
    return np.bincount(body[given], values[given], bodies) / np.where(counts, counts, np.nan)


class GroupLog:
    """A block of rows, one per body, for each log point and each evaluation."""

    saved = (
        "epi",
        "recent",
        "unreported",
        "longest",
        "successes",
        "has_success",
    )  # the blocks come back from the tables on disk

    def __init__(self, group: Group) -> None:
        self.group = group
        self.train: list[Columns] = []
        self.eval: list[Columns] = []
        bodies = len(group.slots)
        self.epi = np.zeros(bodies, np.int64)
        self.longest = 0  # the length of the longest episode that has been taken
        self.recent = np.full((bodies, MOVING_AVERAGE_EPISODES), np.nan)  # a ring of each body's latest returns
        self._averaged = ("total_reward", "length", *group.info_keys)
        self.unreported = np.zeros((2, len(self._averaged), bodies))  # sums and counts since the last log point
        self.successes = np.zeros(bodies)  # since the last log point
        self.has_success = False  # whether any episode has told of its success
        self.given_keys: set[str] = set()  # since the session started or resumed
        self._aeb = {"a": np.full(bodies, group.a), "e": np.full(bodies, group.e), "b": np.array(group.slots)}

    def take_episodes(self) -> Columns | None:
        """Count the group's newly finished episodes, and return them as rows of the episodes table."""
        episodes = self.group.assembler.take_episodes()
        if episodes is None:
            return None
        body = episodes["row"] // self.group.copies
        self.longest = max(self.longest, int(episodes["length"].max(initial=0)))
        rows = self._episode_rows(episodes, body) | ({"life": episodes["life"]} if self.group.has_lives else {})
        for index, name in enumerate(self._averaged):
            given = ~np.isnan(rows[name])
            np.add.at(self.unreported[0, index], body[given], rows[name][given])
            np.add.at(self.unreported[1, index], body[given], 1)
        self.given_keys |= given_keys(episodes, self.group.info_keys)
        self.has_success |= bool(episodes["outcome"].any())
        np.add.at(self.successes, body, episodes["outcome"] == Outcome.SUCCEEDED)
        order = np.argsort(body, kind="stable")
        rank = np.arange(len(body)) - np.searchsorted(body[order], body[order])
        places = (self.epi[body[order]] + rank) % MOVING_AVERAGE_EPISODES
        self.recent[body[order], places] = rows["total_reward"][order]
        self.epi += np.bincount(body, minlength=len(self.epi))
        return rows

    def longest_episode(self) -> int:
        """Among all that have ended, taken or not."""
        return int(max([self.longest, *(block["length"].max(initial=0) for block in self.group.assembler.episodes)]))

    def add_train(self, values: Mapping[str, Any]) -> Columns:
        """Add a log point, with means over the episodes that `take_episodes` has seen since the last."""
        sums, counts = self.unreported
        means = dict(zip(self._averaged, sums / np.where(counts, counts, np.nan), strict=True))
        if self.has_success:
            means.setdefault(SUCCESS, self.successes / np.where(counts[0], counts[0], np.nan))
        self.unreported[...] = self.successes[...] = 0
        remembered = np.where(self.epi, np.minimum(self.epi, MOVING_AVERAGE_EPISODES), np.nan)
        moving = np.nansum(self.recent, axis=1) / remembered
        self.train.append(self._block({**values, **means, "epi": self.epi, "total_reward_ma": moving}, TRAIN_COLUMNS))
        return self.train[-1]

    def add_eval(self, episodes: Columns, values: Mapping[str, Any]) -> Columns:
        """Add an evaluation, from its episodes, each with the `a` and `b` of the body that played it."""
        in_group = (episodes["a"] == self.group.a) & np.isin(episodes["b"], self.group.slots)
        episodes = {name: column[in_group] for name, column in episodes.items()}
        body = np.searchsorted(self.group.slots, episodes["b"])
        rows = self._episode_rows(episodes, body)
        bodies = len(self.epi)
        names = [*self._averaged, *(name for name in rows if name == SUCCESS or name.startswith(AGAINST))]
        means = {name: mean_by_body(body, rows[name], bodies) for name in names}
        spread = np.sqrt(mean_by_body(body, (rows["total_reward"] - means["total_reward"][body]) ** 2, bodies))
        scores = {"episodes": np.bincount(body, minlength=bodies), "total_reward_std": spread}
        self.eval.append(self._block({**values, **means, **scores}, EVAL_COLUMNS))
        return self.eval[-1]

    def add_scores(self, values: Mapping[str, Any]) -> Columns:
        """Add an evaluation that played no episodes."""
        self.eval.append(self._block({**values, "episodes": 0}, EVAL_COLUMNS))
        return self.eval[-1]

    def load(self, table: str, rows: Columns) -> None:
        """Take this group's blocks from all the rows of the `train` or `eval` table."""
        group = self.group
        in_group = np.flatnonzero((rows["a"] == group.a) & (rows["e"] == group.e) & np.isin(rows["b"], group.slots))
        blocks = [
            {name: column[chosen] for name, column in rows.items()} for chosen in in_group.reshape(-1, len(group.slots))
        ]
        setattr(self, table, blocks)

    def dataframe(self, table: str, index: int) -> "pd.DataFrame":
        """The `train` or `eval` rows of the group's `index`-th body."""
        import pandas as pd

        rows = [{name: column[index] for name, column in block.items()} for block in getattr(self, table)]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=TRAIN_COLUMNS if table == "train" else EVAL_COLUMNS)

    def _episode_rows(self, episodes: Columns, body: np.ndarray) -> Columns:
        rows = {name: column[body] for name, column in self._aeb.items()}
        rows |= {name: episodes[name] for name in EPISODE_COLUMNS[3:]} | {"length": episodes["length"].astype(np.int64)}
        return rows | episode_metrics(episodes, self.group.info_keys, self.has_success)

    def _block(self, values: Mapping[str, Any], leading: tuple[str, ...]) -> Columns:
        values = {**values, **self._aeb}
        return {name: np.full(len(self.epi), values.get(name, np.nan)) for name in (*leading, *values)}
