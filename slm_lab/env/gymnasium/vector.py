"""Stepping copies through an environment's own vector entry point, in any of Gymnasium's autoreset modes."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from slm_lab.env.gymnasium.copies import Blueprint
from slm_lab.space.rows import ORDINARY, Rows
from slm_lab.spec.errors import SpecError

_ALL = slice(None)


def row_info(info: dict[str, Any], row: int) -> dict[str, Any]:
    """One row's entries of a vector info, in which `_key` tells which rows have `key`."""
    return {
        key: row_info(value, row) if isinstance(value, dict) else value[row]
        for key, value in info.items()
        if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][row])
    }


class Vector:
    """With next-step autoreset, a row spends a tick on its reset. It is then not due, and that is no frame."""

    def __init__(self, plan: Blueprint, rows: Rows, env: VectorEnv) -> None:
        if "autoreset_mode" not in env.metadata:
            raise SpecError('the vector environment does not say how it resets: set metadata["autoreset_mode"]', "name")
        self.plan, self.rows, self.env = plan, rows, env
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._resetting = 0  # how many rows will spend the next tick on a reset

    def reset(self, seed: int) -> None:
        self.rows.flags[:] = ORDINARY
        self._resetting = 0
        self.rows.info[:] = np.nan
        self._observe(*self.env.reset(seed=seed))

    def step(self) -> int:
        rows, frames = self.rows, len(self.rows) - self._resetting
        observations, rewards, terminated, truncated, info = self.env.step(self.plan.actions.decode_batch(rows.action))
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
                self.plan.states.write(rows.final["state"], row, info["final_obs"][row])
            self._read_final(ended, info.get("final_info", {}))
        else:
            self.plan.states.write(rows.final["state"], _ALL, observations)
            self._read_final(ended, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            rows.due[ended], self._resetting = False, len(ended)
        if self._mode is AutoresetMode.DISABLED:
            mask = rows.terminated | rows.truncated
            self._read(np.flatnonzero(~mask), info)
            observations, info = self.env.reset(options={"reset_mask": mask})
            self.plan.states.write(rows.state, _ALL, observations)
            self._read(ended, info)
        else:
            self._observe(observations, info)
        return frames

    def close(self) -> None:
        self.env.close()

    def _observe(self, observations: Any, info: dict[str, Any]) -> None:
        self.plan.states.write(self.rows.state, _ALL, observations)
        if self.plan.info.needed:
            self._read(np.flatnonzero(self.rows.due), info)

    def _read(self, rows: np.ndarray, info: dict[str, Any]) -> None:
        for row in rows if self.plan.info.needed else ():
            self.plan.info.read(row_info(info, row), self.rows, row)

    def _read_final(self, rows: np.ndarray, info: dict[str, Any]) -> None:
        for row in rows if self.plan.info.needed else ():
            self.plan.info.read_final(row_info(info, row), self.rows, row)
