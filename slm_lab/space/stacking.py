"""Frame stacking, for any kind of environment."""

import numpy as np

from slm_lab.space.rows import Rows


class FrameStack:
    """`rows` are the environment's rows, but for their states: each is the last few, oldest first.

    An episode starts with its first state repeated, so no stack reaches back into the episode before.
    """

    saved = ("stack", "fresh")

    def __init__(self, single: Rows, frames: int) -> None:
        self._single = single
        shape = (len(single), frames, *single.state.shape[1:])
        self.stack, self._final = np.zeros(shape, single.state.dtype), np.zeros(shape, single.state.dtype)
        self.rows = Rows(single.arrays | {"percept.state": self.stack, "final.state": self._final})
        self.fresh = np.ones(len(single), bool)  # the row's next state is the first of an episode

    def reset(self) -> None:
        self.fresh[:] = True
        self._take_states()

    def step(self) -> None:
        single = self._single
        ended = (single.terminated | single.truncated).nonzero()[0]
        if len(ended):
            self._final[ended, :-1], self._final[ended, -1] = self.stack[ended, 1:], single.final["state"][ended]
            self.fresh[ended] = True
        self._take_states()

    def _take_states(self) -> None:
        single, stack = self._single, self.stack
        due = slice(None) if np.count_nonzero(single.due) == len(stack) else single.due
        stack[due, :-1], stack[due, -1] = stack[due, 1:], single.state[due]
        if np.count_nonzero(self.fresh):
            starting = self.fresh & single.due
            stack[starting], self.fresh[starting] = single.state[starting, None], False
