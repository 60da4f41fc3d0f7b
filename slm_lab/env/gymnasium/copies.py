"""Stepping single environments, one after another."""

import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slm_lab.env.base import Resumption
from slm_lab.env.copy import Copy
from slm_lab.env.findings import Findings
from slm_lab.env.gymnasium.atari import is_atari
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.gymnasium.resetting import seeded_reset
from slm_lab.env.info import InfoReader, as_reward, check_step_result, is_missing_at_end
from slm_lab.env.tape import ANCHOR_STEPS, ATARI_ANCHOR_STEPS, MAX_STEPS, Tape
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import ORDINARY, Allocator, Rows
from slm_lab.space.seeds import derive_seed
from slm_lab.storage.attributes.digests import Digests


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to step some of an environment's rows."""

    factory: Factory
    states: StateCodec
    actions: ActionCodec
    info: InfoReader
    count: int
    one_episode: bool
    seed: int

    @property
    def anchor_steps(self) -> int:
        return ATARI_ANCHOR_STEPS if is_atari(self.factory.source) else ANCHOR_STEPS

    def allocate(self, zeros: Allocator = np.zeros) -> Rows:
        return Rows.allocate(self.count, self.states, self.actions, self.info.extras, self.info.width, zeros)

    def stepper(self, rows: Rows, start: int, stop: int, render_mode: str | None = None, given: Any = None) -> "Copies":
        return Copies(self, rows, start, stop, render_mode, given)


