"""The world as a PettingZoo parallel environment, for other libraries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from slm_lab.env.ecology import pictures
from slm_lab.env.ecology.rules import ACTIONS, Rules
from slm_lab.env.ecology.world import World

_PREFIX = "creature_"
_HABIT_RATE = 0.02  # the weight of a creature's latest action in the estimate of its policy
_LEAST_CHANCE = 1e-30  # keeps a score finite, so that its average can recover
_INFO = ("age", "health", "generation", "children", "policy_score", "mature")


class ParallelEcology(ParallelEnv):
    """Agents are named `creature_<id>`. Ids have no bound, so there is no `possible_agents`.

    Maturity depends on the policy. Call `show_policies` before a step, or else each creature's policy is taken to be
    the recent frequency of its actions.
    """

    metadata = {"name": "ecology_v0", "render_modes": ["human", "rgb_array", "ansi"], "render_fps": pictures.FPS}
    world: World

    def __init__(self, max_cycles: int = 10_240, render_mode: str | None = None, **rules: Any) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):  # type: ignore[misc]
            raise ValueError(f"render_mode is one of {self.metadata['render_modes']}, not {render_mode!r}")
        self.rules, self.max_cycles, self.render_mode = Rules.parse(rules), max_cycles, render_mode
        self.agents: list[str] = []
        self.state_space = spaces.Box(0, 1, (self.rules.window[0], self.rules.width, self.rules.height), np.uint8)
        self._observations = spaces.Box(0, 1, self.rules.window, np.uint8)
        self._actions: spaces.Discrete = spaces.Discrete(len(ACTIONS))
        self._rng = np.random.default_rng()
        self._shown: dict[int, np.ndarray] = {}  # by slot
        self._window: pictures.Window | None = None

    def observation_space(self, agent: str) -> spaces.Box:
        return self._observations

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._actions

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[str, Any], ...]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.world, self._habits, self._shown = World(self.rules, self._rng), np.zeros((0, len(ACTIONS))), {}
        self._welcome()
        self.agents = self._names(self.world.living)
        return self._news(self.world.living)

    def show_policies(self, policies: Mapping[str, Any]) -> None:
        """Give the probability of each action, for the agents' coming step. They count when `world.scoring`."""
        for agent, policy in policies.items():
            chances = np.asarray(policy, np.float64)
            if chances.shape != (len(ACTIONS),) or (chances < 0).any() or not abs(chances.sum() - 1) < 1e-3:
                raise ValueError(f"the policy of {agent} should be {len(ACTIONS)} probabilities that add up to 1")
            self._shown[self.world.slot_of(int(agent.removeprefix(_PREFIX)))] = chances

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        if not self.agents:
            return {}, {}, {}, {}, {}
        world, acting = self.world, self.world.living
        chosen = np.zeros(len(world.creatures), np.int64)
        chosen[acting] = self._checked(actions)
        policies = self._habits.copy()
        for slot, chances in self._shown.items():
            policies[slot] = chances
        self._shown = {}
        self._habits[acting] *= 1 - _HABIT_RATE
        self._habits[acting, chosen[acting]] += _HABIT_RATE
        world.step(chosen, np.log(policies.clip(_LEAST_CHANCE)))
        self._welcome()

        last = world.frame >= self.max_cycles
        # A child that will never act, as it or the world has ended already, is no agent.
        slots = acting if last else np.concatenate([acting, np.setdiff1d(world.born, world.died, assume_unique=True)])
        names, dead = self._names(slots), np.isin(slots, world.died)
        self.agents = [] if last else self._names(world.living)
        observations, infos = self._news(slots)
        columns = world.creatures["reward"][slots], dead, ~dead & last
        return observations, *(dict(zip(names, column.tolist(), strict=True)) for column in columns), infos

    def state(self) -> np.ndarray:
        """Both layers of the whole grid."""
        return np.stack([self.world.occupant >= 0, self.world.food]).astype(np.uint8)

    def render(self) -> np.ndarray | str | None:
        if self.render_mode == "human":
            self._window = self._window or pictures.Window()
            self._window.show(pictures.as_picture(self.world))
        elif self.render_mode:
            return (pictures.as_text if self.render_mode == "ansi" else pictures.as_picture)(self.world)
        return None

    def close(self) -> None:
        if self._window:
            self._window.close()
        self._window = None

    def _checked(self, actions: Mapping[str, Any]) -> np.ndarray:
        if missing := [agent for agent in self.agents if agent not in actions]:
            raise KeyError(f"{missing[0]} is alive, but has no action")
        chosen = np.array([actions[agent] for agent in self.agents]).reshape(len(self.agents))
        for index in np.flatnonzero((chosen < 0) | (chosen >= len(ACTIONS)) | (chosen % 1 != 0))[:1]:
            raise ValueError(f"{self.agents[index]} chose {chosen[index]}, which is no action of {self._actions}")
        return chosen

    def _welcome(self) -> None:
        if len(self._habits) < len(self.world.creatures):
            self._habits = np.pad(self._habits, ((0, len(self.world.creatures) - len(self._habits)), (0, 0)))
        self._habits[self.world.born] = 1 / len(ACTIONS)

    def _names(self, slots: np.ndarray) -> list[str]:
        return [f"{_PREFIX}{life}" for life in self.world.creatures["life"][slots].tolist()]

    def _news(self, slots: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
        """Observations and infos."""
        if self.render_mode == "human":
            self.render()
        names, records = self._names(slots), self.world.creatures[slots][list(_INFO)].tolist()
        # A creature has no policy score until it is first scored.
        infos = [{key: value for key, value in zip(_INFO, record, strict=True) if value == value} for record in records]
        return dict(zip(names, self.world.windows[slots], strict=True)), dict(zip(names, infos, strict=True))


parallel_env = ParallelEcology
