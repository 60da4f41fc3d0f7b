"""Tiny environments with known answers. Specs name them as `tests.envs:Name`."""

import os
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

ONE = np.ones(1, np.float32)


class Counter(gymnasium.Env):
    """Observes its step index, pays 1 a step, and ends after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncate=False, render_mode=None):
        self.length, self.truncate = length, truncate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        over = self.t == self.length
        return self.observe(), 1, over and not self.truncate, over and self.truncate, {"t": self.t}

    def observe(self):
        return ONE * self.t


class Constant(Counter):
    """Nothing tells its steps apart."""

    def observe(self):
        return ONE


class ContinuousConstant(Constant):
    action_space = spaces.Box(-1, 1, (1,), np.float32)


class ContinuousCounter(Counter):
    action_space = ContinuousConstant.action_space


class MaskedCounter(Counter):
    """One step, which is cut short. Action 0 is never legal."""

    action_space = spaces.Discrete(3)

    def __init__(self):
        super().__init__(length=1, truncate=True)

    def action_masks(self):
        return np.array([False, True, True])


class ReusedBuffer(Counter):
    """Returns one array again and again, as some real environments do."""

    def __init__(self):
        super().__init__(truncate=True)
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[0] = self.t
        return self.buffer


class CounterVector(SyncVectorEnv):
    def __init__(self, num_envs, mode, truncate=False):
        super().__init__([lambda: Counter(truncate=truncate)] * num_envs, autoreset_mode=AutoresetMode(mode))
        self.metadata = dict(self.metadata)


class Faulty(Counter):
    """Goes wrong at its `at`-th step."""

    def __init__(self, fault, at=7, length=100, only_in_child_of=None):
        super().__init__(length)
        self.fault, self.at = fault, at
        self.armed = only_in_child_of in (None, os.getppid())
        if fault == "constructor" and self.armed:
            raise OSError("no licence server")

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.t == self.at and self.armed:
            if self.fault == "raise":
                raise ZeroDivisionError("the physics broke")
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "quit":
                sys.exit(0)
            if self.fault == "hang":
                time.sleep(1000)
            kind, value = self.fault.split(":")
            observation, reward = (observation, float(value)) if kind == "reward" else (ONE * float(value), reward)
        return observation, reward, *rest


class Slow(Counter):
    def step(self, action):
        time.sleep(0.001)
        print("noise on standard output") if self.t == 0 else None
        return super().step(action)


class GlobalRandom(Slow):
    """Ignores its seed, and draws from numpy's global generator."""

    def observe(self):
        return ONE * np.random.random()


class SelfSampling(Slow):
    """Draws from its own space, which `reset` does not seed, and in its constructor from the global generator."""

    observation_space = spaces.Box(0, 2, (1,), np.float32)

    def __init__(self):
        super().__init__()
        self.scale = np.random.random()

    def observe(self):
        return self.scale * self.observation_space.sample()


class Unrepeatable(Counter):
    def observe(self):
        return ONE * os.urandom(1)[0] + os.urandom(1)[0] / 256


class OldStyle(Counter):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def reset(self, **options):
        observation, info = super().reset(**options)
        return {"reset": observation, "shape": (np.zeros(2), info)}.get(self.fault, (observation, info))

    def step(self, action):
        result = super().step(action)
        return result[:4] if self.fault == "step" else (*result[:4], {"action_mask": [1, 0]})


class DictMask(Counter):
    """Its branches are not in alphabetical order."""

    action_space = spaces.Dict(move=spaces.Discrete(2), aim=spaces.Box(0, 1), attack=spaces.Discrete(2))
    info = {"action_mask": {"attack": [0, 1], "move": [1, 0]}}

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        assert (action["move"], action["attack"]) == (0, 1)
        return *super().step(action)[:4], self.info


def _target(space):
    """One particular action of any space."""
    if isinstance(space, spaces.Dict):
        return {key: _target(inner) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_target, space))
    if isinstance(space, spaces.Box):
        return np.where(np.isfinite(space.low), np.nan_to_num(space.low) * 0.25 + np.nan_to_num(space.high) * 0.75, 0.5)
    return np.ones(space.shape) if isinstance(space, spaces.MultiBinary) else space.start


ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(10, 14, (2,), np.float32),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,), np.float32),
    "multi_discrete": spaces.MultiDiscrete([3, 3, 2], start=[1, 2, 3]),
    "multi_binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Box(-2, 2, (1,), np.float32), spaces.Discrete(3)]),
    "dict": spaces.Dict({"gear": spaces.Discrete(3, start=1), "throttle": spaces.Box(0, 4, (1,), np.float32)}),
}


