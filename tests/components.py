"""Components as a user would write them. Specs name them as `tests.components:Name`."""

import numpy as np
import torch
from torch import nn

import slm_lab
from slm_lab.agent.algorithm.dqn import DQN
from slm_lab.agent.memory.replay import Replay


class Recorder(slm_lab.Algorithm):
    """Works body by body: each plays its own `b`, and keeps all its transitions."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.seen, self.first_states = {}, []

    def space_act(self, state_a, action_a, rng, greedy):
        for (e, b), state in slm_lab.ndenumerate_nonan(state_a):
            action_a[e, b] = b % 2
            if greedy:
                self.first_states.append(float(state.flat[0]))

    def space_update(self, body_a, frame):
        for body in slm_lab.nanflatten(body_a):
            if transitions := body.transitions:
                self.seen.setdefault(body.aeb, []).append(transitions)

    def transitions(self, aeb=(0, 0, 0)):
        return {name: np.concatenate([block[name] for block in self.seen[aeb]]) for name in self.seen[aeb][0]}


class OutOfRange(slm_lab.Algorithm):
    def space_act(self, state_a, action_a, rng, greedy):
        action_a[0, 0] = 2


class TinySettings(slm_lab.NetSettings):
    features: int = 5


class Tiny(slm_lab.Net):
    Settings = TinySettings

    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.layer, self.width = nn.Linear(states.width, settings.features), settings.features

    def forward(self, batch):
        return torch.sin(self.layer(batch["state"]))


class NewestOnly(Replay):
    def draw(self):
        return np.full(self.settings.batch_size, (self.added - 1) % self.capacity)


class Diverging(DQN):
    def next_value(self, after):
        return super().next_value(after) * torch.nan


class OpinionatedSettings(DQN.Settings):
    training_frequency: int = 3


class Opinionated(DQN):
    Settings = OpinionatedSettings
    defaults = DQN.defaults | {"memory": {"name": "Replay", "batch_size": 7}}


class TemperedSettings(DQN.Settings):
    temperature: float = 5.0


class Tempered(DQN):
    Settings = TemperedSettings
