"""Environments and callbacks with known answers."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import slm_lab


class Wage(gymnasium.Env):
    """Each of `length` steps pays `pay`, and `bonus` more for action 1. Step t costs t, and a last 1 succeeds."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, pay=1.0, bonus=0.0, length=4, table=None):
        self.pay, self.bonus, self.length = pay if table is None else float(table["pay"].sum()), bonus, length
        self.steps = self.closings = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {"costs": {"rent": 100}}

    def show(self):
        return np.float32([self.t, self.np_random.random()])

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        is_over = self.t >= self.length
        info = {"costs": {"rent": self.t}} | ({"is_success": True} if is_over and action == 1 else {})
        return self.show(), self.pay + self.bonus * action, is_over, False, info

    def close(self):
        self.closings += 1


class Wider(Wage):
    action_space = spaces.Discrete(3)


def wages(num_envs=2):
    return gymnasium.vector.SyncVectorEnv([Wage] * num_envs)


class Wages(ParallelEnv):
    possible_agents, metadata = ["a", "b"], {}

    def __init__(self):
        self.pay = 1.0

    def observation_space(self, seat):
        return Wage.observation_space

    def action_space(self, seat):
        return Wage.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.each(np.zeros(2, np.float32)), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def step(self, actions):
        self.t += 1
        self.agents = self.agents if self.t < 7 else []
        return *map(self.each, (np.float32([self.t, self.pay]), self.pay, not self.agents, False)), self.each({})


class Raise(slm_lab.Callback):
    """Moves an attribute by a random step after every third episode, wherever the other copies then are."""

    def __init__(self, attribute="pay", start=2.0, stop_at=None):
        self.attribute, self.start, self.stop_at = attribute, start, stop_at
        self.rng, self.lengths, self.calls = np.random.default_rng(0), [], []

    def on_start(self, session):
        self.session, self.level = session, self.start
        self.calls.append("start")
        session.set_env_attr(self.attribute, self.level)

    def on_episode(self, session, episode):
        self.lengths.append(episode.length)
        if len(self.lengths) % 3 == 0:
            self.level += self.rng.random()
            session.set_env_attr(self.attribute, self.level)
        session.record("level", self.level)
        session.record("heard", len(self.lengths))
        if len(self.lengths) == self.stop_at:
            session.stop()

    def on_log(self, session, rows):
        self.calls.append(("log", rows[0]["frame"]))

    def on_eval(self, session, rows):
        self.calls.append(("eval", rows[0]["frame"]))

    def on_end(self, session):
        self.calls.append("end")


class InTheManner(slm_lab.Callback):
    def _on_step(self):
        pass


class Noting(slm_lab.Callback):
    def on_start(self, session):
        self.file = Path(__file__).open()  # noqa: SIM115
        session.resources.callback(self.file.close)
