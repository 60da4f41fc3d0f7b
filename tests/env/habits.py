"""Environments with the habits that people's own have. Specs name them as `tests.env.habits:Name`."""

import itertools
import os
import socket
import time
import warnings
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from tests.envs import ONE, Counter, NameTheSide
from tests.games import Seats


# Masks. In each, one action is forbidden, and playing it is an error.
class Doors(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.lock(), {}

    def step(self, action):
        assert action != self.locked
        self.t += 1
        return self.lock(), 1.0, self.t == 4, False, {}

    def lock(self):
        self.locked = int(self.np_random.integers(3))
        return ONE * self.locked


class DoorsByMethod(Doors):
    def action_masks(self):
        assert self.t < 4
        return [door != self.locked for door in range(3)]


class DoorsByObservation(Doors):
    observation_space = spaces.Dict(seen=Doors.observation_space, action_mask=spaces.MultiBinary(3))

    def lock(self):
        return {"seen": super().lock(), "action_mask": np.int8(np.arange(3) != self.locked)}


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return np.arange(3) != self.unwrapped.locked


def doors_vector(num_envs):
    return SyncVectorEnv([DoorsByObservation] * num_envs)


def flattened_doors():
    return gymnasium.wrappers.FlattenObservation(DoorsByObservation())


def stacked_doors():
    return gymnasium.wrappers.FrameStackObservation(DoorsByObservation(), 2)


class DoorsByInfo(Doors):
    """Its method forbids nothing."""

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.arange(3) != self.locked}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.arange(3) != self.locked}

    def action_masks(self):
        return [True] * 3


def informing_doors_vector(num_envs):
    return SyncVectorEnv([DoorsByInfo] * num_envs)


def three_doors():
    return SyncVectorEnv([lambda: Masker(Doors())] * 3)


class SeatsByMethod(Seats):
    """The action that pays is forbidden."""

    def action_masks(self, seat):
        return np.arange(2) != self.possible_agents.index(seat) % 2


# Simulators that exist once. Each episode is worth 3.
class Emulator(Counter):
    """It can be started once in a process's life."""

    started = False

    def __init__(self, aborts=False):
        if Emulator.started:
            os._exit(9) if aborts else 1 / 0
        Emulator.started = True
        super().__init__()


class OnOneClock(Counter):
    clock = 0

    def __init__(self, noisy=False):
        super().__init__()
        self.noisy = noisy

    def reset(self, **options):
        OnOneClock.clock = 0
        return super().reset(**options)

    def step(self, action):
        OnOneClock.clock += 1
        return self.observe(), 1, OnOneClock.clock >= 3, False, {}

    def observe(self):
        return ONE * os.urandom(1)[0] * self.noisy


class Noisy(Counter):
    def observe(self):
        return ONE * (os.urandom(1)[0] % 2)


THE_COUNTER = Counter()


def the_counter():
    return gymnasium.Wrapper(THE_COUNTER)


class Licensed(Counter):
    def __init__(self, port):
        super().__init__()
        self.licence = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.licence.close()


class Robot(Counter):
    """Any number can connect, and all move the one arm."""

    def __init__(self, arm):
        super().__init__()
        self.arm = Path(arm)

    def reset(self, **options):
        self.arm.write_text("")
        return super().reset(**options)

    def step(self, action):
        self.arm.write_text(moves := self.arm.read_text() + "x")
        return ONE, 1, len(moves) >= 3, False, {}


class SeatsOnOneClock(Seats):
    clock = 0

    def reset(self, seed=None, options=None):
        SeatsOnOneClock.clock = 0
        return super().reset()

    def step(self, actions):
        SeatsOnOneClock.clock += 1
        result = self.all(ONE), self.all(1), self.all(self.clock >= 3), self.all(False), self.all({})
        self.agents = [] if self.clock >= 3 else self.agents
        return result


class LicensedSeats(SeatsOnOneClock):
    def __init__(self, port):
        super().__init__()
        self.licence = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.licence.close()


# State that outlives an episode.
@dataclass
class Lesson:
    number: int
    scores: tuple


class Teacher:
    def __init__(self):
        self.recent, self.tries = deque(maxlen=5), defaultdict(lambda: 0)


class School(Counter):
    """Its episodes grow with what a list, a dict and a helper object have gathered."""

    def __init__(self, rows=10):
        super().__init__()
        self.lessons, self.teacher, self.pid = [], Teacher(), os.getpid()
        self.recent, self.table = self.teacher.recent, np.random.default_rng(0).random(rows)

    def reset(self, **options):
        assert self.pid == os.getpid() and self.recent is self.teacher.recent
        self.lessons.append(Lesson(len(self.lessons), tuple(self.recent)))
        self.length = 2 + self.lessons[-1].number // 30 + (self.teacher.tries[3, 1] + sum(self.recent)) % 2
        return super().reset(**options)

    def step(self, action):
        self.teacher.tries[self.length, int(action)] += 1
        self.teacher.recent.append(int(action))
        return super().step(action)


@dataclass
class Syllabus:
    episodes: int = 0


class Stage:
    def __init__(self, difficulty):
        self.difficulty, self.visits = difficulty, 0


