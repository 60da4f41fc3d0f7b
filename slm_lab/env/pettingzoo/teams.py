"""A Gymnasium environment that holds a team, as a parallel game with a seat for each member."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from slm_lab.spec.errors import RunError


def holds_team(env: Any) -> bool:
    if not isinstance(env, gymnasium.Env):
        return False
    observations, actions = env.observation_space, env.action_space
    return (
        isinstance(observations, spaces.Tuple)
        and isinstance(actions, spaces.Tuple)
        and len(observations) == len(actions)
    )


class Team(ParallelEnv):
    """Each end flag may be one for all or one for each. The game ends once it has for all."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.observation_spaces = dict(zip(self.possible_agents, env.observation_space, strict=True))
        self.action_spaces = dict(zip(self.possible_agents, env.action_space, strict=True))
        self.state_space = spaces.flatten_space(env.observation_space)
        self._are_boxes = all(isinstance(space, spaces.Box) for space in env.observation_space)

    def observation_space(self, seat: str) -> spaces.Space:
        return self.observation_spaces[seat]

    def action_space(self, seat: str) -> spaces.Space:
        return self.action_spaces[seat]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._seen, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_seat(self._seen), dict.fromkeys(self.agents, info)

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        self._seen, rewards, terminated, truncated, info = self.env.step(tuple(actions[seat] for seat in self.agents))
        if isinstance(terminated, bool) and isinstance(truncated, bool):  # numpy takes as long as a quick game's step
            is_over, is_terminated = terminated or truncated, terminated
        else:
            is_over, is_terminated = bool(np.all(np.logical_or(terminated, truncated))), bool(np.all(terminated))
        shared = [dict.fromkeys(self.agents, value) for value in (is_terminated, is_over and not is_terminated, info)]
        rewards = rewards if isinstance(rewards, list) or np.ndim(rewards) else [rewards] * len(actions)
        self.agents = [] if is_over else self.agents
        return self._by_seat(self._seen), self._by_seat(rewards), *shared

    def state(self) -> Any:
        if self._are_boxes:
            return np.concatenate(self._seen, axis=None)
        return spaces.flatten(self.env.observation_space, self._seen)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _by_seat(self, values: Any) -> dict[str, Any]:
        if len(values) != len(self.possible_agents):
            raise RunError(f"the team has {len(self.possible_agents)} members, but a step gives {len(values)} values")
        return dict(zip(self.possible_agents, values, strict=True))
