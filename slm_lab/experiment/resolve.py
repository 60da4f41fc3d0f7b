"""Filling in the defaults that depend on the rest of the spec, or on the machine."""

import logging
import math
import secrets
from collections import Counter

from slm_lab.compute.compiler import has_cpp_compiler
from slm_lab.experiment.spec import Spec
from slm_lab.spec.errors import under
from slm_lab.workers.process import usable_cores

log = logging.getLogger(__name__)

LOG_POINTS, EVALUATIONS, MOST_EVALUATIONS = 100, 10, 20
EVAL_MAX_T = 10_000
# Measured with small nets: what running eagerly adds to a tick and to an update, and what a build costs, in seconds.
EAGER_TICK, EAGER_UPDATE, BUILD = 60e-6, 600e-6, 20.0


def resolve(spec: Spec) -> Spec:
    """A spec with nothing left to decide, so that it gives the same run wherever it is run again."""
    meta, bodies, max_frame = spec.meta, spec.bodies(), max(env.max_frame for env in spec.env)
    limits = []
    for e, env in enumerate(spec.env):
        with under("env", e):
            limits.append(env.step_limit() or EVAL_MAX_T)
    seats = Counter((a, e) for a, e, _ in bodies)
    agents = [
        agent.resolved(sum(env.max_frame for e, env in enumerate(spec.env) if (a, e) in seats))
        for a, agent in enumerate(spec.agent)
    ]
    useful_threads = max((agent.net.useful_threads() for agent in agents if agent.net), default=1)
    meta = meta.replace(
        seed=secrets.randbelow(2**31) if meta.seed is None else meta.seed,
        log_frequency=meta.log_frequency or math.ceil(max_frame / LOG_POINTS),
        eval_frequency=_eval_frequency(spec, max_frame),
        eval_episodes=meta.eval_episodes,
        eval_max_t=meta.eval_max_t or max(limits),
        threads=meta.threads or min(useful_threads, usable_cores()),
        compile=_compiles(spec, seats),
    )
    return spec.replace(agent=agents, meta=meta)


def announce(spec: Spec) -> None:
    """Say which of a resolved spec's keys will not do what they seem to."""
    for a, agent in enumerate(spec.agent):
        prefix = "agent" if len(spec.agent) == 1 else f"agent.{a}"
        if idle := [f"{prefix}.{key}" for key in agent.idle_keys()]:
            log.warning("With %s, these keys have no effect: %s.", agent.algorithm.name, ", ".join(idle))
        if agent.net and agent.net.gpu is True:
            log.warning("%s.net.gpu is true, but the nets run on the CPU.", prefix)


def _eval_frequency(spec: Spec, max_frame: int) -> int | None:
    frequency = spec.meta.eval_frequency
    if isinstance(frequency, str):
        return math.ceil(max_frame / EVALUATIONS)
    if frequency is None or "eval_episodes" in spec.meta.model_fields_set or max_frame <= frequency * MOST_EVALUATIONS:
        return frequency
    thinned = frequency * math.ceil(max_frame / (frequency * MOST_EVALUATIONS))
    log.warning(
        "Evaluating every %d frames, not every %d. Set meta.eval_episodes too to keep them all.", thinned, frequency
    )
    return thinned


def _compiles(spec: Spec, seats: Counter[tuple[int, int]]) -> bool:
    wanted = spec.meta.compile
    if wanted == "auto":
        learners = [a for a, agent in enumerate(spec.agent) if agent.net]
        saving = sum(_eager_seconds(spec, a, seats) for a in learners) * spec.meta.max_session
        wanted = saving > BUILD * len(learners)
    if wanted and not has_cpp_compiler():
        log.warning("No C++ compiler was found, so the lab runs eagerly. With g++ it is several times faster.")
        return False
    return bool(wanted)


def _eager_seconds(spec: Spec, a: int, seats: Counter[tuple[int, int]]) -> float:
    """The time that agent `a` would lose by running eagerly."""
    ticks = transitions = rows = 0.0
    for e, env in enumerate(spec.env):
        if own := seats[a, e]:
            everyone = sum(count for (_, seat), count in seats.items() if seat == e)
            ticks += env.max_frame / (everyone * env.num_envs)
            transitions += env.max_frame * own / everyone
            rows += own * env.num_envs
    return ticks * EAGER_TICK + transitions * spec.agent[a].algorithm.updates_per_frame(int(rows)) * EAGER_UPDATE