class Tangled(Counter):
    """Its episodes' length depends on objects that it holds twice, removes, points to, and keeps under tuples."""

    def __init__(self):
        super().__init__()
        self.syllabus, self.teacher = Syllabus(), Teacher()
        self.teacher.syllabus = self.syllabus
        self.counts = {"easy": [0], "hard": [0]}
        self.count, self.queue = self.counts["easy"], [Stage(level) for level in range(40)]
        self.cells = {(0, index): Stage(index) for index in range(3)}
        self.cell = self.cells[0, 0]

    def reset(self, **options):
        self.teacher.syllabus.episodes += 1
        self.count[0] += 1
        self.cell.visits += 1
        if self.syllabus.episodes % 11 == 0:
            self.queue.pop(0)
            self.count, self.cell = self.counts["hard"], self.cells[0, len(self.queue) % 3]
        parts = self.syllabus.episodes, self.counts["hard"][0], self.queue[-1].difficulty, self.cells[0, 1].visits
        self.length = 3 + hash((*parts, len(self.queue), self.cell.difficulty)) % 5
        return super().reset(**options)


class Unsavable(Counter):
    resets = 0

    def __init__(self):
        super().__init__()
        self.stages = [Stage(0)]

    def reset(self, **options):
        Unsavable.resets += 1
        self.stages.append(Stage(0))
        return super().reset(**options)

    def get_state(self):
        return Stage(0)

    def set_state(self, state):
        raise AssertionError


@dataclass(eq=False)
class Node:
    neighbours: list


class Lattice(Counter):
    """There are 2**60 paths through its nodes."""

    def __init__(self):
        super().__init__()
        self.layer = []
        for _ in range(60):
            self.layer = [Node(self.layer[:]), Node(self.layer[:])]


class Wind(gymnasium.Wrapper):
    """A curriculum around a native simulator."""

    def __init__(self, env):
        super().__init__(env)
        self.stage = {"episodes": 0}

    def reset(self, **options):
        self.stage["episodes"] += 1
        return self.env.reset(**options)

    def step(self, action):
        return self.env.step(action + np.float32(0.02 * self.stage["episodes"]))


class Hidden(Counter):
    """Its count of episodes is in an object that has no attributes."""

    def __init__(self):
        super().__init__()
        self.count = itertools.count()

    def reset(self, **options):
        self.length = 2 + next(self.count) % 5 + next(self.count) // 200
        return super().reset(**options)


class Telling(Hidden):
    def get_state(self):
        self.count = itertools.count(position := next(self.count))
        return {"position": position}

    def set_state(self, state):
        self.count = itertools.count(state["position"])


class Careless(Counter):
    """It draws from a global generator, or from one of its own that it never seeds."""

    def __init__(self, seeded=True):
        super().__init__()
        self.rng = np.random if seeded else np.random.default_rng()

    def reset(self, **options):
        self.length = 2 + int(9 * self.rng.random())
        return super().reset(**options)

    def observe(self):
        return ONE * self.rng.random()


class CountsEpisodes(Counter):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)


class Promoted(Counter):
    """Its level shows only to a player far better than a random one."""

    level = steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 700:
            self.level += 1
        return super().step(action)


class League(Seats):
    def __init__(self):
        super().__init__()
        self.seasons = []

    def reset(self, seed=None, options=None):
        self.seasons.append(len(self.seasons))
        self.pays = (len(self.seasons) // 10, 1)
        return super().reset()


# The rest.
class Given(Counter):
    """It is worth 3 only if its argument is exactly the one in GIVEN."""

    def __init__(self, name, value):
        super().__init__(3 if repr(value) == repr(GIVEN[name]) else 1)


GIVEN = {
    "all": {(0, 1): {2, 3}, 4: np.float32([[1.5, np.nan]]), "goal": (4, [4.0]), "text": "${cost}", "nan": float("nan")},
    "other": (5, 5),
}


class Coded(NameTheSide):
    """The side is a code of 0 or 1, or the brightness of a picture, among bytes that could be 255."""

    def __init__(self, shape, bright=1):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)
        self.show = lambda side: np.full(shape, side * bright, np.uint8)


class Spoiled(Counter):
    """From its 80th step on, it gives `late` in place of a part of what it returns."""

    observation_space = spaces.Dict(cells=spaces.Box(0, 255, (2,), np.uint8), pose=spaces.Box(0, 9, (2, 3)))

    def __init__(self, late):
        super().__init__()
        self.late, self.steps = late, 0

    def observe(self):
        return {"cells": np.uint8([1, 2]), "pose": np.zeros((2, 3))}

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        late = self.late if self.steps >= 80 else {}
        return observation | late, late.get("reward", reward), *rest


class Vanishing(Counter):
    def observe(self):
        return None if self.t == self.length else super().observe()


class Objectives(Counter):
    def step(self, action):
        return ONE, [1, -1], False, False, {}


class Unseedable(Counter):
    def reset(self):
        return super().reset()


class UnseedableSeats(Seats):
    def reset(self):
        return super().reset()


class Metered(Counter):
    """Adds a byte to a file for each step, in whichever process."""

    def __init__(self, meter, length):
        super().__init__(length)
        self.meter = os.open(meter, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def step(self, action):
        os.write(self.meter, b".")
        return super().step(action)

    def close(self):
        os.close(self.meter)


class Costly(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -1.0, *rest


class Complaining(Counter):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings():  # as libraries do, which has Python forget what it has shown
            warnings.warn("this simulator is out of date", stacklevel=1)

    def step(self, action):
        time.sleep(0.0002)
        return super().step(action)


class NoParameter(NameTheSide):
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (0,)), spaces.Box(0, 1, (1,))])

    def step(self, action):
        return super().step(action[0])


class Bulky(Counter):
    def __init__(self):
        super().__init__()
        self.table = np.ones(200 * 2**20, np.uint8)
