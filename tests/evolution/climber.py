"""A user's own evolution: hill climbing on a linear policy, which remembers what it was told."""

import numpy as np

from slm_lab.agent.evolution.base import Controller, Evolution, EvolutionSettings
from tests.support import blocks


class Linear(Controller):
    saved = ("steps",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.steps, self.seeds = np.zeros((2, len(self.who)), np.int64)

    def begin(self, rows, seeds):
        self.steps[rows], self.seeds[rows] = 0, seeds

    def act(self, percept, rows, action):
        self.steps[rows] += 1
        states = percept["state"][rows].reshape(len(rows), -1 if len(rows) else 1)[:, np.arange(4) % self.states.width]
        sums = (states * self.genomes["weights"][self.who[rows]]).sum(1)
        action[rows, 0] = percept["mask"][rows].argmax(1) if "mask" in percept else sums > 0

    def findings(self):
        return {"steps": self.steps, "seeds": self.seeds}


class ClimberSettings(EvolutionSettings):
    size: int = 10


class Climber(Evolution):
    Settings, Controller = ClimberSettings, Linear

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.rng = context.rng("mutation")
        self.candidates = self.rng.normal(size=(settings.size, 4))
        self.champion = {"weights": self.candidates[:1]}
        self._told = []

    def count_candidates(self):
        return len(self.candidates)

    def pack(self, start, stop):
        return {"weights": self.candidates[start:stop]}

    def tell(self, returns, findings):
        self._told.append((self.candidates, returns, findings))
        best = returns.mean((1, 2)).argmax()
        self.champion = self.pack(best, best + 1)
        self.candidates = self.candidates[best] + self.rng.normal(size=self.candidates.shape) / 2


def climbing(env="CartPole-v1", generations=3, *, algorithm=None, **keys):
    spec = blocks("tests.evolution.climber:Climber", env, None, agent={"algorithm": algorithm or {}}, **keys)
    spec["env"]["max_generation"] = generations
    return spec
