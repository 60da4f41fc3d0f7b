"""Small tasks that need goals or memory, and MinAtar's games, for benchmarks/methods.py."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlipping(gymnasium.Env):
    """Flip one bit a step to reach a random pattern (Andrychowicz et al. 2017). Any step that does not costs 1."""

    def __init__(self, bits: int = 15) -> None:
        pattern = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(observation=pattern, achieved_goal=pattern, desired_goal=pattern)
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.pattern, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.t = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.pattern[action] ^= 1
        self.t += 1
        reached = bool(self.compute_terminated(self.pattern, self.goal, {}))
        return self.observe(), reached - 1.0, reached, self.t == self.bits, {"is_success": reached}

    def observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.pattern.copy(), "achieved_goal": self.pattern.copy(), "desired_goal": self.goal}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


class Cue(gymnasium.Env):
    """Shows one of two cues, and then nothing. After `delay` steps it asks for the cue, and pays 1 for it."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, delay: int = 30) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        asked, self.t = self.t == self.delay, self.t + 1
        return np.array([0, self.t == self.delay], np.float32), float(asked and action == self.cue), asked, False, {}


def cartpole_without_velocities() -> gymnasium.Env:
    positions = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda state: state[::2], positions)


def minatar(game: str) -> gymnasium.Env:
    """As the `MinAtar/…-v1` ids: sticky actions, and only the actions that the game uses."""
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)
