"""The one loop."""

from collections.abc import Callable, Sequence
from typing import Protocol

from slm_lab.agent.agent import Agent
from slm_lab.env.base import Env
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.seeds import derive_seed
from slm_lab.workers.watchdog import Call

_START_SECONDS = 10.0  # that a first reset may take on top of the time-out, to start its workers


class Interference(Protocol):
    """Something that has other players take some of the agents' turns."""

    def after_act(self) -> None:
        """It may change actions."""

    def after_step(self) -> None:
        """It may take away transitions."""


class Loop:
    """On each tick all agents act, all environments step and all agents update.

    An environment sits a tick out when its clock is slower than the fastest, or its budget is spent.
    """

    saved = ("ticks",)

    def __init__(self, aeb_space: AEBSpace, agents: Sequence[Agent], envs: Sequence[Env]) -> None:
        self.agents, self.envs = agents, envs
        self.ticks = 0
        self.busy: Env | None = None  # the environment that is stepping or resetting
        self.interferences: dict[int, Interference] = {}  # by `e`
        self.after_tick: Callable[[], None] | None = None
        for env in envs:
            env.join(aeb_space)
        self._states = [(agent, aeb_space.state.for_agent(agent.a)) for agent in agents]
        self._actions = [(env, aeb_space.action.for_env(env.e)) for env in envs]
        self._top_speed = max(env.clock.speed for env in envs)

    def reset(self, seed: int) -> None:
        for env in self.envs:
            self.restart(env, derive_seed(seed, "env", env.e))

    def restart(self, env: Env, seed: int) -> None:
        """End an environment's open episodes as truncated, and start new ones."""
        for group in env.groups:
            group.assembler.abandon(env.clock.frame)
            for agent in self.agents:
                if agent.a == group.a and not agent.greedy:
                    agent.algorithm.abandon(group)
        self.busy = env
        env.space_reset(seed)
        self.busy, env.disturbed = None, False
        for group in env.groups:
            group.after_reset()

    def spent(self, e: int) -> bool:
        """Whether an environment is done for good."""
        return self.envs[e].spent

    def tick(self) -> None:
        stepping = self._actions
        if len(stepping) > 1:
            stepping = [entry for entry in stepping if self._take_turn(entry[0])]
        self.ticks += 1

        for agent, state_a in self._states:
            agent.space_act(state_a)
        for env, _ in stepping:
            if interference := self.interferences.get(env.e):
                interference.after_act()
            for group in env.groups:
                group.after_act()
            env.begin_step()
        for agent in self.agents:
            agent.while_stepping()
        for env, action_e in stepping:
            self.busy = env
            env.space_step(action_e)
            self.busy = None
            for group in env.groups:
                group.after_step()
            if interference := self.interferences.get(env.e):
                interference.after_step()
        for agent in self.agents:
            agent.space_update()
        if self.after_tick:
            self.after_tick()

    def set_env_attr(self, e: int, name: str, encoded: str) -> None:
        self.envs[e].set_attr(name, encoded)

    def call(self) -> Call | None:
        """For a watchdog: the step or reset that is under way. One that someone watches may wait at a breakpoint."""
        env = self.busy
        if not (env and env.watched and env.settings.timeout) or env.purpose.dev:
            return None
        return Call((env.e, self.ticks), env.settings.timeout + (0 if self.ticks else _START_SECONDS), env.locate())

    def _take_turn(self, env: Env) -> bool:
        """Spread an environment's steps evenly over the ticks."""
        speed = env.clock.speed
        active = not self.spent(env.e) and (self.ticks + 1) * speed % self._top_speed < speed
        for group in env.groups:
            group.active, group.transitions = active, None
        return active
