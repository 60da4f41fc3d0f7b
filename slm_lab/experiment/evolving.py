"""What a session needs where its agent evolves: a spec that can, and the population evaluator."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from slm_lab.env.base import ENV_KINDS
from slm_lab.env.registrations import WorkerRegistrations
from slm_lab.env.settings import SteppedSettings
from slm_lab.experiment.spec import Spec
from slm_lab.rollout.generations import Generations
from slm_lab.rollout.saved_agent import pack_agent
from slm_lab.rollout.scoring import Rules, Scorer, Task
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import Key, SpecError
from slm_lab.workers.executor import Executor, Processes, ray_cluster

if TYPE_CHECKING:
    from slm_lab.experiment.session import Session

_MOST_RAY_WORKERS = 256
_FOR_LEARNERS = {"normalize_obs": False, "normalize_reward": False, "clock_speed": 1}


def evolver(spec: Spec) -> int | None:
    """The agent that evolves, if one does."""
    return next((a for a, agent in enumerate(spec.agent) if agent.evolves), None)


def check_evolution(spec: Spec) -> None:
    """Refuse generations without an agent that evolves, and such an agent beside one that learns step by step."""
    a = evolver(spec)
    if a is None:
        counted: list[tuple[Key, ...]] = [
            ("env", e, "max_generation") for e, env in enumerate(spec.env) if env.max_generation
        ]
        for path in counted + [("meta", "eval_generations")] * bool(spec.meta.eval_generations):
            raise SpecError("only TPG and NES have generations, and no agent here evolves. Count frames.", *path)
        return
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


def idle_env_keys(spec: Spec) -> Iterator[tuple[Key, ...]]:
    """Evolution sees the environment's own states and rewards."""
    for e, env in enumerate(spec.env if evolver(spec) is not None else ()):
        yield from (("env", e, key) for key, usual in _FOR_LEARNERS.items() if getattr(env, key) != usual)
        if env.reward_scale and not getattr(env, "is_standard_atari", bool)():
            yield "env", e, "reward_scale"


def generations(session: "Session", processes: int, on_ray: bool) -> Generations:
    """With `on_ray`, the spec's Ray cluster is free to score individuals."""
    spec, a = session.spec, evolver(session.spec)
    assert a is not None
    tasks = [_task(env, a, session.meta.eval_max_t) for env in session.envs]
    algorithm: Any = session.algorithms[a]
    others = {b: pack_agent(session.algorithms[b]) for task in tasks for b in task.seating.counts if b != a}
    rules = Rules(a, algorithm.settings, algorithm.Controller, tasks, others, session.seed, session.meta.threads)
    stepping = {getattr(env, "stepping", "auto") for env in spec.env}

    def hire() -> Executor | None:
        meta, factory = session.spec.meta, partial(Scorer, rules, WorkerRegistrations(spec.model_dump()).install)
        if "process" in stepping or any(map(_stays_here, spec.env)):
            return None
        if on_ray and meta.executor == "ray":
            return ray_cluster(factory, meta.workers or _MOST_RAY_WORKERS, rules.threads, meta.ray_address)
        size = max(processes // rules.threads, 2 if "workers" in stepping else 1)
        return Processes(factory, size) if size > 1 else None

    at_once = "workers" in stepping or (on_ray and spec.meta.executor == "ray")
    return Generations(session.aeb_space, session.agents, session.envs, rules, hire, at_once)


def _stays_here(env: Any) -> bool:
    """With attributes that outlive an episode, a score would depend on which worker had played before."""
    if not isinstance(env, SteppedSettings):
        return env.exclusive
    asked = getattr(env, "stepping", None) == "workers"
    return env.exclusive or not env.findings.portable or (env.findings.carries and not asked)


def _task(env: Any, a: int, eval_max_t: int) -> Task:
    settings, at_once = env.settings, env.at_once
    if settings.num_envs > 1 and at_once == 1:
        raise SpecError("this environment plays one individual at a time. Remove this key.", "env", env.e, "num_envs")
    at_once = settings.num_envs if settings.num_envs > 1 else at_once
    seating = env.seating if ENV_KINDS.find(settings.kind).has_seats else Seating({a: at_once}, {a: None})
    if getattr(settings, "stepping", None) == "workers":  # which take whole chunks
        settings = settings.replace(stepping="auto")
    return Task(settings, seating, at_once, settings.step_limit() or eval_max_t)
