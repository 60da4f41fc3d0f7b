"""Playing some of a generation's episodes. It is the same in the session's process and in a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.context import Context
from slm_lab.agent.evolution.base import Controller, EvolutionSettings, Genomes
from slm_lab.compute.threads import torch_settings
from slm_lab.env.base import Env, EnvSettings, Purpose
from slm_lab.rollout.allowance import Allowance
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.rollout.loop import Loop
from slm_lab.rollout.opponents import Opponent
from slm_lab.rollout.saved_agent import unpack_agent
from slm_lab.space.actions import draw_into
from slm_lab.space.assembly import Tally
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns, join
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import derive_seed, stream
from slm_lab.space.volume import DataSpace


class ScoringTask(NamedTuple):
    """One environment, as scoring plays it."""

    settings: EnvSettings
    seating: Seating
    at_once: int  # episodes in a chunk. Without seats, each is played by a body of its own.
    max_t: int
    lineups: Sequence[Mapping[str, Opponent]] = ()  # in a game, an individual plays once in each of these


@dataclass(frozen=True)
class ScoringRules:
    """All that stays the same from one generation to the next."""

    a: int  # the agent that evolves
    settings: EvolutionSettings  # of its algorithm
    controller: type[Controller]
    tasks: list[ScoringTask]
    others: dict[int, dict[str, Any]]  # the packed agents that it shares a game with
    seed: int
    threads: int


class Chunk(NamedTuple):
    """Episodes that are played side by side: the i-th by individual `who[i]`, from `seeds[i]`."""

    e: int
    genomes: Genomes
    who: np.ndarray
    seeds: list[int]
    attributes: dict[str, str]  # that callbacks have set on the environment, encoded
    lineups: Sequence[Mapping[str, Opponent]] = ()  # further ones, for this generation


class Outcome(NamedTuple):
    returns: np.ndarray  # of each of a chunk's episodes
    findings: Columns
    episodes: Columns  # for the logs, each with the `b` of the session's body that it counts for
    frames: int
    was_cut: bool  # whether an episode reached the limit of steps
    points: float = 0.5  # the share that it took from the chunk's own lineups


class Individuals(Algorithm):
    """Acts for the individuals of one chunk. In a game with seats, the one individual has all of its agent's."""

    settings: EvolutionSettings

    def __init__(self, rules: ScoringRules) -> None:
        super().__init__(rules.settings, Context.empty())
        self._kind = rules.controller
        self.controllers: dict[Group, Controller] = {}

    def take(self, chunk: Chunk, seated: bool) -> None:
        self._chunk, self._seated, self.controllers = chunk, seated, {}
        self._openings: dict[tuple[Group, int], np.random.Generator] = {}

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group not in self.controllers:
                who = np.zeros(len(group.rows), np.int64) if self._seated else self._chunk.who
                self.controllers[group] = self._kind(
                    self.settings, group.states, group.actions, self._chunk.genomes, who
                )
            self.controllers[group].play(group, self._seeds)
            if self.settings.random_steps:
                self._open_randomly(group)

    def _seeds(self, group: Group, rows: np.ndarray) -> np.ndarray:
        seeds = self._chunk.seeds
        if self._seated:
            return np.array([derive_seed(seeds[0], "seat", group.slots[row]) for row in rows])
        return np.array(seeds)[rows]

    def _open_randomly(self, group: Group) -> None:
        rows, mask = group.rows, group.rows.percept.get("mask")
        opening = np.flatnonzero(rows.due & (group.assembler.length < self.settings.random_steps))
        for row, seed in zip(opening.tolist(), self._seeds(group, opening).tolist(), strict=True):
            if (group, row) not in self._openings:
                self._openings[group, row] = stream(seed, "opening")
            one_row = slice(row, row + 1)
            draw_into(
                rows.action[one_row], group.actions, None if mask is None else mask[one_row], self._openings[group, row]
            )


