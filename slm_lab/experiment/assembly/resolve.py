"""Filling in the defaults that depend on the rest of the spec, or on the machine."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.agent.context import task_of
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.settings import AgentSettings
from slm_lab.agent.training.pace import OffPolicySettings
from slm_lab.compute.hardware import has_cpp_compiler
from slm_lab.env.findings import unrepeatable_text
from slm_lab.env.settings import SteppedSettings
from slm_lab.experiment.assembly.defaults import tune_agent
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.rollout.allowance import EVAL_MAX_T, fixed_limit
from slm_lab.space.goals import goal_parts
from slm_lab.space.group import Group
from slm_lab.spec.credentials import find_credentials, masked, named_strings
from slm_lab.spec.errors import Key, under
from slm_lab.workers.process import usable_cores

log = logging.getLogger(__name__)

LOG_POINTS, EVALUATIONS, MOST_EVALUATIONS = 100, 10, 20
EVAL_BUDGET = 0.5
MOST_THREADS = 4
# Measured with small nets: what running eagerly adds to a tick and to an update, and what a build costs, in seconds.
EAGER_TICK, EAGER_UPDATE, BUILD = 60e-6, 600e-6, 20.0
TRACED_SHARE = 0.6  # of that, which is still lost where steps run from a trace
_HIDDEN_SAVING = 2.5  # times cheaper is a build in the background
_LOST_IN_A_BUILD = 6.0  # the seconds that running uncompiled loses while one step is built


def resolve(spec: Spec, groups: Sequence[Group]) -> Spec:
    """A spec with nothing left to decide, so that it gives the same run wherever it is run again."""
    meta, max_frame = spec.meta, max(env.frame_budget for env in spec.env)
    agents, groups_of = [], _by_agent(groups)
    for a, agent in enumerate(spec.agent):
        of_agent = groups_of[a]
        tasks = {task_of(group, spec.env[group.e], agent): group.states for group in of_agent}
        with under("agent", a):
            if meta.defaults == "tuned":
                agent, choices = tune_agent(spec, of_agent, learner_rows(spec, of_agent))
                spec = spec.with_choices({("agent", a, *path.split(".")): choice for path, choice in choices.items()})
            agents.append(agent.resolved(list(tasks.values())))
    spec = spec.replace(agent=agents)
    batched = [(agents[group.a], 1 if agents[group.a].share_weights else len(group.slots)) for group in groups]
    heavy = any(agent.is_heavy(net, bodies) for agent, bodies in batched for net in (agent.net, agent.critic_net))
    generations = meta.eval_generations
    if (budgets := [env.max_generation for env in spec.env if env.max_generation]) and meta.eval_frequency == "auto":
        generations = generations or math.ceil(min(budgets) / EVALUATIONS)
    meta = meta.replace(
        log_frequency=meta.log_frequency or math.ceil(max_frame / LOG_POINTS),
        eval_frequency=None if generations else _eval_frequency(spec, max_frame),
        eval_generations=generations,
        eval_episodes=meta.eval_episodes,
        eval_budget=(eval_budget := _eval_budget(spec)),
        eval_max_t=meta.eval_max_t or _eval_max_t(spec, eval_budget),
        threads=meta.threads or min(MOST_THREADS if heavy else 1, usable_cores(), torch.get_num_threads()),
        compile=(compiles := _compiles(spec, groups)),
        compile_from=meta.compile_from or (_compile_from(spec, groups) if compiles else 0),
        trace=meta.compile is not False if meta.trace is None else meta.trace,
        overlap=meta.overlaps,
    )
    return spec.replace(meta=meta)


def _by_agent(groups: Sequence[Group]) -> dict[int, list[Group]]:
    groups_of = defaultdict(list)
    for group in groups:
        groups_of[group.a].append(group)
    return groups_of


def learner_rows(spec: Spec, groups: Sequence[Group]) -> int:
    """The most rows that one of an agent's learners acts for. These are all the agent's groups."""
    agent, rows = spec.agent[groups[0].a], Counter[Hashable]()
    for group in groups:
        rows[task_of(group, spec.env[group.e], agent)] += len(group.rows)
    return max(rows.values()) if agent.share_weights else max(group.copies for group in groups)


def announce(spec: Spec, groups: Sequence[Group], idle_env_keys: Iterable[tuple[Key, ...]]) -> None:
    """Say which of a resolved spec's keys will not do what they seem to."""
    idle = [
        *spec.idle_keys,
        *idle_env_keys,
        *([("search",)] if spec.search else []),
        *(("agent", a, key) for a, agent in enumerate(spec.agent) for key in agent.idle_keys()),
    ]
    if idle:
        log.warning("These keys have no effect here: %s.", ", ".join(map(spec.spell, idle)))
    for name, value in spec.first_params.items():
        advice = f"Pick another with --var {name}=VALUE, or run them all with the search mode"
        log.warning("Of spec_params, only the first %s runs: %s. %s.", name, value, advice)
    blocks = [env.model_dump() for env in spec.env]
    if credentials := find_credentials(blocks):
        for path in (path for path, text in named_strings(blocks) if masked(text, credentials) != text):
            advice = 'To keep it out of spec.json, write "${env:NAME}" and set that environment variable.'
            log.warning(
                "%s looks like a credential, and is masked in the report. %s", spec.spell(("env", *path)), advice
            )
    for a, of_agent in _by_agent(groups).items():
        algorithm, rows = spec.agent[a].algorithm, learner_rows(spec, of_agent)
        if isinstance(algorithm, OffPolicySettings) and algorithm.training_iter and rows > algorithm.training_frequency:
            log.warning(
                "With training_iter set, %s trains once a tick at most: every %d transitions, and not every %d. Leave "
                "that key out to keep the updates per frame.",
                *(spec.agent[a].name, rows, algorithm.training_frequency),
            )
        _hint_at_hindsight(spec.agent[a], of_agent)
    for env in spec.env:
        if isinstance(env, SteppedSettings) and not env.findings.repeatable:
            log.warning("%s", unrepeatable_text(env.name))
    for agent in spec.agent:
        if agent.frozen and agent.net and not agent.init_from:
            log.warning("%s is frozen, but has no init_from: it plays with untrained weights.", agent.name)


