"""Tiny PettingZoo environments with known answers. Specs name them as `tests.games:Name`."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

ONE = np.ones(1, np.float32)
BOX = spaces.Box(0, np.inf, (1,), np.float32)


class Seats(ParallelEnv):
    """One step, on one observation for all. Seat i is paid `pays[i]` for action i % 2."""

    metadata = {}

    def __init__(self, count=2, pays=(1, 1, 1, 1), continuous=False):
        self.possible_agents, self.pays = [f"seat_{index}" for index in range(count)], pays
        self.actions = spaces.Box(0, 1, (1,), np.float32) if continuous else spaces.Discrete(2)

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return self.all(ONE), self.all({})

    def step(self, actions):
        assert list(actions) == self.agents
        misses = [abs(float(np.squeeze(action)) - index % 2) for index, action in enumerate(actions.values())]
        rewards = {seat: pay * (1 - miss) for seat, pay, miss in zip(actions, self.pays, misses, strict=False)}
        result = self.all(ONE), rewards, self.all(True), self.all(False), self.all({})
        self.agents = []
        return result

    def all(self, value):
        return dict.fromkeys(self.agents, value)


class Hidden(Seats):
    """Every seat is paid a coin's toss that only `state()` shows."""

    def reset(self, seed=None, options=None):
        self.rng = getattr(self, "rng", None) if seed is None else np.random.default_rng(seed)
        self.coin = int(self.rng.integers(2))
        return super().reset()

    def state(self):
        return ONE * self.coin

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self.coin), *rest


class Shifts(Seats):
    """`early` is there for steps 0 and 1, and `late` for 3 and 4. `steady` stays for all five. Each step pays 1."""

    SHIFTS = {"steady": range(5), "early": range(2), "late": range(3, 5)}

    def __init__(self):
        super().__init__()
        self.possible_agents = list(self.SHIFTS)

    def present(self):
        return [seat for seat, steps in self.SHIFTS.items() if self.t in steps]

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = self.present()
        return self.all(ONE * 0), self.all({})

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        self.agents = self.present()
        told = [*actions, *self.agents]
        left = {seat: seat not in self.agents for seat in told}
        rewards = {seat: float(seat in actions) for seat in told}
        return dict.fromkeys(told, ONE * self.t), rewards, left, dict.fromkeys(told, False), {seat: {} for seat in told}


class Mayflies(Shifts):
    """Seats with ever new names live for two steps, and see and earn their own number. `births` come each step."""

    def __init__(self, births=2, steps=10**9):
        Seats.__init__(self)
        del self.possible_agents
        self.births, self.steps = births, steps

    def present(self):
        first = max(self.t - 1, 0) * self.births
        return [] if self.t == self.steps else [f"fly_{n}" for n in range(first, (self.t + 1) * self.births)]

    def reset(self, seed=None, options=None):
        _, infos = super().reset()
        return {seat: ONE * int(seat[4:]) for seat in self.agents}, infos

    def step(self, actions):
        told, _, *rest = super().step(actions)
        number = {seat: int(seat[4:]) for seat in told}
        return {seat: ONE * number[seat] for seat in told}, {s: number[s] * (s in actions) for s in told}, *rest


class SecondWins(AECEnv):
    """A moves, then B moves and wins."""

    metadata = {}
    possible_agents = ["A", "B"]

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return ONE * self.t

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.t = ["A", "B"], "A", 0
        self.rewards, self._cumulative_rewards = {"A": 0, "B": 0}, {"A": 0, "B": 0}
        self.terminations, self.truncations = {"A": False, "B": False}, {"A": False, "B": False}
        self.infos = {"A": {}, "B": {}}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.t += 1
        if self.agent_selection == "B":
            self.rewards, self.terminations = {"A": -1, "B": 1}, {"A": True, "B": True}
            self._accumulate_rewards()
        self.agent_selection = "B" if self.agent_selection == "A" else "A"
        return None