class _ChunkEvaluator(Evaluator):
    """An evaluation in which each body plays from a seed of its own, and no transitions are kept."""

    def __init__(self, rules: ScoringRules, e: int, algorithms: dict[int, Algorithm], trainer: Env | None) -> None:
        task, self._a, self._lineups = rules.tasks[e], rules.a, rules.tasks[e].lineups
        self._individuals = Individuals(rules)
        purpose = Purpose(1, derive_seed(rules.seed, "build", e), trainer=trainer, scoring=True)
        super().__init__(
            algorithms | {rules.a: self._individuals}, task.settings, e, task.seating, purpose, 1, Allowance(task.max_t)
        )

    def first_states(self, seed: int) -> list[np.ndarray]:
        loop = self._dealt([seed])
        loop.reset(seed)
        return [group.rows.state[0].copy() for group in loop.envs[0].groups if group.a == self._a]

    def score(self, chunk: Chunk) -> Outcome:
        loop, seated = self._dealt(chunk.seeds), self._kind.has_seats
        for name, encoded in chunk.attributes.items():
            loop.envs[0].set_attr(name, encoded)
        lineups = [*self._lineups, *chunk.lineups] or [{}]
        blocks, frames, margins, self._courses = [], 0, [], []
        for self._lineup in lineups:
            self._individuals.take(chunk, seated)
            played = [(group, block) for group, block in self._play(loop, chunk.seeds[0], None) if group.a == self._a]
            every = join([self._labelled(group, block) for group, block in played])
            theirs = every.pop("is_opponent")
            blocks.append({name: column[~theirs] for name, column in every.items()})
            frames += loop.envs[0].clock.frame
            margins.append(_mean(every["total_reward"][~theirs]) - _mean(every["total_reward"][theirs]))
        episodes = join(blocks)
        returns = np.array([_mean(episodes["total_reward"])]) if seated else episodes["total_reward"]  # by row
        first = next(iter(self._individuals.controllers.values()))
        findings = {name: column[: len(returns)] for name, column in first.findings().items()}
        points = (1 + _mean(np.sign(margins[len(self._lineups) :]))) / 2
        outcome = Outcome(returns, findings, episodes, frames, self.has_cut, points)
        if not self.lasting:
            self.close()
        return outcome

    def _labelled(self, group: Group, episodes: Columns) -> Columns:
        """Each with the `b` of the session's body that it counts for."""
        taken = np.array([seat in self._lineup for seat in group.seats] or [False] * len(group.slots))
        body = episodes["row"]
        return episodes | {"b": np.array(group.slots)[body] * self._kind.has_seats, "is_opponent": taken[body]}

    def _dealt(self, seeds: Sequence[int]) -> Loop:
        loop = self._open()
        loop.envs[0].deal(seeds)
        return loop

    def _build(self) -> Loop:
        loop = super()._build()
        for group in loop.envs[0].groups:
            if group.a == self._a:
                group.assembler = Tally(group.rows)
        return loop


def _mean(values: np.ndarray) -> float:
    return float(values.sum() / max(len(values), 1))


class Scorer:
    """Keeps its environments from one chunk to the next. `prepare` readies a process that is not the session's.

    In the session's own process, it borrows from `lenders` any copy that is the only one.
    """

    def __init__(
        self, rules: ScoringRules, prepare: Callable[[], None] | None = None, lenders: Sequence[Env] = ()
    ) -> None:
        if prepare:
            prepare()
        self._threads = rules.threads
        others = {a: unpack_agent(packed) for a, packed in rules.others.items()}
        self.evaluators = [
            _ChunkEvaluator(rules, e, others, lenders[e] if lenders and lenders[e].lend() is not None else None)
            for e in range(len(rules.tasks))
        ]

    def greet(self) -> None:
        """The answer shows that a worker has started."""

    def score(self, chunk: Chunk) -> Outcome:
        with torch_settings(self._threads):
            return self.evaluators[chunk.e].score(chunk)

    def close(self) -> None:
        for evaluator in self.evaluators:
            evaluator.close()
