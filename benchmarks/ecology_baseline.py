"""The plain way to run the ecology: one torch learner for each creature, in a Python loop.

It has the lab's world, nets and hyperparameters. Like the lab, it estimates values once a rollout.
"""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from slm_lab.agent.returns import generalized_advantage
from slm_lab.env.ecology.rules import ACTIONS
from slm_lab.env.ecology.world import World


def mlp(widths: list[int], gain: float) -> nn.Sequential:
    net = nn.Sequential()
    for index in range(1, len(widths)):
        layer = nn.Linear(widths[index - 1], widths[index])
        nn.init.orthogonal_(layer.weight, gain if index == len(widths) - 1 else 2**0.5)
        nn.init.zeros_(layer.bias)
        net.extend([layer, nn.Tanh()])
    return net[:-1]


class Creature:
    def __init__(self, agent: Any, inputs: int) -> None:
        self.ppo, widths = agent.algorithm, [inputs, *agent.net.hid_layers]
        self.actor, self.critic = mlp([*widths, len(ACTIONS)], 0.01), mlp([*widths, 1], 1.0)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, agent.net.optim_spec.lr, eps=1e-5)
        self.steps: list[tuple[torch.Tensor, ...]] = []
        self.rewards: list[float] = []

    def act(self, window: np.ndarray) -> tuple[int, torch.Tensor]:
        state = torch.tensor(window.ravel(), dtype=torch.float32)
        with torch.no_grad():
            policy = Categorical(logits=self.actor(state))
            action = policy.sample()
            self.steps.append((state, action, policy.log_prob(action)))
        return int(action), policy.logits

    def observe(self, reward: float, window: np.ndarray, died: bool) -> None:
        self.rewards.append(reward)
        if len(self.rewards) == self.ppo.time_horizon or (died and len(self.rewards) > 1):
            self.learn(torch.tensor(window.ravel(), dtype=torch.float32), died)
            self.steps, self.rewards = [], []

    def learn(self, last_state: torch.Tensor, died: bool) -> None:
        ppo, (states, actions, old_log_prob) = self.ppo, map(torch.stack, zip(*self.steps, strict=True))
        with torch.no_grad():
            values = self.critic(torch.cat([states, last_state[None]]))[:, 0].numpy()
        cut = np.arange(len(states)) == len(states) - 1
        found = generalized_advantage(
            np.array(self.rewards), values[:-1], values[1:], cut & died, cut, ppo.gamma, ppo.lam
        )
        advantages, targets = torch.tensor(found).float(), torch.tensor(found + values[:-1]).float()
        clip, entropy_coef = ppo.clip_eps_spec.start_val, ppo.entropy_coef_spec.start_val
        for _ in range(ppo.training_epoch):
            for rows in torch.randperm(len(states)).split(ppo.minibatch_size):
                policy, advantage = Categorical(logits=self.actor(states[rows])), advantages[rows]
                ratio = (policy.log_prob(actions[rows]) - old_log_prob[rows]).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()
                value_loss = (self.critic(states[rows])[:, 0] - targets[rows]).square().mean()
                self.optimizer.zero_grad()
                (ppo.val_loss_coef * value_loss - gain - entropy_coef * policy.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(self.parameters, 0.5)
                self.optimizer.step()


class Baseline:
    def __init__(self, spec: Any) -> None:
        self.agent, self.world = spec.agent[0], World(spec.env[0], spec.meta.seed)
        self.creatures: dict[int, Creature] = {}  # by slot

    def tick(self) -> None:
        world, creatures = self.world, self.creatures
        creatures |= {slot: Creature(self.agent, world.windows[0].size) for slot in world.born.tolist()}
        actions, log_policy = np.zeros(len(world.creatures), int), np.zeros((len(world.creatures), len(ACTIONS)))
        acting = world.living.tolist()
        for slot in acting:
            actions[slot], log_policy[slot] = creatures[slot].act(world.windows[slot])
        world.step(actions, log_policy)
        rewards, died = world.creatures["reward"].tolist(), set(world.died.tolist())
        for slot in acting:
            creatures[slot].observe(rewards[slot], world.windows[slot], slot in died)
