"""Stepping single environments, one after another."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from slm_lab.env.gymnasium.atari import is_atari
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.info import InfoReader
from slm_lab.env.tape import ANCHOR_STEPS, ATARI_ANCHOR_STEPS, Tape, differing_attributes, plain_attributes
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import ORDINARY, Allocator, Rows
from slm_lab.space.seeds import GlobalGenerators, derive_seed
from slm_lab.spec.errors import RunError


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
        return Rows.allocate(self.count, self.states, self.actions, self.info.extras, len(self.info.keys), zeros)

    def stepper(self, rows: Rows, start: int, stop: int, render_mode: str | None = None) -> "Copies":
        return Copies(self, rows, start, stop, render_mode)


class Copies:
    """Steps the copies in rows `start` to `stop`. A copy is reset on the tick that ends its episode."""

    dealt: list[int] | None = None  # if given, only the first copies play, each from its seed here

    def __init__(self, plan: Blueprint, rows: Rows, start: int, stop: int, render_mode: str | None = None) -> None:
        self.plan, self.rows, self._start = plan, rows[start:stop], start
        self.envs = []
        for row in range(start, stop):
            GlobalGenerators.seed(derive_seed(plan.seed, row))  # so that a copy is the same in any process
            self.envs.append(plan.factory(render_mode if row == 0 else None))
        self._playing = list(enumerate(self.envs))
        self._flagged = False  # whether end flags from the last tick are still up
        self._unchecked = True  # what the first `step` returns is checked
        self._tape, self._seed, self._anchor_steps = Tape(self.rows.action, self.rows.reward), 0, plan.anchor_steps

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._tape.rewind()
        self._playing = list(enumerate(self.envs[: len(self.dealt or self.envs)]))
        self.rows.flags[:] = ORDINARY
        self.rows.due[len(self._playing) :] = self.rows.reward[len(self._playing) :] = False
        self.rows.info[:] = np.nan
        for row, _ in self._playing:
            try:
                self._begin(row, anchor=0)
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
                    self._check(result)
                observation, reward, terminated, truncated, info = result
                try:
                    rewards[row] = reward
                except ValueError:  # an array of one
                    rewards[row] = np.asarray(reward).item()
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
        return [
            track | {"seen": zlib.crc32(state.tobytes()), "attributes": plain_attributes(env)}
            for track, state, env in zip(self._tape.tracks(), self.rows.state, self.envs, strict=True)
        ]

    def replay(self, seed: int, tracks: list[dict[str, Any]]) -> list[str] | None:
        tracks = tracks[self._start : self._start + len(self.envs)]
        if not self._tape.load(tracks):
            return None
        self._seed, self._flagged, differing = seed, True, []
        for row, (env, track) in enumerate(zip(self.envs, tracks, strict=True)):
            observation, _ = self._reset(row, track["anchor"])
            for action, paid in zip(self.plan.actions.decode_rows(track["actions"]), track["rewards"], strict=True):
                observation, reward, terminated, truncated, _ = env.step(action)
                if reward != paid:
                    return None
                if terminated or truncated:
                    observation, _ = env.reset()
            self.plan.states.write(self.rows.state, row, observation)
            if zlib.crc32(self.rows.state[row].tobytes()) != track["seen"]:
                return None
            differing += differing_attributes(env, track["attributes"])
        return differing

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _check(self, result: Any) -> None:
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise RunError("step should return five values: observation, reward, terminated, truncated and info")
        self.plan.states.check(result[0])
        self.plan.info.check_step(result[4])

    def _reset(self, row: int, anchor: int | None) -> tuple[Any, dict[str, Any]]:
        env = self.envs[row]
        if anchor is None:
            return env.reset()
        self._tape.anchors[row] = anchor
        return seeded_reset(env, self.dealt[row] if self.dealt else derive_seed(self._seed, self._start + row, anchor))

    def _begin(self, row: int, anchor: int | None) -> None:
        observation, info = self._reset(row, anchor)
        self.plan.states.write(self.rows.state, row, observation)
        if self.plan.info.needed:
            self.plan.info.read(info, self.rows, row)

    def _end(self, row: int, observation: Any, info: dict[str, Any], terminated: bool, truncated: bool) -> None:
        rows, plan = self.rows, self.plan
        rows.terminated[row], rows.truncated[row], self._flagged = terminated, truncated, True
        plan.states.write(rows.final["state"], row, observation)
        if plan.info.needed:
            plan.info.read_final(info, rows, row)
        if plan.one_episode:
            rows.due[row] = False
            self._playing = [entry for entry in self._playing if entry[0] != row]
        else:
            tick = self._tape.ticks + 1
            self._begin(row, tick if tick - self._tape.anchors[row] >= self._anchor_steps else None)


def seeded_reset(env: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """An environment may draw from its own spaces too, which `reset` does not seed."""
    spaces = {id(own): own for layer in (env.unwrapped, env) for own in (layer.observation_space, layer.action_space)}
    for index, space in enumerate(spaces.values()):
        space.seed(derive_seed(seed, "space", index))
    return env.reset(seed=seed)
