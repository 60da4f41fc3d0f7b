"""A group: the bodies of one agent in one environment that share spaces."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from slm_lab.space.actions import ActionCodec, draw_into
from slm_lab.space.assembly import Assembler
from slm_lab.space.clock import Clock
from slm_lab.space.goals import GoalRules
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns, Rows
from slm_lab.space.stacking import FrameStack
from slm_lab.spec.errors import RunError


class Group:
    """Dense buffers for some bodies. The i-th of them owns `copies` rows, from row `i * copies` on."""

    saved = ("rows", "assembler", "stack", "decision", "loss", "explore_var")
    seats: Sequence[str] = ()  # the name of each body's seat, where it has one
    agent: Any = None  # once it has been seated
    env: Any = None
    is_alone = False  # whether its one body is the only one in its space, and so needs no coordinates
    find_goal_rules: Callable[[], GoalRules | None] | None = None  # where its kind of environment may have goals
    samples = False  # whether an agent that does not explore here still draws its actions from its policy
    has_lives = False  # whether `rows.life` tells the successive occupants of a slot apart
    mortal = False  # whether the end of an occupant's episode is the end of its life
    global_states: StateCodec | None = None  # of the percept's "global_state", if it has one

    def __init__(
        self,
        a: int,
        e: int,
        slots: Sequence[int],
        rows: Rows,
        states: StateCodec,
        actions: ActionCodec,
        env_name: str,
        clock: Clock,
        info_keys: Sequence[str] = (),
        frames: int = 1,
    ) -> None:
        self.a, self.e, self.slots = a, e, list(slots)
        self.single_rows = rows  # as the environment writes them, with no frames stacked
        self.stack = FrameStack(rows, frames) if frames > 1 else None
        self.rows, self.states, self.actions = self.stack.rows if self.stack else rows, states.widened(frames), actions
        self.env_name, self.clock, self.info_keys = env_name, clock, list(info_keys)
        self.copies = len(rows) // len(self.slots)
        self.number_rows_from(0)
        self.decision = self.rows.decision
        self.active = True  # whether its environment steps on this tick
        self.transitions: Columns | None = None  # those that the latest tick completed
        self.loss, self.explore_var = np.zeros((2, len(self.slots)))  # the latest, per body
        self._floats, self._final_floats = states.float_entries(rows.state), states.float_entries(rows.final["state"])

    def number_rows_from(self, first_row: int) -> None:
        """Set where this group's rows start among those of its agent, before the first tick."""
        self.first_row = first_row
        vars(self).pop("assembler", None)

    @cached_property
    def assembler(self) -> Assembler:
        return Assembler(self.rows, self.first_row)

    def draw_actions(self, rng: np.random.Generator) -> None:
        """Give every row a random legal action."""
        draw_into(self.rows.action, self.actions, self.rows.percept.get("mask"), rng)

    def after_reset(self) -> None:
        if self.stack:
            self.stack.reset()
        self._check_states(self._floats, self.rows.due)

    def after_act(self) -> None:
        wrong = self.actions.invalid_rows(self.rows.action)
        if wrong is not None:
            for row in wrong[self.rows.due[wrong]]:
                self._stop(
                    row, f"the agent chose {self.rows.action[row].tolist()}, which is no action of {self.actions.space}"
                )
        self.assembler.open()

    def require_legal(self, rows: np.ndarray, player: str) -> None:
        """Stop if one of these rows has an action that its mask forbids. `after_act` checks the space itself."""
        mask, branches = self.rows.percept.get("mask"), self.actions.branches
        if mask is None or not len(rows) or self.actions.invalid_rows(self.rows.action[rows]) is not None:
            return
        places = self.rows.action[rows, : len(branches)].astype(int) + np.cumsum([0, *branches[:-1]])
        for row in rows[~mask[rows[:, None], places].all(1)]:
            action = self.actions.decode_rows(self.rows.action[row : row + 1].copy())[0]
            self._stop(row, f"{player} chose the action {action}, which the action mask forbids")

    def after_step(self) -> None:
        rows = self.rows
        # A sum of squares is the quickest test. One that merely overflowed passes the exact tests inside.
        if not math.isfinite(float(np.vdot(self._floats, self._floats)) + np.vdot(rows.reward, rows.reward)):
            for row in np.flatnonzero(~np.isfinite(rows.reward)):
                self._stop(row, f"the reward is {rows.reward[row]}")
            self._check_states(self._floats, rows.due)
        if self.stack:
            self.stack.step()
        episodes = len(self.assembler.episodes)
        self.transitions = self.assembler.close(self.clock.frame)
        if len(self.assembler.episodes) != episodes:
            final = self._final_floats
            if not math.isfinite(np.vdot(final, final)):
                self._check_states(final, rows.terminated | rows.truncated)

    def _check_states(self, floats: np.ndarray, among: np.ndarray) -> None:
        floats = floats.reshape(len(among), -1)
        for row, entry in np.argwhere(~np.isfinite(floats) & among[:, None])[:1]:
            part = next(part for part in self.states.parts if entry < part.stop)
            self._stop(row, f"entry {entry - part.start} of the {part.name} is {floats[row, entry]}")

    def _stop(self, row: Any, problem: str) -> NoReturn:
        raise RunError(f"{self.locate(row)}: {problem}")

    def locate(self, row: int | None = None) -> str:
        """Where and when something happened to a row, or to the whole group."""
        if row is None:
            others = len(self.slots) - 1
            place = f"body {(self.a, self.e, self.slots[0])}" + (f" and {others} more" if others else "")
        else:
            body, copy = divmod(int(row), self.copies)
            place = f"body {(self.a, self.e, self.slots[body])}" + (f" ({self.seats[body]})" if self.seats else "")
        copy_place = f"copy {copy}, " if row is not None and self.copies > 1 else ""
        body_place = "" if self.is_alone else f"{place}, "
        return f"environment {self.e} ({self.env_name}), {body_place}{copy_place}frame {self.clock.frame}"