class GymnasiumCopy(Copy):
    def begin(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return seeded_reset(self.env, seed)


class Copies:
    """Steps the copies in rows `start` to `stop`. A copy is reset on the tick that ends its episode.

    A `given` environment is the only copy. An evaluation only borrows it.
    """

    def __init__(self, plan: Blueprint, rows: Rows, start: int, stop: int, render_mode: str | None, given: Any) -> None:
        self.plan, self.rows, self._start = plan, rows[start:stop], start
        self.copies = [
            GymnasiumCopy(
                partial(plan.factory, render_mode if row == 0 else None),
                derive_seed(plan.seed, row),
                plan.factory.tracked,
                given,
                lent=plan.one_episode,
            )
            for row in range(start, stop)
        ]
        self._dealt: list[int] | None = None  # if given, only the first copies play, each from its seed here
        self._playing: list[tuple[int, Any]] = []
        self._flagged = True  # whether end flags may be up: from the last tick, or in rows that were restored
        self._unchecked = True  # what the first `step` returns is checked
        self._tape, self._seed, self._anchor_steps = Tape(self.rows.action, self.rows.reward), 0, plan.anchor_steps
        self._anchored_at = [0] * len(self.copies)  # the tick of each copy's latest seeded reset

    def deal(self, seeds: list[int]) -> None:
        self._dealt = seeds

    def reset(self, seed: int) -> None:
        self._seed, self._flagged = seed, True
        self._tape.rewind()
        self._playing = [(row, copy.env) for row, copy in enumerate(self.copies[: len(self._dealt or self.copies)])]
        self.rows.flags[:] = ORDINARY
        self.rows.due[len(self._playing) :] = self.rows.reward[len(self._playing) :] = False
        self.rows.info[:] = np.nan
        digests: Digests = {}
        for row, _ in self._playing:
            try:
                if not self.plan.one_episode:
                    self.copies[row].mark(digests)
                self._show_start(row, *self._anchor(row, 0, digests))
            except Exception as error:
                error.copy_index = self._start + row  # type: ignore[attr-defined]
                raise

    def step(self) -> int:
        """Step each playing copy, and return how many did."""
        rows, plan, playing = self.rows, self.plan, self._playing
        if self._flagged:
            rows.terminated[:] = rows.truncated[:] = rows.reward[:] = self._flagged = False
        actions = plan.actions.decode_rows(rows.action)
        write, states, rewards = plan.states.write, rows.state, rows.reward
        check, self._unchecked, read_info = self._unchecked, False, plan.info.needed
        row = 0
        try:
            for row, env in playing:
                result = env.step(actions[row])
                if check:
                    check_step_result(result)
                    plan.info.check_step(result[4])
                observation, reward, terminated, truncated, info = result
                try:
                    rewards[row] = reward
                except (TypeError, ValueError):
                    rewards[row] = as_reward(reward)
                if terminated or truncated:
                    self._end(row, observation, info, terminated, truncated)
                    continue
                write(states, row, observation)
                if read_info:
                    plan.info.read(info, rows, row)
        except Exception as error:
            error.copy_index = self._start + row  # type: ignore[attr-defined]
            raise
        if not plan.one_episode:
            self._tape.record()
        return len(playing)

    def tracks(self) -> list[dict[str, Any]]:
        digests: Digests = {}
        parts = zip(self._tape.tracks(), self.rows.state, self.copies, self._anchored_at, strict=True)
        return [
            track | {"seen": zlib.crc32(state.tobytes()), "anchored_at": anchored_at} | copy.track(digests)
            for track, state, copy, anchored_at in parts
        ]

    def replay(self, seed: int, tracks: list[dict[str, Any]], findings: Findings) -> list[Resumption]:
        tracks = tracks[self._start : self._start + len(self.copies)]
        self._tape.load(tracks)
        self._seed, self._flagged, outcomes = seed, True, []
        for row, (copy, track) in enumerate(zip(self.copies, tracks, strict=True)):
            replay = partial(self._replay_row, row, track) if Tape.is_whole(track) else None
            outcomes.append(copy.bring_back(track, replay, findings))
            self._anchored_at[row] = track["anchored_at"]
        self._playing = [(row, copy.env) for row, copy in enumerate(self.copies)]
        return outcomes

    def carried(self) -> list[Any]:
        digests: Digests = {}
        return [copy.carried(digests) for copy in self.copies]

    def take_carried(self, carried: list[Any]) -> None:
        digests: Digests = {}
        for copy, attributes in zip(self.copies, carried[self._start :], strict=False):
            copy.take_carried(attributes, digests)

    def set_attr(self, name: str, encoded: str) -> None:
        for copy in self.copies:
            copy.changes.make(copy.env, self._tape.ticks, name, encoded)

    def first_env(self) -> Any:
        return self.copies[0].env

    def render(self) -> Any:
        return self.first_env().render()

    def close(self) -> None:
        for copy in self.copies:
            copy.close()

    def _replay_row(self, row: int, track: dict[str, Any]) -> bool:
        """Play a copy's actions since its mark, and say whether the rewards and the last state are the saved ones."""
        env, changes = self.copies[row].env, self.copies[row].changes
        observation, _ = self._anchor(row, track["anchor"], {})
        changes.repeat_after(env, track["anchor"])
        played = zip(self.plan.actions.decode_rows(track["actions"]), track["rewards"], strict=True)
        for tick, (action, paid) in enumerate(played, start=track["anchor"] + 1):
            observation, reward, terminated, truncated, _ = env.step(action)
            if as_reward(reward) != paid:
                return False
            if terminated or truncated:
                observation, _ = self._anchor(row, tick, {}) if self._is_anchor_due(row, tick) else env.reset()
            changes.repeat_after(env, tick)
        self.plan.states.write(self.rows.state, row, observation)
        return zlib.crc32(self.rows.state[row].tobytes()) == track["seen"]

    def _is_anchor_due(self, row: int, tick: int) -> bool:
        return tick - self._anchored_at[row] >= self._anchor_steps

    def _anchor(self, row: int, tick: int, digests: Digests) -> tuple[Any, dict[str, Any]]:
        self._anchored_at[row] = tick
        seed = self._dealt[row] if self._dealt else derive_seed(self._seed, self._start + row, tick)
        return self.copies[row].begin_tracked(seed, digests)

    def _show_start(self, row: int, observation: Any, info: dict[str, Any]) -> None:
        self.plan.states.write(self.rows.state, row, observation)
        if self.plan.info.needed:
            self.plan.info.read(info, self.rows, row)

    def _end(self, row: int, observation: Any, info: dict[str, Any], terminated: bool, truncated: bool) -> None:
        rows, plan = self.rows, self.plan
        rows.terminated[row], rows.truncated[row], self._flagged = terminated, truncated, True
        if is_missing_at_end(observation, terminated):
            rows.final["state"][row] = rows.state[row]
        else:
            plan.states.write(rows.final["state"], row, observation)
        plan.info.read_final(info, rows, row)
        if plan.one_episode:
            rows.due[row] = False
            self._playing = [entry for entry in self._playing if entry[0] != row]
            return
        tick, copy = self._tape.ticks + 1, self.copies[row]
        if not self._is_anchor_due(row, tick):
            self._show_start(row, *copy.env.reset())
            return
        overdue = tick - self._tape.anchors[row] > MAX_STEPS // 2
        if copy.mark({}, sharing=0 if overdue else len(self.copies)):
            self._tape.anchors[row] = tick
        self._show_start(row, *self._anchor(row, tick, {}))
