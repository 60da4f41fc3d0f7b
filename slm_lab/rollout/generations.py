"""The population evaluator: it cuts each generation into chunks, and has them played here or on an executor."""

import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slm_lab.agent.agent import Agent
from slm_lab.agent.evolution.base import Evolution
from slm_lab.env.base import Env
from slm_lab.rollout.league import Pool
from slm_lab.rollout.loop import Loop
from slm_lab.rollout.opponents import Opponent, lineups_against
from slm_lab.rollout.scoring import Chunk, Outcome, Scorer, ScoringRules
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.rows import join
from slm_lab.space.seeds import derive_seed, stream
from slm_lab.spec.errors import RunError, under
from slm_lab.storage.state import restore
from slm_lab.workers.executor import Executor
from slm_lab.workers.process import WorkerLostError

log = logging.getLogger(__name__)

# Workers take seconds to start, and a millisecond to be sent a chunk. They come once chunks that are worth sending
# have taken this long here.
_WORTH_SENDING_SECONDS, _HIRING_SECONDS = 0.01, 2.0
_ATTEMPTS = 3  # at a chunk whose worker is lost

Span = tuple[int, int]  # a chunk: its environment, and the first of its episodes, counted candidate by candidate


class Generations(Loop):
    """Takes the loop's place in a session that evolves. `ticks` counts generations, and `tick` works on one briefly.

    Nothing that is saved changes until a generation is complete. `hire` starts the workers, if there may be any. With
    `at_once` they play every chunk, and otherwise only once that saves time.
    """

    def __init__(
        self,
        aeb_space: AEBSpace,
        agents: Sequence[Agent],
        envs: Sequence[Env],
        rules: ScoringRules,
        hire: Callable[[], Executor | None],
        at_once: bool,
    ) -> None:
        super().__init__(aeb_space, agents, envs)
        algorithm = agents[rules.a].algorithm
        assert isinstance(algorithm, Evolution)
        self._algorithm, self._rules, self._hire, self._at_once = algorithm, rules, hire, at_once
        self._budget = min(env.settings.max_generation or sys.maxsize for env in envs)
        self._scorer = Scorer(rules, lenders=envs)
        self._executor: Executor | None = None
        self._seconds_to_hire = _HIRING_SECONDS
        self._idle: list[int] = []  # the slots that have started, and have no chunk
        self._sent: dict[int, Span] = {}  # by slot
        self._waiting: deque[Span] = deque()
        self._outcomes: dict[Span, Outcome] = {}
        self._losses = Counter[Span]()
        self._told_of_cut = False
        self.pools: dict[int, Pool] = {}  # by `e`, for an agent with a league
        self._league_lineups: dict[int, list[dict[str, Opponent]]] = {}  # against this generation's member of each
        self._drawn: dict[int, int] = {}  # that member's frame
        self._attributes: list[dict[str, str]] = [{} for _ in envs]  # all that have been set, which each chunk carries

    def get_state(self) -> dict[str, Any]:
        return {"ticks": self.ticks, "carried": self._scorer.evaluators, "attributes": self._attributes}

    def set_state(self, state: dict[str, Any]) -> None:
        self.ticks, self._attributes = state["ticks"], state["attributes"]
        for evaluator, saved in zip(self._scorer.evaluators, state["carried"], strict=False):
            restore(evaluator, saved)

    def reset(self, seed: int) -> None:
        super().reset(seed)
        states = [
            evaluator.first_states(derive_seed(seed, "first", e)) for e, evaluator in enumerate(self._scorer.evaluators)
        ]
        if (start := self._algorithm.context.agent.init_from) and not start.population:
            with under("init_from"):
                self._algorithm.descend()
        self._algorithm.begin([state for of_env in states for state in of_env])

    def set_env_attr(self, e: int, name: str, encoded: str) -> None:
        self._attributes[e][name] = encoded

    def spent(self, e: int) -> bool:
        """A generation needs every task, so the first budget to run out ends them all."""
        return self.ticks >= self._budget or any(env.clock.spent for env in self.envs)

    def tick(self) -> None:
        if not (self._waiting or self._sent):
            self._open()
        if self._at_once:
            self._count_towards_hiring(_HIRING_SECONDS)
        try:
            if self._executor:
                self._exchange(self._executor)
            if self._waiting and not (self._idle or self._sent or (self._at_once and self._executor)):
                self._play_here()
        except RunError as error:
            error.args = (f"in generation {self.ticks + 1}, {error}",)
            raise
        if not (self._waiting or self._sent):
            self._finish()

    def close(self) -> None:
        if self._executor:
            self._executor.close()
            self._executor = None
        self._scorer.close()

    def _open(self) -> None:
        episodes, tasks = self._rules.settings.episodes, self._rules.tasks
        self._count = self._algorithm.count_candidates() * episodes
        self._seeds = [
            [derive_seed(self._rules.seed, "generation", self.ticks, e, episode) for episode in range(episodes)]
            for e in range(len(tasks))
        ]
        for e, pool in self.pools.items():
            if pool.members:
                member, survey = pool.draw(stream(self._rules.seed, "league", self.ticks, e)), tasks[e].settings.survey
                opponent, self._drawn[e] = pool.opponent(False, member["weights"]), member["frame"]
                self._league_lineups[e] = lineups_against([opponent], survey.sides, survey.seats)
        self._waiting.extend(
            (e, first) for e, task in enumerate(tasks) for first in range(0, self._count, task.at_once)
        )

    def _chunk(self, span: Span) -> Chunk:
        e, first = span
        numbers = np.arange(first, min(first + self._rules.tasks[e].at_once, self._count))
        candidates, episodes = np.divmod(numbers, self._rules.settings.episodes)
        genomes = self._algorithm.pack(int(candidates[0]), int(candidates[-1]) + 1)
        seeds = [self._seeds[e][episode] for episode in episodes]
        return Chunk(
            e, genomes, candidates - candidates[0], seeds, self._attributes[e], self._league_lineups.get(e, ())
        )

    def _play_here(self) -> None:
        span, started = self._waiting.popleft(), time.perf_counter()
        self._outcomes[span] = self._scorer.score(self._chunk(span))
        if self._waiting and (seconds := time.perf_counter() - started) > _WORTH_SENDING_SECONDS:
            self._count_towards_hiring(seconds)

    def _count_towards_hiring(self, seconds: float) -> None:
        self._seconds_to_hire -= seconds
        if self._seconds_to_hire <= 0:
            self._seconds_to_hire, self._executor = np.inf, self._hire()
            for slot in range(self._executor.size) if self._executor else ():
                self._executor.submit(slot, "greet")  # type: ignore[union-attr]

    def _exchange(self, executor: Executor) -> None:
        while self._idle and self._waiting:
            slot, span = self._idle.pop(), self._waiting.popleft()
            self._sent[slot] = span
            executor.submit(slot, "score", self._chunk(span))
        for slot, answer in executor.answers(timeout=0.25 if self._sent or self._at_once else 0):
            self._take(executor, slot, answer)

    def _take(self, executor: Executor, slot: int, answer: Any) -> None:
        span = self._sent.pop(slot, None)
        if isinstance(answer, WorkerLostError) and executor.loses_workers:
            self._losses.update([span] if span else [])
            if not span or self._losses[span] < _ATTEMPTS:
                self._waiting.extendleft([span] if span else [])
                executor.submit(slot, "greet")
                return
        if isinstance(answer, Exception):
            raise answer
        self._idle.append(slot)
        if span:
            self._outcomes[span] = answer

    def _finish(self) -> None:
        """Count the generation's frames and episodes, and tell the algorithm."""
        shape, spans = (-1, self._rules.settings.episodes), sorted(self._outcomes)
        tasks = [[self._outcomes[span] for span in spans if span[0] == env.e] for env in self.envs]
        self._outcomes = {}
        self._losses.clear()
        for env, outcomes in zip(self.envs, tasks, strict=True):
            env.clock.frame += sum(outcome.frames for outcome in outcomes)
            self._log(env, join([outcome.episodes for outcome in outcomes]))
            self._scorer.evaluators[env.e].note_carried()
            if not self._told_of_cut and any(outcome.was_cut for outcome in outcomes):
                self._told_of_cut, max_t = True, self._rules.tasks[env.e].max_t
                log.warning("Scoring cut episodes of %s short at meta.eval_max_t, %d steps.", env.settings.name, max_t)
        returns = np.stack(
            [np.concatenate([outcome.returns for outcome in task]).reshape(shape) for task in tasks], axis=1
        )
        found = [join([outcome.findings for outcome in task]) for task in tasks]
        findings = {
            name: np.stack([of_task[name].reshape(*shape, *of_task[name].shape[1:]) for of_task in found], axis=1)
            for name in found[0]
        }
        self._algorithm.take_generation(returns, findings)
        for e, pool in self.pools.items():
            if e in self._drawn:
                pool.note_result(self._drawn[e], float(np.mean([outcome.points for outcome in tasks[e]])), weight=0.5)
            pool.grow(self.ticks if self._budget < sys.maxsize else self.envs[e].clock.frame)
        self.ticks += 1
        if self.after_tick:
            self.after_tick()

    def _log(self, env: Env, episodes: dict[str, np.ndarray]) -> None:
        bodies = episodes.pop("b")
        for group in (group for group in env.groups if group.a == self._rules.a):
            in_group = np.isin(bodies, group.slots)
            rows = {
                "row": np.searchsorted(group.slots, bodies[in_group]),
                "frame": np.full(in_group.sum(), env.clock.frame),
            }
            group.assembler.add_episodes({name: column[in_group] for name, column in episodes.items()} | rows)