def _hint_at_hindsight(agent: AgentSettings, groups: Sequence[Group]) -> None:
    explores = agent.learns and not agent.offline and agent.memory
    with_goals = [group.env_name for group in groups if goal_parts(group.states)]
    if explores and with_goals and not MEMORIES.find(agent.memory_settings.name).relabels_goals:
        advice = 'an off-policy algorithm with "memory": {"name": "HindsightReplay"} learns them far sooner'
        log.warning("%s has goals. If its rewards are sparse, %s.", with_goals[0], advice)


def _eval_budget(spec: Spec) -> float | None:
    """An agent that learns offline has no frames of play to set its evaluations against."""
    if not isinstance(spec.meta.eval_budget, str):
        return spec.meta.eval_budget
    plays = not any(agent.offline for agent in spec.agent)
    stepped = any(isinstance(env, SteppedSettings) for env in spec.env)
    return EVAL_BUDGET if plays and stepped and "eval_episodes" not in spec.meta.model_fields_set else None


def _eval_max_t(spec: Spec, eval_budget: float | None) -> int | None:
    """None where it has to follow the budget and the length of training's episodes."""
    follows = eval_budget and spec.meta.stop_return is None  # a goal is one for whole episodes
    envs = [env.for_evaluation() for env in spec.env]
    limits = [(fixed_limit(env) or 0) if follows else (env.step_limit() or EVAL_MAX_T) for env in envs]
    return max(limits) if all(limits) else None


