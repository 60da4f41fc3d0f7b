"""Replay of sequences for recurrent nets, with stored carries and burn-in (Kapturowski et al. 2019, R2D2)."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from slm_lab.agent.context import Context
from slm_lab.agent.memory.replay import Replay, ReplaySettings
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Whole


class SequenceSettings(ReplaySettings):
    batch_size: Count = 256
    """Transitions in a batch. It is rounded up to whole sequences of `net.seq_len`."""
    burn_in: Annotated[Whole, Field(le=1024)] = 8
    """Steps before a sequence over which the net brings its stored hidden state up to date, without learning."""


class SequenceReplay(Replay):
    """A batch is ordinary transitions, `seq_len` in a row from each of a few episodes, and what led up to them.

    For each sequence, "history" holds the states of the burn-in, of the sequence, and of the steps that its targets
    reach. Each transition's "position" is that of its state among the states after the burn-in. The carries are those
    that the nets had when they acted on the first real state of the history, which "burn_in" marks.
    """

    Settings = SequenceSettings
    settings: SequenceSettings
    keeps_sequences = follows_episodes = True
    samples_evenly = False
    transient = ("predecessor",)

    def __init__(self, settings: SequenceSettings, context: Context) -> None:
        super().__init__(settings, context)
        if settings.dataset:
            raise SpecError("recordings have no hidden states, so they cannot fill a SequenceReplay", "dataset")
        lengths = [net.seq_len for net in context.agent.nets.values() if hasattr(net, "seq_len")]
        if not lengths:
            raise SpecError("SequenceReplay is for a RecurrentNet. Use Replay.", "name")
        self._length: int = max(lengths)
        self.predecessor = np.full(self.capacity, -1, np.int32)  # in the same episode, or -1

    def add(self, transitions: Columns) -> None:
        """The carry that a step leaves is the next step's own, so it is not kept twice."""
        super().add({name: column for name, column in transitions.items() if not name.startswith("next_carry")})

    def draw(self) -> np.ndarray:
        return self.rng.integers(len(self), size=-(-self.settings.batch_size // self._length))

    def read(self, slots: np.ndarray) -> Columns:
        """Each slot takes a random place in its sequence, which is then moved to lie within the episode."""
        length, burn_in, each = self._length, self.settings.burn_in, np.arange(len(slots))[:, None]
        middle = burn_in + length - 1
        before = _walk(self.predecessor, slots, middle)[:, ::-1]
        chain = np.concatenate([before, slots[:, None], _walk(self.successor, slots, length + self._steps - 2)], 1)
        first = (before < 0).sum(1, keepdims=True)
        stop = first + (chain >= 0).sum(1, keepdims=True)
        start = np.maximum(np.minimum(middle - self.rng.integers(length, size=first.shape), stop - length), first)

        # An episode that is too short gives some transitions twice, so that no algorithm has padding to leave out.
        turned = np.arange(length) + self.rng.integers(length, size=first.shape)
        position = turned % np.minimum(stop - start, length)
        batch = super().read(chain[each, start + position].ravel())
        next_position = np.minimum(position + self._steps, stop - start)

        places = start + np.arange(-burn_in, length + self._steps)
        stored = chain[each, places.clip(first, stop - 1)].ravel()
        states = self.frames.read(stored, stored) if self.frames else self._take(["state", "next_state"], stored)
        history, is_after_the_end = states["state"].copy(), (places >= stop).ravel()
        history[is_after_the_end] = states["next_state"][is_after_the_end]
        opening = np.maximum(start - burn_in, first)
        shared = {"history": history, "burn_in": places[:, : burn_in + 1] == opening}
        shared |= self._take([name for name in self.columns if name.startswith("carry")], chain[each, opening].ravel())
        shared |= {f"next_{name}": column for name, column in shared.items()}
        return batch | shared | {"position": position, "next_position": next_position}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        linked = np.flatnonzero(self.successor >= 0)
        self.predecessor[:] = -1
        self.predecessor[self.successor[linked]] = linked

    def _link(self, slots: np.ndarray, transitions: Columns) -> np.ndarray:
        orphans = self.successor[slots]
        self.predecessor[orphans[orphans >= 0]] = -1
        self.predecessor[slots] = previous = super()._link(slots, transitions)
        return previous


def _walk(links: np.ndarray, slots: np.ndarray, steps: int) -> np.ndarray:
    """The slots [N, steps] that links lead to from each, with -1 from where they end."""
    chain = np.empty((len(slots), steps), np.intp)
    for step in range(steps):
        chain[:, step] = slots = np.where(slots < 0, -1, links[slots])
    return chain
