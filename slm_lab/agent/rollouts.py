"""An on-policy rollout, and the ways in which it becomes batches."""

import math
from collections.abc import Iterator

import numpy as np

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.returns import next_columns
from slm_lab.agent.training.steps import Estimate
from slm_lab.space.rows import Columns

# Episodes vary in length and a compiled step has one shape, so their gradient is summed over pieces of this size.
_PIECE = 256


class Rollout:
    """Transitions sorted by row, and then by time. The `cut` column marks the last of each unbroken sequence."""

    def __init__(self, learner: Learner, columns: Columns) -> None:
        self._learner, self._memory, self.columns = learner, learner.memory, columns
        self._sequence_length = math.lcm(*(getattr(net.settings, "seq_len", 1) for net in learner.carriers))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def values_and_next_values(self, estimate: Estimate, **extra: np.ndarray) -> np.ndarray:
        """Estimates [2, N] for each state and its next state. That is the next row's state, but at a cut.

        Each of `extra` is a column for all the states, and then for the next states at cuts.
        """
        cut = self["cut"]
        both = {name: np.concatenate([self[name], after[cut]]) for name, after in next_columns(self.columns).items()}
        found = self._estimate(estimate, both | extra)
        estimates = np.stack([found[: len(cut)], np.append(found[1 : len(cut)], found[:1])])
        estimates[1, cut] = found[len(cut) :]
        return estimates

    def for_update(self, **columns: np.ndarray) -> Columns:
        """What nets read and the actions, with these columns. For recurrent nets, also where a sequence breaks."""
        restart = {"restart": np.roll(self["cut"], 1)} if self._learner.carriers else {}
        names = (*next_columns(self.columns), "action", *self._learner.rollout_columns)
        return {name: self[name] for name in names} | restart | columns

    def minibatches(self, columns: Columns, size: int, epochs: int) -> Iterator[Columns]:
        """Passes in random order, a sequence at a time. A pass's last minibatch is filled up from its first."""
        count, steps = len(columns["state"]), self._sequence_length
        sequences, each = math.ceil(count / steps), math.ceil(size / steps)
        each = each if self._memory.whole_episodes else min(each, math.ceil(self._memory.wanted / steps))
        columns = self._learner.trainer.steps.kept_on_device(columns)
        for _ in range(epochs):
            order = self._learner.rng.permutation(sequences)
            if sequences % each:
                order = order.take(np.arange(math.ceil(sequences / each) * each), mode="wrap")
            if steps > 1:
                order = (order[:, None] * steps + np.arange(steps)).ravel() % count
            yield from _pieces(columns, order, each * steps)

    def optimize_on_all(self, columns: Columns) -> None:
        """One optimiser step on the whole rollout. `update` must scale each transition's loss by `batch["weight"]`."""
        learner = self._learner
        for piece in self.weighted_pieces(columns):
            learner.optimize(piece, steps=int(not learner.sums_gradients))
        if learner.sums_gradients:
            learner.optimize({}, learner.apply_gradients)

    def weighted_pieces(self, columns: Columns) -> Iterator[Columns]:
        """Pieces of one shape, filled up with rows of no weight. The weights' mean is 1."""
        count, steps = len(columns["state"]), self._sequence_length
        size = math.ceil((_PIECE if self._memory.whole_episodes else self._memory.wanted) / steps) * steps
        order = np.arange(math.ceil(count / size) * size)
        weight = (order < count) * (len(order) / count)
        for index, piece in enumerate(_pieces(columns, order % count, size)):
            yield piece | {"weight": weight[index * size : (index + 1) * size]}

    def _estimate(self, estimate: Estimate, columns: Columns) -> np.ndarray:
        """Bodies can run a method of theirs together, on short rollouts that are padded to one length."""
        learner, wanted = self._learner, self._memory.wanted
        most_rows = wanted + wanted // 8 + learner.context.rows  # with room for the cuts
        is_short = len(columns["state"]) <= most_rows <= _PIECE and not self._memory.whole_episodes
        if is_short and getattr(estimate, "__self__", None) is learner:
            return learner.trainer.steps.estimate(estimate, columns, most_rows)
        return learner.infer(estimate, columns)


def minibatches_per_frame(rollout: int, minibatch_size: int, episodic: bool) -> float:
    """In one pass over a rollout of this many transitions. That of whole episodes has no known length."""
    return 1 / minibatch_size if episodic else math.ceil(rollout / minibatch_size) / rollout


def _pieces(columns: Columns, order: np.ndarray, size: int) -> Iterator[Columns]:
    """Small rows are gathered for many pieces at once, and large ones piece by piece."""
    stride = size * max(2**20 // (size * columns["state"][0].nbytes), 1)
    for first in range(0, len(order), stride):
        gathered = {name: column.take(order[first : first + stride], axis=0) for name, column in columns.items()}
        for start in range(0, len(gathered["state"]), size):
            yield {name: column[start : start + size] for name, column in gathered.items()}