def _eval_frequency(spec: Spec, max_frame: int) -> int | None:
    frequency = spec.meta.eval_frequency
    if isinstance(frequency, str):
        return math.ceil(max_frame / EVALUATIONS)
    if frequency is None or "eval_episodes" in spec.meta.model_fields_set or max_frame <= frequency * MOST_EVALUATIONS:
        return frequency
    if not all(env.max_frame for env in spec.env):  # there is no telling how many there will be
        return frequency
    thinned = frequency * math.ceil(max_frame / (frequency * MOST_EVALUATIONS))
    log.warning(
        "Evaluating every %d frames, not every %d. Set meta.eval_episodes too to keep them all.", thinned, frequency
    )
    return thinned


def _compiles(spec: Spec, groups: Sequence[Group]) -> bool:
    sharing = max(spec.meta.max_session / 2, 1)  # seeds share one build, and two at least tend to run at once
    sharing *= _HIDDEN_SAVING if _hides_builds(spec) else 1
    wanted = repays_compiling(spec, groups, sharing) if spec.meta.compile == "auto" else spec.meta.compile
    if wanted and not has_cpp_compiler():
        log.warning("No C++ compiler was found, so nothing is compiled. With g++ a long run is faster.")
        return False
    return bool(wanted)


def _hides_builds(spec: Spec) -> bool:
    """Whether steps are built in the background. Several seeds share one build, and leave no core free for it."""
    plain = all(agent.share_weights for agent in spec.agent)
    return spec.meta.compile == "auto" and spec.meta.max_session == 1 and plain and spec.meta.compile_from != 0


def _compile_from(spec: Spec, groups: Sequence[Group]) -> int:
    """About the frame at which an update's build is done. Were it sooner, the run would wait."""
    lost = sum(_seconds_lost(spec, a, of_agent) for a, of_agent in _by_agent(groups).items() if spec.agent[a].net)
    if not (lost and _hides_builds(spec)):
        return 0
    frames = sum(env.frame_budget for env in spec.env)
    return int(float(f"{frames * _LOST_IN_A_BUILD * max(map(_build_size, spec.agent)) / lost:.2g}"))


def repays_compiling(spec: Spec, groups: Sequence[Group], sessions: float = 1) -> bool:
    """Whether this many sessions that share their compiled code would lose more without it."""
    learners = {a: of_agent for a, of_agent in _by_agent(groups).items() if spec.agent[a].net}
    kinds = {a: repr(spec.agent[a].replace(name=None, seats=None)) for a in learners}
    sizes = {
        (kinds[a], group.env_name): _build_size(spec.agent[a]) for a, of_agent in learners.items() for group in of_agent
    }
    builds = sum(sizes.values())
    return sessions * sum(_seconds_lost(spec, a, of_agent) for a, of_agent in learners.items()) > BUILD * builds


def _build_size(agent: AgentSettings) -> float:
    """How many ordinary builds its own is worth. Each step of a replayed sequence is compiled by itself."""
    if not (agent.memory and MEMORIES.find(agent.memory.name).keeps_sequences):
        return 1
    return max((getattr(agent.net, "seq_len", 0) + getattr(agent.memory, "burn_in", 0)) / 4, 1)


def _seconds_lost(spec: Spec, a: int, groups: Sequence[Group]) -> float:
    """The time that agent `a` would lose without compiling. It has these groups."""
    agent = spec.agent[a]
    ticks = [group.clock.max_frame / group.clock.copies for group in groups]
    transitions = sum(
        count * (1 if agent.offline else len(group.rows)) for count, group in zip(ticks, groups, strict=True)
    )
    rate = 0 if agent.frozen else agent.algorithm.updates_per_frame(learner_rows(spec, groups), agent.episodic) or 0
    rate /= 1 if agent.share_weights else min(max(len(group.slots) for group in groups), 8)  # they update together
    # A recurrent net runs once for each step of a sequence.
    passes = getattr(agent.net, "seq_len", 2) / 2 * ALGORITHMS.find(agent.algorithm.name).nets_in_an_update
    share = TRACED_SHARE if spec.meta.trace is not False else 1
    return share * (sum(ticks) * EAGER_TICK + transitions * rate * passes * EAGER_UPDATE)
