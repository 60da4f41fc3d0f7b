"""Tiny environments with goals, in Gymnasium-Robotics' convention."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Bits(gymnasium.Env):
    """Flip one bit a step to reach a random pattern. Any step that does not costs 1."""

    def __init__(self, bits=8):
        pattern = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=pattern, desired_goal=pattern)
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pattern, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.pattern[action] ^= 1
        self.t += 1
        reached = bool(self.compute_terminated(self.pattern, self.goal, {}))
        return self.observe(), reached - 1.0, reached, self.t == self.bits, {}

    def observe(self):
        return {"achieved_goal": self.pattern.copy(), "desired_goal": self.goal}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


GOAL_SPACES = {
    "box": spaces.Box(0, 9, (1,), np.float64),
    "bytes": spaces.Box(0, 9, (1,), np.uint8),
    "choice": spaces.Discrete(12, start=-2),
}


class Line(gymnasium.Env):
    """Walks from 0 to 4, where its episode terminates, whatever the goal. Its methods take no batches."""

    action_space = spaces.Discrete(2)

    def __init__(self, goals="box", goal=9, padding=1):
        self.space, self.goal, self.padding = GOAL_SPACES[goals], goal, np.zeros(padding, np.float32)
        others = spaces.Box(0, 1, (padding,), np.float32)
        self.observation_space = spaces.Dict(achieved_goal=self.space, desired_goal=self.space, observation=others)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        return self.observe(), float(self.place == self.goal), self.place == 4, False, {}

    def observe(self):
        achieved, desired = (np.full(self.space.shape, value, self.space.dtype) for value in (self.place, self.goal))
        return {"achieved_goal": achieved, "desired_goal": desired, "observation": self.padding}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert self.space.contains(achieved_goal)
        return float(np.array_equal(achieved_goal, desired_goal))


class EndingLine(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


class Overpaying(Line):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 1, *rest


class ReadingInfo(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["speed"]


class Unjudged(gymnasium.Env):
    observation_space, action_space = Line().observation_space, Line.action_space

    def reset(self, *, seed=None, options=None):
        return Line().reset()


class Corridor(gymnasium.Env):
    """Pays 1 at its far end. In each cell one of three actions leads on, and the others back to the start."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=10):
        self.observation_space, self.length = spaces.Discrete(length + 1), length

    def reset(self, *, seed=None, options=None):
        self.cell = self.t = 0
        return 0, {}

    def step(self, action):
        self.cell, self.t = self.cell + 1 if action == self.cell**2 % 5 % 3 else 0, self.t + 1
        arrived = self.cell == self.length
        return self.cell, float(arrived), arrived, self.t == 2 * self.length, {}
