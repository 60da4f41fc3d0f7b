"""One copy of an environment, played at random, so that two plays can be compared."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import psutil

from slm_lab.env.base import ENV_KINDS, Purpose
from slm_lab.env.settings import SteppedSettings
from slm_lab.env.stepped import SteppedEnv
from slm_lab.space.actions import draw_into
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.observations import Part
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import SpecError
from slm_lab.storage.state import capture, restore

CHANNELS = 256  # numbers that describe a step
_SMALLEST_SCREEN = 36  # a side of this many entries is taken to be of pixels, whatever it shows


class RandomPlay:
    """`reset` and `step` give a row of CHANNELS numbers, or None if the environment has raised.

    The actions and the global generators depend only on the seed and the step.
    """

    def __init__(self, settings: SteppedSettings, seed: int) -> None:
        with seeded_globals(seed):
            purpose = Purpose(1, seed, probing=True)
            self.env = cast(
                SteppedEnv, ENV_KINDS.find(settings.kind)(settings, 0, Seating({0: None}, {0: None}), purpose)
            )
        self._space = AEBSpace(self.env.groups)
        self.env.join(self._space)
        self._seed = self._steps = 0
        self._peak = 0  # the largest byte that a small grid has shown

    def reset(self, seed: int) -> np.ndarray | None:
        self._seed, self._steps = seed, 0
        with self._surviving():
            self.env.space_reset(seed)
            return self._row()
        return None

    def step(self) -> np.ndarray | None:
        self._steps += 1
        rng = stream(self._seed, "actions", self._steps)
        with self._surviving():
            for group in self.env.groups:
                draw_into(group.rows.action, group.actions, group.rows.percept.get("mask"), rng)
            self.env.space_step(self._space.action)
            return self._row()
        return None

    def play(self, seed: int, steps: int) -> np.ndarray:
        return as_trace([self.reset(seed), *(self.step() for _ in range(steps))])

    def describe(self) -> tuple[Any, bool]:
        """The environment's sample, and whether its copies can be stepped in other processes."""
        return self.env.sample, self.env.can_leave_process

    def small_grid_peak(self) -> int | None:
        """The largest byte that grids have shown. It is None if there are none, or if one is as large as a screen."""
        grids = [part for group in self.env.groups for part in group.states.parts if _is_grid(part)]
        return self._peak if grids and all(_is_small(part) for part in grids) else None

    def carried(self) -> Any:
        """The copy's attributes, as `Env.carried` gives them."""
        return next(iter(self.env.carried()), None)

    def position(self) -> Any:
        """Where it is in mid-episode, or None if attributes alone cannot tell."""
        carried = self.carried()
        if self.env.open_seats or not (carried and carried["now"]["whole"]):
            return None
        return carried, capture([group.single_rows for group in self.env.groups]), self._seed, self._steps

    def take_position(self, position: Any) -> bool:
        """Returns whether it could."""
        carried, rows, self._seed, self._steps = position
        with self._surviving():
            self.env.take_carried([carried])
            restore([group.single_rows for group in self.env.groups], rows)
            return True
        return False

    def memory(self) -> int:
        """The bytes that this process and those that it has started take."""
        this = psutil.Process()
        return sum(process.memory_info().rss for process in (this, *this.children(recursive=True)))

    def identity(self) -> int:
        return id(self.env.first_copy().unwrapped)

    def close(self) -> None:
        self.env.close()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A fault in the environment's own code is left for training to meet, which says where and when it came."""
        try:
            with seeded_globals(derive_seed(self._seed, "globals", self._steps)):
                yield
        except SpecError:
            raise
        except (Exception, SystemExit):
            pass

    def _row(self) -> np.ndarray:
        """Sums of the rewards and the flags, a checksum of the states, and the first entries of those."""
        totals, states = np.zeros(4), []
        for group in self.env.groups:
            rows = group.single_rows
            ended = rows.terminated | rows.truncated
            totals += rows.reward.sum(), abs(rows.reward).sum(), ended.sum(), rows.due.sum()
            shown, final = rows.state[rows.due], rows.final["state"][ended]
            states += [shown.ravel(), final.ravel()]
            for part in filter(_is_grid, group.states.parts):
                self._peak = max(
                    self._peak, *(int(group.states.byte_entries(s, part).max(initial=0)) for s in (shown, final))
                )
        row, entries = np.zeros(CHANNELS), np.concatenate(states)
        first = entries[: CHANNELS - 5]
        row[: 5 + len(first)] = *totals, zlib.crc32(entries.tobytes()), *first
        return row


def as_trace(rows: list[np.ndarray | None]) -> np.ndarray:
    """An array of [step, channel], with infinities where the environment raised."""
    return np.array([np.full(CHANNELS, np.inf) if row is None else row for row in rows])


def differing_channels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((first != second) & ~(np.isnan(first) & np.isnan(second))).any(axis=0)


def _is_grid(part: Part) -> bool:
    return bool(part.highest) and len(part.shape) > 1


def _is_small(part: Part) -> bool:
    return sorted(part.shape)[-2] < _SMALLEST_SCREEN