class Bandit(gymnasium.Env):
    """One step, which pays 1 less the squared distance from one particular action."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, actions="discrete"):
        self.action_space = ACTION_SPACES[actions]
        self.target = self.flat(_target(self.action_space))

    def flat(self, action):
        parts = action.values() if isinstance(action, dict) else action if isinstance(action, tuple) else [action]
        return np.concatenate([np.ravel(part) for part in parts]).astype(float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return ONE, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return ONE, 1 - ((self.flat(action) - self.target) ** 2).sum(), True, False, {}


class MaskedBandit(Bandit):
    """The best action is never legal, and an illegal one is an error. The best legal one pays 0."""

    info = {"action_mask": np.array([0, 1, 1], np.int8)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        assert action != -1
        return *super().step(action)[:4], {"action_mask": np.zeros(3, np.int8)}


def _image(side, dtype=np.uint8):
    image = np.zeros((12, 12, 1), dtype)
    image[:, 6 * side : 6 * side + 6] = 255
    return image


IMAGE = spaces.Box(0, 255, (12, 12, 1), np.uint8)
OBSERVATIONS = {
    "box": (spaces.Box(-1, 1, (2, 2), np.float64), lambda side: np.eye(2) * (2 * side - 1)),
    "far": (spaces.Box(999, 1001, (1,), np.float32), lambda side: ONE * (999 + 2 * side)),
    "discrete": (spaces.Discrete(2, start=5), lambda side: 5 + side),
    "multi_discrete": (spaces.MultiDiscrete([3, 2]), lambda side: np.array([2, side])),
    "multi_binary": (spaces.MultiBinary(2), lambda side: np.array([1, side], np.int8)),
    "tuple": (spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, ())]), lambda side: (3, np.float32(side))),
    "image": (IMAGE, _image),
    "image_in_dict": (
        spaces.Dict({"camera": IMAGE, "speed": spaces.Box(-1, 1, (3,), np.float64)}),
        lambda side: {"camera": _image(side), "speed": np.zeros(3)},
    ),
    "vector_in_dict": (
        spaces.Dict({"camera": IMAGE, "speed": spaces.Box(-1, 1, (3,), np.float64)}),
        lambda side: {"camera": _image(0) // 8, "speed": np.full(3, 2.0 * side - 1)},
    ),
}


class NameTheSide(gymnasium.Env):
    """One step, which pays 1 for naming the side that the observation shows."""

    action_space = spaces.Discrete(2)

    def __init__(self, observations="box"):
        self.observation_space, self.show = OBSERVATIONS[observations]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.show(self.side), {}

    def step(self, action):
        return self.show(self.side), float(action == self.side), True, False, {}


class Recall(gymnasium.Env):
    """Shows a cue, then nothing, and on the third step pays 1 for the cue.

    The hybrid form also wants a continuous answer of 0.5, and masks a third choice.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, hybrid=False):
        self.hybrid, self.info = hybrid, {"action_mask": np.array([1, 1, 0])} if hybrid else {}
        self.action_space = (
            spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]) if hybrid else spaces.Discrete(2)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), self.info

    def step(self, action):
        self.t += 1
        choice, miss = (action[0], (action[1][0] - 0.5) ** 2) if self.hybrid else (action, 0)
        assert choice != 2
        reward = (choice == self.cue) - miss if self.t == 3 else 0
        return np.array([0, self.t == 2], np.float32), reward, self.t == 3, False, self.info


gymnasium.register("RegisteredCounter-v0", entry_point=Counter, max_episode_steps=2)


class InUnits(gymnasium.Wrapper):
    def __init__(self, env, observations, shift, rewards):
        super().__init__(env)
        self.scale, self.shift, self.rewards = observations, shift, rewards
        self.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation * self.scale + self.shift, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation * self.scale + self.shift, reward * self.rewards, *rest


class Waiting(Counter):
    """Each step waits, as for a socket. Its episodes' lengths follow its seed, and it tells its process."""

    def reset(self, **options):
        result = super().reset(**options)
        self.length = 2 + int(self.np_random.integers(4))
        return result

    def step(self, action):
        time.sleep(0.002)
        return *super().step(action)[:4], {"pid": os.getpid()}
