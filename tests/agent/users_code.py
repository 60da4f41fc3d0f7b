"""Algorithms, nets and memories with the habits that users have."""

import copy
import itertools
import random
from collections import defaultdict, deque

import numpy as np
import torch
from torch import nn

import slm_lab
from slm_lab.agent.algorithm.dqn import DQN
from slm_lab.agent.algorithm.ppo import PPO
from slm_lab.agent.memory.replay import Replay


class Visits:
    def __init__(self):
        self.total, self.recent = 0, deque(maxlen=3)


class Table(slm_lab.Algorithm):
    """Learns NameTheSide, in a table with tuples for keys."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.q, self.visits = defaultdict(lambda: np.zeros(2)), Visits()
        self.tried, self.dice = set(), random.Random(0)

    def space_act(self, state_a, action_a, rng, greedy):
        for (e, b), states in slm_lab.ndenumerate_nonan(state_a):
            rows = [self.q.get((int(state.argmax()), "side"), np.zeros(2)) for state in states]
            action_a[e, b] = np.array([row.argmax() if greedy else self.dice.randrange(2) for row in rows])

    def space_update(self, body_a, frame):
        for body in slm_lab.nanflatten(body_a):
            new = body.transitions
            for state, (action,), reward in zip(new["state"], new["action"], new["reward"], strict=True):
                self.visits.total += 1
                self.visits.recent.append(reward)
                self.tried.add(int(action))
                self.q[int(state.argmax()), "side"][action] += reward * len(self.tried) + sum(self.visits.recent) / 1e6


class Forgetful(Table):
    transient = ("q",)


class Unsaveable(Table):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.numbers = itertools.count()


class MadeLater(Table):
    def space_update(self, body_a, frame):
        self.helper = Visits()


class SharedByItsClass(Table):
    frames = []

    def space_update(self, body_a, frame):
        self.frames.append(frame)


class Projected(slm_lab.Net):
    """Its plain tensor and its array are drawn at random, and one of them without a seed."""

    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.projection, self.order = torch.randn(states.width, 16), np.random.permutation(16)
        self.layer, self.width = nn.Linear(16, 16), 16

    def forward(self, batch):
        return self.layer((batch["state"] @ self.projection)[:, torch.tensor(self.order)].sin())


class Warming(Projected):
    """Counts the batches that it has learned from."""

    batches = 0

    def forward(self, batch):
        self.batches += self.training
        return super().forward(batch) * min(self.batches / 100, 1)


class Recurrent(slm_lab.Net):
    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.gru, self.width = nn.GRU(states.width, 4, batch_first=True), 4

    def forward(self, batch):
        return self.gru(batch["state"][:, None])[0][:, -1]


class ByKey(slm_lab.Net):
    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.width = 12

    def forward(self, batch):
        return self.parts(batch["state"])["camera"][:, 0, :, 0]


class RoundRobin(Replay):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.turn = 0

    def draw(self):
        self.turn += 7
        return (self.turn + np.arange(self.settings.batch_size)) % len(self)


class Listed(slm_lab.Memory):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.steps = deque(maxlen=8)

    def __len__(self):
        return len(self.steps)

    def add(self, transitions):
        self.steps.append({name: column.copy() for name, column in transitions.items()})

    def sample(self):
        return {name: np.concatenate([step[name] for step in self.steps]) for name in self.steps[0]}


class Bonus(PPO):
    """Trains a second net between steps, with an optimiser and a scheduler of torch's."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.guess, self.frozen = (nn.Linear(context.states.width, 4) for _ in range(2))
        self.trained = list(self.guess.parameters())
        self.adam = torch.optim.Adam(self.trained, 0.1)
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.9)

    def sample(self):
        rollout = super().sample()
        states = torch.as_tensor(rollout["next_state"])
        error = (self.guess(states) - self.frozen(states).detach()).square().mean(1)
        self.adam.zero_grad()
        error.mean().backward()
        nn.utils.clip_grad_norm_(self.trained, 0.01)
        self.adam.step()
        self.decay.step()
        return rollout | {"reward": rollout["reward"] + error.detach().numpy()}


class Same(PPO):
    pass


class Peeking(PPO):
    """Reads and changes weights between steps."""

    def learn(self):
        super().learn()
        with torch.no_grad():
            self.critic.head.bias += self.actor.head.weight.sum()


