"""The driver of a session whose agent evolves. It advances a generation at a time."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import cast

from slm_lab.agent.evolution.base import Evolution
from slm_lab.env.base import ENV_KINDS, Env, EnvSettings
from slm_lab.env.registrations import WorkerRegistrations
from slm_lab.env.settings import SteppedSettings
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.session.drivers.ticks import Driver, league_places
from slm_lab.experiment.session.parts import SessionParts
from slm_lab.rollout.generations import Generations
from slm_lab.rollout.league import Pool
from slm_lab.rollout.saved_agent import pack_agent
from slm_lab.rollout.scoring import Scorer, ScoringRules, ScoringTask
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import derive_seed, seeded_globals
from slm_lab.spec.errors import Key, SpecError
from slm_lab.workers.executor import Executor, Processes
from slm_lab.workers.ray_extra import ray_cluster

_MOST_RAY_WORKERS = 256
_FOR_LEARNERS = {"normalize_obs": False, "normalize_reward": False, "clock_speed": 1}


class GenerationDriver(Driver):
    plays_elsewhere = True

    def __init__(self, session: SessionParts) -> None:
        super().__init__(session)
        self._a = a = _evolving_agent(session.spec)
        self._algorithm = algorithm = cast(Evolution, session.algorithms[a])
        tasks = [
            _task(env, a, session.meta.eval_max_t)._replace(lineups=session.rules[env.e].lineups)
            for env in session.envs
        ]
        others = {b: pack_agent(session.algorithms[b]) for task in tasks for b in task.seating.counts if b != a}
        self._rules = ScoringRules(
            a, algorithm.settings, algorithm.Controller, tasks, others, session.seed, session.meta.threads
        )
        self._stepping = {getattr(env, "stepping", "auto") for env in session.spec.env}
        self._on_ray = session.meta.executor == "ray" and not session.is_handed_out
        at_once = "workers" in self._stepping or self._on_ray
        with seeded_globals(derive_seed(session.seed, "build")):
            generations = Generations(session.aeb_space, session.agents, session.envs, self._rules, self._hire, at_once)
        session.loop = session.resources.enter_context(closing(generations))
        for _, e in league_places(session):
            env = session.envs[e].settings
            generations.pools[e] = Pool(algorithm, env.max_generation or env.frame_budget)
            session.leagues.append({"pool": generations.pools[e]})

    def start_leagues(self) -> None:
        """Its generations draw from the pools themselves."""

    @classmethod
    def suits(cls, spec: Spec) -> bool:
        return any(agent.evolves for agent in spec.agent)

    @classmethod
    def prepare(cls, spec: Spec) -> Spec:
        a, meta = _evolving_agent(spec), spec.meta
        name = spec.agent[a].algorithm.name
        for other, agent in enumerate(spec.agent):
            if other != a and agent.learns:
                problem = f"{name} plays whole generations, so no agent can learn beside it"
                raise SpecError(f"{problem}. Freeze this one, or run it alone and compare the runs.", "agent", other)
        for e, seating in enumerate(spec.seatings()):
            if a not in seating.counts:
                raise SpecError(f"{name} has no body here, and nothing else trains. Remove this environment.", "env", e)
            if (seating.counts[a] or 1) > 1 and not ENV_KINDS.find(spec.env[e].kind).has_seats:
                raise SpecError(f"{name}'s one body stands for its whole population. Remove this key.", "body", "num")
        # No step is run often enough to compile, and there are no frames of training to set evaluations against.
        meta = meta.replace(
            defaults="classic",
            log_frequency=meta.log_frequency or 1,
            eval_budget=None if meta.eval_budget == "auto" else meta.eval_budget,
            trace=meta.compile is not False if meta.trace is None else meta.trace,
            compile=False,
        )
        return spec.replace(meta=meta)

    @classmethod
    def idle_keys(cls, spec: Spec) -> Iterator[tuple[Key, ...]]:
        """Evolution sees the environment's own states and rewards."""
        for e, env in enumerate(spec.env):
            yield from (("env", e, key) for key, usual in _FOR_LEARNERS.items() if getattr(env, key) != usual)
            if env.reward_scale and not getattr(env, "is_standard_atari", bool)():
                yield "env", e, "reward_scale"

    def advance(self, until: Mapping[int, int]) -> None:
        """One tick, which is long, and may end a generation."""
        if not self.is_paused:
            self.session.loop.tick()

    def stepping(self, e: int) -> str:
        return "a generation at a time"

    def candidates(self, a: int) -> int | None:
        return self._algorithm.count_candidates() if a == self._a else None

    def _hire(self) -> Executor | None:
        spec, threads = self.session.spec, self._rules.threads
        factory = partial(Scorer, self._rules, WorkerRegistrations(spec.model_dump()).install)
        if "process" in self._stepping or any(map(_stays_here, spec.env)):
            return None
        if self._on_ray:
            return ray_cluster(factory, spec.meta.workers or _MOST_RAY_WORKERS, threads, spec.meta.ray_address)
        size = max(self.session.processes // threads, 2 if "workers" in self._stepping else 1)
        return Processes(factory, size) if size > 1 else None


def _evolving_agent(spec: Spec) -> int:
    return next(a for a, agent in enumerate(spec.agent) if agent.evolves)


def _stays_here(env: EnvSettings) -> bool:
    """With attributes that outlive an episode, a score would depend on which worker had played before."""
    if not isinstance(env, SteppedSettings):
        return env.exclusive
    asked = getattr(env, "stepping", None) == "workers"
    return env.exclusive or not env.findings.portable or (env.findings.carries and not asked)


def _task(env: Env, a: int, eval_max_t: int) -> ScoringTask:
    settings, at_once = env.settings, env.at_once
    if settings.num_envs > 1 and at_once == 1:
        raise SpecError("this environment plays one individual at a time. Remove this key.", "env", env.e, "num_envs")
    at_once = settings.num_envs if settings.num_envs > 1 else at_once
    seating = env.seating if ENV_KINDS.find(settings.kind).has_seats else Seating({a: at_once}, {a: None})
    if getattr(settings, "stepping", None) == "workers":  # which take whole chunks
        settings = settings.replace(stepping="auto")
    return ScoringTask(settings, seating, at_once, settings.step_limit() or eval_max_t)
