"""A saved policy, for use outside the lab."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.start import pick_bodies
from slm_lab.env.info import InfoReader
from slm_lab.rollout.saved_agent import stand_in, unpack_agent
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.observations import MASK
from slm_lab.space.seeds import stream
from slm_lab.spec.errors import RunError, SpecError, show
from slm_lab.storage.saved_run import SavedRun


class Policy:
    """One body's greedy policy. It keeps stacked frames and recurrent state: call `reset` between episodes."""

    def __init__(
        self, saved: dict[str, Any], packed: dict[str, Any], index: int, live: Algorithm | None = None
    ) -> None:
        """`saved` is the agent, `packed` the body's group, and `index` its place there.

        A `live` algorithm acts in place of one that is built from `saved`.
        """
        self._source = saved, packed, index
        self.group = group = stand_in(saved["a"], packed, [packed["slots"][index]])
        self.observation_space, self.action_space = group.states.space, group.actions.space
        _, self.learner = (live or unpack_agent(saved, group, float32=True)).learner_of(group)
        space = AEBSpace([group])
        self._agent, self._states = (
            Agent(self.learner, group.a, space, stream(0), greedy=True),
            space.state.for_agent(group.a),
        )
        self._info = InfoReader((), group.actions, packed["masked"], lives=False)
        self._fresh = True

    def reset(self, rng: np.random.Generator | None = None) -> None:
        """Start a new episode. With `rng` it explores in that one, as it did when it was saved."""
        self._fresh, greedy = True, rng is None
        if greedy != self._agent.greedy:
            self._agent.greedy, self.group.actor = greedy, None
            if isinstance(self.learner, Learner):
                self.learner.progress.frame = sys.maxsize  # past any random start
                if self.learner.explore_var is not None:
                    self.learner.hyper.explore_var.fill_(self._source[0]["explore_var"])
        self._agent.rng = rng or stream(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, self._source  # so that a worker can be sent one

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, *, mask: Any = None) -> Any:
        """An action that the environment accepts. An action mask comes from the observation, `info` or `mask`."""
        group, rows = self.group, self.group.single_rows
        try:
            group.states.check(observation)
            group.states.write(rows.state, 0, observation)
            if self._info.masked:
                source = {MASK: mask} if mask is not None else observation if group.states.has_mask else info or {}
                if MASK not in source:
                    raise RunError("this policy learned with an action mask. Pass the step's info, or mask=.")
                self._info.read(source, rows, 0)
            rows.due[:] = True
            if self._fresh:
                group.assembler.length[:], self._fresh = 0, False
                group.after_reset()
            else:
                group.after_step()
        except RunError as error:
            raise ValueError(str(error)) from None
        self._agent.space_act(self._states)
        group.after_act()
        action = group.actions.decode_rows(rows.action.copy())[0]
        return int(action) if isinstance(action, np.integer) else action


def load_policy(
    run: str | Path,
    trial: int | None = None,
    session: int | None = None,
    agent: int | None = None,
    *,
    checkpoint: str | None = None,
    env: int | None = None,
    body: int | str | None = None,
    trust: bool = False,
) -> Policy:
    """A policy of a run: by default the best of its best session. It needs no environment.

    `agent` picks among several. So do `env` and `body` (its `b`, or its seat), where an agent's bodies differ. With
    `trust`, a run from elsewhere may name code of its own.
    """
    saved_run = SavedRun(run, trust)
    agents = saved_run.policy(saved_run.best_session(trial, session), checkpoint)["agents"]
    saved = pick_agent(agents, agent)
    bodies = pick_bodies(saved, env, body)
    if len(distinct := distinct_bodies(bodies)) > 1:
        known = [[packed["e"], packed["slots"][index]] for packed, index in distinct]
        raise SpecError(f"the agent's bodies have different policies. Pick one with env= and body=: {show(known)}.")
    return Policy(saved, *bodies[0])


def pick_agent(agents: list[dict[str, Any]], index: int | None) -> dict[str, Any]:
    names = ", ".join(f"{a} ({agent['settings']['name']})" for a, agent in enumerate(agents))
    if index is None and len(agents) > 1:
        raise SpecError(f"the run has several agents. Pick one: {names}.")
    if not 0 <= (index or 0) < len(agents):
        raise SpecError(f"the run has no agent {index}. It has {names}.")
    return agents[index or 0]


def distinct_bodies(bodies: list[tuple[dict[str, Any], int]]) -> list[tuple[dict[str, Any], int]]:
    """One of these bodies for each policy among them: each set of weights, and each way of reading and acting."""
    first: dict[Any, tuple[dict[str, Any], int]] = {}
    for packed, index in bodies:
        first.setdefault((packed["labels"][index], repr((packed["observations"], packed["actions"]))), (packed, index))
    return list(first.values())
