"""Stepping copies through an environment's own vector entry point, in any of Gymnasium's autoreset modes."""

import logging
import zlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from slm_lab.env.base import Resumption
from slm_lab.env.changes import AttributeChanges
from slm_lab.env.findings import Findings
from slm_lab.env.gymnasium.copies import Blueprint
from slm_lab.env.info import as_reward, is_missing_at_end
from slm_lab.env.tape import MAX_STEPS, Tape
from slm_lab.space.logs import SUCCESS
from slm_lab.space.rows import ORDINARY, Rows
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import SpecError

log = logging.getLogger(__name__)

_TAPE_BYTES = 2**26


def row_info(info: dict[str, Any], row: int) -> dict[str, Any]:
    """One row's entries of a vector info, in which `_key` tells which rows have `key`."""
    return {
        key: row_info(value, row) if isinstance(value, dict) else value[row]
        for key, value in info.items()
        if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][row])
    }


class Vector:
    """With next-step autoreset, a row spends a tick on its reset. It is then not due, and that is no frame.

    An environment that is `borrowed` from training is left open.
    """

    def __init__(self, plan: Blueprint, rows: Rows, env: VectorEnv, borrowed: bool) -> None:
        if "autoreset_mode" not in env.metadata:
            raise SpecError('the vector environment does not say how it resets: set metadata["autoreset_mode"]', "name")
        self.plan, self.rows, self.env, self._borrowed = plan, rows, env, borrowed
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._resetting = 0  # how many rows will spend the next tick on a reset
        self._changes = AttributeChanges()

    def reset(self, seed: int) -> None:
        self._changes.move_start()
        self.rows.flags[:] = ORDINARY
        self._resetting = 0
        self.rows.info[:] = np.nan
        self._observe(*self.env.reset(seed=seed))

    def step(self) -> int:
        rows, frames = self.rows, len(self.rows) - self._resetting
        observations, rewards, terminated, truncated, info = self.env.step(self.plan.actions.decode_batch(rows.action))
        if type(rewards) is not np.ndarray or rewards.ndim != 1:
            rewards = [as_reward(reward) for reward in rewards]
        rows.reward[:], rows.terminated[:], rows.truncated[:] = rewards, terminated, truncated
        if self._resetting:
            rows.reward[~rows.due] = 0
            rows.due[:], self._resetting = True, 0
        ended = np.logical_or(terminated, truncated).nonzero()[0]
        if not len(ended):
            self._observe(observations, info)
            return frames

        if self._mode is AutoresetMode.SAME_STEP:
            for row in ended:
                if is_missing_at_end(info["final_obs"][row], terminated[row]):
                    rows.final["state"][row] = rows.state[row]
                else:
                    self.plan.states.write(rows.final["state"], row, info["final_obs"][row])
            self._read_final(ended, info.get("final_info", {}))
        else:
            self.plan.states.write_batch(rows.final["state"], observations)
            self._read_final(ended, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            rows.due[ended], self._resetting = False, len(ended)
        if self._mode is AutoresetMode.DISABLED:
            mask = rows.terminated | rows.truncated
            self._read(np.flatnonzero(~mask), info)
            observations, info = self.env.reset(options={"reset_mask": mask})
            self.plan.states.write_batch(rows.state, observations)
            self._read(ended, info)
        else:
            self._observe(observations, info)
        return frames

    def carried(self) -> list[Any]:
        """Nothing: it is replayed from its start."""
        return []

    def take_carried(self, carried: list[Any]) -> None:
        pass

    def set_attr(self, name: str, encoded: str) -> None:
        self._changes.make(self.env, 0, name, encoded)

    def first_env(self) -> VectorEnv:
        return self.env

    def close(self) -> None:
        if not self._borrowed:
            self.env.close()

    def _observe(self, observations: Any, info: dict[str, Any]) -> None:
        self.plan.states.write_batch(self.rows.state, observations)
        if self.plan.info.needed:
            self._read(np.flatnonzero(self.rows.due), info)

    def _read(self, rows: np.ndarray, info: dict[str, Any]) -> None:
        for row in rows if self.plan.info.needed else ():
            self.plan.info.read(row_info(info, row), self.rows, row)

    def _read_final(self, rows: np.ndarray, info: dict[str, Any]) -> None:
        for row in rows if self.plan.info.needed or SUCCESS in info else ():
            self.plan.info.read_final(row_info(info, row), self.rows, row)


class CartPoleVector(Vector):
    """Its rows share one generator, so no replay would do. These attributes are all of its state."""

    _STATE = ("state", "steps", "prev_done")

    def tracks(self) -> list[dict[str, Any]]:
        env = self.env.unwrapped
        rest = {"rng": env.np_random, "due": self.rows.due, "changes": self._changes}
        return [{name: getattr(env, name) for name in self._STATE} | rest]

    def replay(self, seed: int, tracks: list[dict[str, Any]], findings: Findings) -> list[Resumption]:
        self._changes = AttributeChanges(tracks[0]["changes"])
        self._changes.repeat_all(self.env)
        self.reset(seed)
        for name in self._STATE:
            setattr(self.env.unwrapped, name, tracks[0][name].copy())
        self.env.unwrapped.np_random.bit_generator.state = tracks[0]["rng"]
        self._resetting = int(np.count_nonzero(~tracks[0]["due"]))
        return [Resumption(True)]


class DealtVector(Vector):
    """The first rows play one episode each, from the seeds that they are dealt. What the others go on to do is hidden.

    CartPole's rows share one generator, so they take their first states from a `single` copy.
    """

    def __init__(
        self, plan: Blueprint, rows: Rows, env: VectorEnv, borrowed: bool, single: gymnasium.Env | None
    ) -> None:
        super().__init__(plan, rows, env, borrowed)
        self._single: Any = single

    def deal(self, seeds: list[int]) -> None:
        self.dealt = seeds

    def reset(self, seed: int) -> None:
        rows, seeds = self.rows, np.resize(self.dealt, len(self.rows))
        super().reset(seeds if self.plan.factory.atari else self.dealt[0])  # type: ignore[arg-type]
        for episode_seed in set(self.dealt) if self._single else ():
            rows.state[seeds == episode_seed] = self._single.reset(seed=episode_seed)[0]
            self.env.unwrapped.state.T[seeds == episode_seed] = self._single.unwrapped.state  # type: ignore[attr-defined]
        self._playing = np.arange(len(rows)) < len(self.dealt)
        rows.due[:] = self._playing

    def step(self) -> int:
        rows, playing = self.rows, self._playing
        super().step()
        rows.reward *= playing
        rows.flags &= playing[:, None]
        rows.due[:] = self._playing = playing & ~(rows.terminated | rows.truncated)
        return int(np.count_nonzero(playing))


class ReplayedVector(Vector):
    """Comes back by replay. ale-py's can reset single rows with a seed, and any other has one anchor: its start."""

    def __init__(self, plan: Blueprint, rows: Rows, env: VectorEnv, borrowed: bool) -> None:
        super().__init__(plan, rows, env, borrowed)
        self._anchoring, self._seed = bool(plan.factory.atari) and not plan.one_episode, 0
        limit = MAX_STEPS if self._anchoring else _TAPE_BYTES // (rows.action.nbytes + rows.reward.nbytes)
        self._tape = Tape(rows.action, rows.reward, 0 if plan.one_episode else limit)

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._tape.rewind()
        super().reset(seed)

    def step(self) -> int:
        frames, rows, tape = super().step(), self.rows, self._tape
        tape.record()
        if self._anchoring and np.count_nonzero(ended := rows.terminated | rows.truncated):
            self._anchor(ended & (tape.ticks - tape.anchors >= self.plan.anchor_steps), tape.ticks)
        return frames

    def set_attr(self, name: str, encoded: str) -> None:
        self._changes.make(self.env, self._tape.ticks, name, encoded)

    def tracks(self) -> list[dict[str, Any]]:
        states = zip(self._tape.tracks(), self.rows.state, strict=True)
        first, *others = (track | {"seen": zlib.crc32(state.tobytes())} for track, state in states)
        return [first | {"changes": self._changes}, *others]

    def replay(self, seed: int, tracks: list[dict[str, Any]], findings: Findings) -> list[Resumption]:
        changes = AttributeChanges(tracks[0]["changes"])
        changes.repeat_earlier(self.env)
        self.reset(seed)
        self._changes, recorded = changes, self._tape.load(tracks)
        try:
            if recorded and self._repeats(tracks, recorded):
                return [Resumption(True)]
        except Exception:  # the same actions may be illegal in an episode that went another way
            log.debug("A replay failed", exc_info=True)
        changes.repeat_all(self.env)
        return [
            Resumption(
                False, "it did not repeat itself in a replay" if recorded else "it has played too long to replay"
            )
        ]

    def _repeats(self, tracks: list[dict[str, Any]], recorded: tuple[np.ndarray, np.ndarray]) -> bool:
        anchors, first = self._tape.anchors.copy(), int(self._tape.anchors.min())
        if first:
            self._anchor(anchors == first, first)
        self._changes.repeat_after(self.env, first)
        for tick, (actions, rewards) in enumerate(zip(*recorded, strict=True), start=first):
            self.rows.action[...] = actions  # a row whose anchor is still to come plays something meaningless
            Vector.step(self)
            if (self.rows.reward != rewards)[anchors <= tick].any():
                return False
            self._anchor(anchors == tick + 1, tick + 1)
            self._changes.repeat_after(self.env, tick + 1)
        seen = [zlib.crc32(state.tobytes()) for state in self.rows.state]
        return seen == [track["seen"] for track in tracks]

    def _anchor(self, chosen: np.ndarray, tick: int) -> None:
        rows = np.flatnonzero(chosen)
        if len(rows):
            seeds: Any = np.array([derive_seed(self._seed, row, tick) for row in rows.tolist()])
            observations, _ = self.env.reset(seed=seeds, options={"reset_mask": chosen})
            self.rows.state[rows], self._tape.anchors[rows] = observations[rows], tick