class Untrained(PPO):
    """Hands a tensor from one method to another, in an attribute."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.head = nn.Linear(self.actor.net.width, context.states.width)

    def update(self, batch):
        self.extra = (self.head(self.actor.net(batch)) - batch["state"]).square().mean()
        return super().update(batch)

    def combine(self, *losses):
        combined = super().combine(*losses)
        return combined | {"loss": combined["loss"] + self.extra}


class Trained(Untrained):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.make_optimizer(self.head)


class Indexed(DQN):
    def next_value(self, after):
        q = self.target(after)
        soft = torch.distributions.Categorical(logits=q).entropy() + nn.functional.one_hot(q.argmax(1), 2)[:, 0]
        return q[torch.arange(len(q)), q.argmax(1)] + soft


class Scaled(DQN):
    """Its subclasses each have a `scale` that a recording would freeze."""

    def next_value(self, after):
        return self.scale(after) * super().next_value(after)


class Window(Scaled):
    def scale(self, after):
        return float(100 < self.progress.frame <= 108)


class Alternating(Scaled):
    def scale(self, after):
        return self.updates % 2


class SetInLearn(Scaled):
    def learn(self):
        if self.progress.frame > 100:
            self.late = {"scale": 0.1}
        super().learn()

    def scale(self, after):
        return getattr(self, "late", {"scale": 1})["scale"]


class Reassigned(Scaled):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.factor = torch.ones(())

    def learn(self):
        self.factor = self.factor * 0.9
        super().learn()

    def scale(self, after):
        return self.factor


class Appending(Scaled):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.calls = []

    def scale(self, after):
        self.calls.append(1)
        return 1 / len(self.calls)


class Smoothing(Scaled):
    smooth = None

    def scale(self, after):
        mean = after["state"].mean()
        self.smooth = mean if self.smooth is None else self.smooth + mean
        return self.smooth


class Drawing(Scaled):
    def scale(self, after):
        return float(self.rng.random() < 0.9)


class ThroughNumpy(Scaled):
    def scale(self, after):
        return float(np.asarray(after["state"]).mean() > 0)


class Branching(Scaled):
    def scale(self, after):
        return 1 if after["state"].mean() > 0 else 0


class Switching(Scaled):
    transient = ("pick",)

    def learn(self):
        self.pick = torch.amin if 100 < self.progress.frame <= 108 else torch.amax
        super().learn()

    def scale(self, after):
        return self.pick(after["state"])


class Averaging(Scaled):
    """Moves a copy of its net by assigning to `data`, and shrinks its own weights in the same way."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.slow = copy.deepcopy(self.q).requires_grad_(False)

    def learn(self):
        for slow, online in zip(self.slow.parameters(), self.q.parameters(), strict=True):
            slow.data, online.data = (slow.data + online.data) / 2, 0.9 * online.data
        super().learn()

    def scale(self, after):
        return self.slow(after).mean()


class Recopying(Averaging):
    def learn(self):
        self.slow = copy.deepcopy(self.q).requires_grad_(False)
        DQN.learn(self)


class Clamping(DQN):
    def update(self, batch):
        self.q.head.weight.data = self.q.head.weight.data.clamp(-0.01, 0.01)
        return super().update(batch)


class Annealing(Scaled):
    """Sets a layer's rate, and works a tensor out from a parameter, now and then."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.leak, self.factor = nn.LeakyReLU(0.1), torch.ones(())

    def learn(self):
        if self.updates == 5:
            self.leak.negative_slope, self.factor = 0.9, self.q.head.bias.sum().exp()
        super().learn()

    def scale(self, after):
        return self.leak(after["state"]).mean() * self.factor.detach()


class Centring(Projected):
    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.register_buffer("centre", torch.zeros(states.width))

    def forward(self, batch):
        if self.training:
            self.centre = (self.centre + batch["state"].mean(0)) / 2
        return super().forward({"state": batch["state"] - self.centre})


class Unlisted(DQN):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.extras = [nn.Linear(4, 1)]

    def minimize(self, loss):
        return super().minimize(loss + self.extras[0].bias.sum())


class Ungraded(Untrained):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.adam = torch.optim.Adam(self.head.parameters())

    def learn(self):
        super().learn()
        self.adam.step()


class Frozen(DQN):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.q.net.requires_grad_(False)


class Hidden(Scaled):
    """No name in its code leads to the value."""

    def scale(self, after):
        return float(getattr(vars(self)["".join(["pro", "gress"])], "".join(["fra", "me"])) > 150)
