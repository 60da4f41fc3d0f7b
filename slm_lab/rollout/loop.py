"""The one loop."""

from collections.abc import Sequence

from slm_lab.agent.agent import Agent
from slm_lab.env.base import Env
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.seeds import derive_seed


class Loop:
    """On each tick all agents act, all environments step and all agents update.

    An environment sits a tick out when its clock is slower than the fastest, or its budget is spent.
    """

    saved = ("ticks",)

    def __init__(self, aeb_space: AEBSpace, agents: Sequence[Agent], envs: Sequence[Env]) -> None:
        self.agents, self.envs = agents, envs
        self.ticks = 0
        for env in envs:
            env.join(aeb_space)
        self._states = [(agent, aeb_space.state.for_agent(agent.a)) for agent in agents]
        self._actions = [(env, aeb_space.action.for_env(env.e)) for env in envs]
        self._groups = aeb_space.groups
        self._top_speed = max(env.clock.speed for env in envs)

    def reset(self, seed: int) -> None:
        for env in self.envs:
            env.space_reset(derive_seed(seed, "env", env.e))
        for group in self._groups:
            group.after_reset()

    def tick(self) -> None:
        stepping, groups = self._actions, self._groups
        if len(stepping) > 1:
            stepping = [entry for entry in stepping if self._take_turn(entry[0])]
            groups = [group for group in groups if group.active]
        self.ticks += 1

        for agent, state_a in self._states:
            agent.space_act(state_a)
        for group in groups:
            group.after_act()
        for env, action_e in stepping:
            env.space_step(action_e)
        for group in groups:
            group.after_step()
        for agent in self.agents:
            agent.space_update()

    def _take_turn(self, env: Env) -> bool:
        """Spread an environment's steps evenly over the ticks."""
        speed = env.clock.speed
        active = not env.clock.spent and (self.ticks + 1) * speed % self._top_speed < speed
        for group in env.groups:
            group.active, group.transitions = active, None
        return active
