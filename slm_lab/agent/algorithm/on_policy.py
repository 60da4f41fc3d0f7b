"""The base of algorithms that learn from each rollout once."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slm_lab.agent.algorithm.learner import Learner, following
from slm_lab.agent.distributions import Categorical, Distribution
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.net.base import Net
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError

# Episodes vary in length and a compiled step has one shape, so their gradient is summed over pieces of this size.
_PIECE = 256


class OnPolicy(Learner):
    """Its settings have a `horizon`: the steps of each row in a rollout, or with OnPolicyReplay its episodes."""

    unread_net_keys: tuple[str, ...] = ("update_type", "update_frequency", "polyak_coef")
    shows_policy = False  # whether `act` goes through `choose`
    _seen: Columns = {}  # the percepts of the rollout being learned from

    @classmethod
    def check_settings(cls, agent: Any) -> None:
        super().check_settings(agent)
        if not MEMORIES.find(agent.memory.name).on_policy:
            problem = f"{agent.algorithm.name} is on-policy, and cannot learn from {agent.memory.name}"
            raise SpecError(f"{problem}. Use {cls.defaults['memory']['name']}.", "memory", "name")

    def choose(self, policy: Distribution, noise: Tensor | None) -> Batch:
        """For `act`: the "action", and if it is one discrete choice, the "log_policy" that it was drawn from."""
        shown = {"log_policy": policy.log_p[:, 0]} if isinstance(policy, Categorical) and policy.columns == 1 else {}
        return {"action": policy.sample(noise)} | shown

    def ready(self) -> bool:
        return self.memory.ready()

    def missing(self) -> int:
        return self.memory.missing()

    def slack(self) -> int:
        return 0 if self.memory.whole_episodes else self.memory.wanted // 4

    def sample(self) -> Columns:
        rollout = super().sample()
        self._seen = self.percepts(rollout)
        return rollout

    def refresh_and_learn(self) -> None:
        """Statistics are part of the policy, so they move after it has learned from what it did, and not before.

        The first rollout is the exception: it was played with no statistics at all.
        """
        if not self.updates:
            self.reader.refresh()
        self.learn()
        self.reader.refresh()
        if self._normalizing and len(self._seen.get("state", ())) > 1:
            with self.in_mode(training=True):
                for net in self._normalizing:
                    self.infer(net, self._seen)
        self._seen = {}

    @cached_property
    def _normalizing(self) -> list[Net]:
        """The nets that keep running statistics."""
        return [net for net in self.modules() if isinstance(net, Net) and list(net.buffers())]

    def percepts(self, rollout: Columns) -> Columns:
        """The columns that nets read."""
        return {name: rollout[name] for name in following(rollout)}

    def training_columns(self, rollout: Columns, **columns: np.ndarray) -> Columns:
        """The percepts and actions, with these columns. For recurrent nets, also where a sequence breaks."""
        restart = {"restart": np.roll(rollout["cut"], 1)} if self.carriers else {}
        return self.percepts(rollout) | {"action": rollout["action"]} | restart | columns

    def now_and_after(self, estimate: Callable[[Batch], Tensor], rollout: Columns, **extra: np.ndarray) -> np.ndarray:
        """Estimates [2, N] for each state and its next state. That is the next row's state, but at a cut.

        Each of `extra` is a column for all the states, and then for the next states at cuts.
        """
        cut = rollout["cut"]
        both = {name: np.concatenate([rollout[name], after[cut]]) for name, after in following(rollout).items()}
        found = self._estimate(estimate, both | extra)
        estimates = np.stack([found[: len(cut)], np.append(found[1 : len(cut)], found[:1])])
        estimates[1, cut] = found[len(cut) :]
        return estimates

    def minibatches(self, columns: Columns, size: int) -> Iterator[Columns]:
        """One pass in random order, a sequence at a time. The last minibatch is filled up from the first."""
        count, steps = len(columns["state"]), self._sequence_length()
        sequences, each = math.ceil(count / steps), math.ceil(size / steps)
        each = each if self.memory.whole_episodes else min(each, math.ceil(self.memory.wanted / steps))
        order = self.rng.permutation(sequences)
        if sequences % each:
            order = np.resize(order, math.ceil(sequences / each) * each)
        if steps > 1:
            order = (order[:, None] * steps + np.arange(steps)).ravel() % count
        return _pieces(columns, order, each * steps)

    def optimize_on_all(self, columns: Columns) -> None:
        """One optimiser step on a whole rollout. `update` must scale each transition's loss by `batch["weight"]`."""
        pieces = self.weighted_pieces(columns)
        for piece in pieces:
            self.optimize(piece, steps=int(not self.memory.whole_episodes))
        if self.memory.whole_episodes:
            self.optimize({}, self.apply_gradients)

    def weighted_pieces(self, columns: Columns) -> Iterator[Columns]:
        """A rollout in pieces of one shape, filled up with rows of no weight. The weights' mean is 1."""
        count, steps = len(columns["state"]), self._sequence_length()
        size = math.ceil((_PIECE if self.memory.whole_episodes else self.memory.wanted) / steps) * steps
        order = np.arange(math.ceil(count / size) * size)
        weight = (order < count) * (len(order) / count)
        for index, piece in enumerate(_pieces(columns, order % count, size)):
            yield piece | {"weight": weight[index * size : (index + 1) * size]}

    def minimize(self, loss: Tensor) -> Batch:
        """For `update` under `optimize_on_all`: step every optimiser, or with whole episodes only add up gradients."""
        if not self.memory.whole_episodes:
            return self.step_optimizers(loss)
        for optimizer in self.optimizers:
            optimizer.accumulate(loss)
        return {}

    def step_optimizers(self, loss: Tensor) -> Batch:
        return _joint_norm([optimizer.minimize(loss, retain_graph=True) for optimizer in self.optimizers])

    def apply_gradients(self, batch: Batch) -> Batch:
        return _joint_norm([optimizer.apply_accumulated() for optimizer in self.optimizers])

    def _estimate(self, estimate: Callable[[Batch], Tensor], columns: Columns) -> np.ndarray:
        """Bodies can run a method of theirs together, on short rollouts that are padded to one length."""
        rows = self.memory.wanted + self.memory.wanted // 8 + self.context.rows  # with room for the cuts
        short = len(columns["state"]) <= rows <= _PIECE and not self.memory.whole_episodes
        if self.run_estimate and short and getattr(estimate, "__self__", None) is self:
            return self.run_estimate(estimate, columns, rows)
        return self.infer(estimate, columns)

    def _sequence_length(self) -> int:
        lengths = {net.settings.seq_len for net in self.carriers}
        return math.lcm(*lengths)


def _joint_norm(norms: list[Tensor]) -> Batch:
    return {"grad_norm": norms[0] if len(norms) == 1 else torch.stack(norms).norm()}


def _pieces(columns: Columns, order: np.ndarray, size: int) -> Iterator[Columns]:
    """Small rows are gathered for many pieces at once, and large ones piece by piece."""
    stride = size * max(2**20 // (size * columns["state"][0].nbytes), 1)
    for first in range(0, len(order), stride):
        gathered = {name: column.take(order[first : first + stride], axis=0) for name, column in columns.items()}
        for start in range(0, len(gathered["state"]), size):
            yield {name: column[start : start + size] for name, column in gathered.items()}
