"""A saved policy, for use outside the lab."""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.evolution.base import episode_seeds
from slm_lab.agent.start import pick_bodies
from slm_lab.compute.step import Batch
from slm_lab.env.info import InfoReader
from slm_lab.rollout.saved_agent import seat_index, stand_in, unpack_agent
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.observations import MASK
from slm_lab.space.seat_ids import bare_space, with_seat
from slm_lab.space.seeds import stream
from slm_lab.spec.errors import RunError, SpecError, show
from slm_lab.storage.saved_run import SavedRun
from slm_lab.storage.state import capture, restore

Info = Mapping[str, Any] | None


class Policy:
    """One body's policy. It keeps stacked frames and recurrent state: call `reset` between episodes."""

    def __init__(
        self, saved: dict[str, Any], packed: dict[str, Any], index: int, live: Algorithm | None = None
    ) -> None:
        """`saved` is the agent, `packed` the body's group, and `index` its place there.

        A `live` algorithm acts in place of one that is built from `saved`.
        """
        self._source = saved, packed, index
        self.group = group = stand_in(saved["a"], packed, [packed["slots"][index]])
        self.observation_space, self.action_space = bare_space(group.states.space), group.actions.space
        self.seat_index = seat_index(saved, packed, index)
        _, self.learner = (live or unpack_agent(saved, group, float32=True)).learner_of(group)
        space = AEBSpace([group])
        self._agent, self._states = (
            Agent(self.learner, group.a, space, stream(0), greedy=True),
            space.state.for_agent(group.a),
        )
        self._info = InfoReader((), group.actions, packed["masked"], lives=False)
        self._fresh = True
        self._draws, self._exploring = np.random.default_rng(), stream(0)
        self._critic_carries: dict[str, Tensor] = {}

    def seed(self, seed: int) -> None:
        """Make the actions that are sampled from here on repeatable."""
        self._draws = stream(seed, "sample")

    def reset(self, rng: np.random.Generator | None = None) -> None:
        """Start a new episode. With `rng` it explores in that one, as it did when it was saved."""
        self._fresh, greedy = True, rng is None
        if greedy != self._agent.greedy:
            self._agent.greedy = greedy
            if isinstance(self.learner, Learner):
                self.learner.progress.frame = sys.maxsize  # past any random start
                if self.learner.explore_var is not None:
                    self.learner.hyper.explore_var.fill_(self._source[0]["explore_var"])
        self._agent.rng = self._exploring = rng or stream(0)

    def episode_seed(self) -> int:
        """What an evolved policy's controller is given at the start of each greedy episode."""
        return int(episode_seeds(stream(0), 1)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, self._source  # so that a worker can be sent one

    def act(self, observation: Any, info: Info = None, *, mask: Any = None, sample: bool = False) -> Any:
        """An action that the environment accepts: the best, or with `sample` one drawn from the policy.

        An action mask comes from the observation, `info` or `mask`.
        """
        group = self.group
        self._observe(observation, info, mask)
        group.samples, self._agent.rng = sample, self._draws if sample else self._exploring
        self._keep_critics_up()
        self._agent.space_act(self._states)
        group.after_act()
        action = group.actions.decode_rows(group.single_rows.action.copy())[0]
        return int(action) if isinstance(action, np.integer) else action

    def probabilities(self, observation: Any, info: Info = None, *, mask: Any = None) -> Any:
        """The chance of each action, as an array. Where an action is several discrete choices, a list of arrays."""
        with self._looking_at(observation, info, mask) as batch:
            choices = self.learner.probabilities(batch) if isinstance(self.learner, Learner) else None
        if not choices:
            raise TypeError(f"{self._name} has no probabilities for the actions of {self.action_space}")
        return choices[0][0].numpy() if len(choices) == 1 else [choice[0].numpy() for choice in choices]

    def value(self, observation: Any, info: Info = None, *, mask: Any = None) -> float:
        """The discounted return that it expects from here, in the units of the environment's rewards."""
        if self.group.global_states:
            raise TypeError(f"{self._name}'s critic needs the global state, so an observation alone has no value")
        with self._looking_at(observation, info, mask) as batch:
            value = self.learner.state_value(batch) if isinstance(self.learner, Learner) else None
        if value is None:
            raise TypeError(f"{self._name} learns no value")
        _, packed, index = self._source
        if "reward_units" not in packed:
            raise TypeError("a policy of run format 1 does not record the units of its values. Resume the run once.")
        return float(value[0]) * (packed["reward_units"][index] or 1)

    @property
    def _name(self) -> str:
        return self._source[0]["settings"]["name"]

    def _observe(self, observation: Any, info: Info, mask: Any) -> None:
        group, rows = self.group, self.group.single_rows
        try:
            if self.seat_index is not None:
                observation = with_seat(group.states.space, observation, self.seat_index)
            group.states.check(observation)
            group.states.write(rows.state, 0, observation)
            if self._info.masked:
                source = {MASK: mask} if mask is not None else observation if group.states.has_mask else info or {}
                if MASK not in source:
                    raise RunError("this policy learned with an action mask. Pass mask=, or an info that holds it.")
                self._info.read(source, rows, 0)
            rows.due[:] = True
            if self._fresh:
                group.assembler.length[:], self._fresh = 0, False
                group.after_reset()
            else:
                group.after_step()
        except RunError as error:
            raise ValueError(str(error)) from None

    @contextmanager
    def _looking_at(self, observation: Any, info: Info, mask: Any) -> Iterator[Batch]:
        """The batch on which it would act next. Afterwards, it remembers nothing of this observation."""
        before, was_fresh = copy.deepcopy(capture(self.group)), self._fresh
        try:
            self._observe(observation, info, mask)
            with torch.no_grad():
                yield self._batch()
        finally:
            restore(self.group, before)
            self._fresh = was_fresh

    def _batch(self) -> Batch:
        if not isinstance(self.learner, Learner):
            return {}
        assembler, batch = self.group.assembler, dict[str, Tensor]()
        for net in self.learner.carriers:
            key = f"next_{net.carry_key}"
            left = self._critic_carries.get(key, assembler.held.get(key)) if assembler.length[0] else None
            batch[net.carry_key] = torch.zeros(1, net.carry_size) if left is None else torch.as_tensor(left).clone()
        return self.learner.reader.read(
            batch | {key: torch.tensor(row) for key, row in self.group.rows.percept.items()}
        )

    def _keep_critics_up(self) -> None:
        """A recurrent critic has to see every observation, for `value` to be right."""
        learner = self.learner
        if (
            isinstance(learner, Learner)
            and learner.carriers != learner.acting_carriers
            and not self.group.global_states
        ):
            with torch.no_grad():
                batch = self._batch()
                for net in (net for net in learner.carriers if net not in learner.acting_carriers):
                    net(batch)
                    self._critic_carries[f"next_{net.carry_key}"] = batch[f"next_{net.carry_key}"]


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
    if len(distinct := distinct_bodies(saved, bodies)) > 1:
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


def distinct_bodies(
    saved: dict[str, Any], bodies: list[tuple[dict[str, Any], int]]
) -> list[tuple[dict[str, Any], int]]:
    """One of these bodies for each policy among them: each set of weights, and each way of reading and acting."""
    first: dict[Any, tuple[dict[str, Any], int]] = {}
    for packed, index in bodies:
        both_spaces = repr((packed["observations"], packed["actions"]))
        first.setdefault((packed["labels"][index], both_spaces, seat_index(saved, packed, index)), (packed, index))
    return list(first.values())
