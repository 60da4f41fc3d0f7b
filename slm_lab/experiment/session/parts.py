"""Building a session's environments and agents from its spec."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

from slm_lab.agent.agent import Agent, build_algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context, task_of
from slm_lab.agent.settings import AgentSettings
from slm_lab.agent.training.pace import OffPolicySettings
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.device import DeviceCopy, release_graphs
from slm_lab.compute.hardware import device_name
from slm_lab.compute.threads import torch_settings
from slm_lab.dataset.fill import check_fit, fill
from slm_lab.env.base import ENV_KINDS, Env, EnvSettings, Purpose, Resumption
from slm_lab.env.probe import settled
from slm_lab.env.recorded.env import DatasetEnv, IdleEnv
from slm_lab.env.recorded.finding import find_recordings
from slm_lab.env.recorded.recording import Recording
from slm_lab.experiment.assembly.defaults import tune_envs
from slm_lab.experiment.assembly.games import resolve_games
from slm_lab.experiment.assembly.meta import MetaSettings
from slm_lab.experiment.assembly.resolve import resolve
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.session.caveats import Caveats
from slm_lab.experiment.session.stopwatch import Stopwatch
from slm_lab.rollout.allowance import Allowance, allowance_for
from slm_lab.rollout.baseline import BaselineRow, random_returns
from slm_lab.rollout.evaluation import Evaluator, Rules
from slm_lab.rollout.loop import Loop
from slm_lab.rollout.opponents import SavedOpponent, lineups_against, make_opponent, read_opponent
from slm_lab.rollout.saved_agent import scaled_as_learned, start_from
from slm_lab.rollout.video import has_display
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.rows import Columns
from slm_lab.space.seating import matches
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import SpecError, show, suggest, under
from slm_lab.storage.state import restore
from slm_lab.workers.executor import Executor
from slm_lab.workers.process import usable_cores
from slm_lab.workers.ray_extra import ray_cluster

# The saved agents that agents start from, by their index; the size of any dataset; and opponents' policies.
Starts = dict[str, dict[str, Any]]
_MOST_WAITING_PROCESSES = 64


class SessionParts:
    """All that a session holds, but for its driver.

    With `idle_envs`, the session's own environments only lend their spaces and clocks, and others play. One that
    `is_sketch` is built only to be looked at, and never plays.
    """

    saved = ("clocks", "aeb_space", "agents", "loop", "compiler", "leagues")  # in this order: agents read the clocks

    def __init__(
        self,
        spec: Spec,
        index: int = 0,
        dev: bool = False,
        processes: int | None = None,
        starts: Starts | None = None,
        idle_envs: bool = False,
        is_sketch: bool = False,
    ) -> None:
        self._is_sketch = is_sketch
        self.index, self.dev, self.seed = index, dev, session_seed(spec, index)
        self.is_handed_out = processes is not None  # by a trial, which decides where work runs
        self.processes = processes or spec.meta.workers or usable_cores()
        self._waiting_processes = spec.meta.workers or _MOST_WAITING_PROCESSES
        self.envs: list[Env] = []
        self.best: dict[str, float] | None = None  # the score and the frame of the policy that is kept as the best
        self.caveats, self.resources = Caveats(), ExitStack()
        self.resources.callback(release_graphs)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            with seeded_globals(derive_seed(self.seed, "build")):
                saved_agents = _saved_agents(spec, starts)
                spec = tune_envs(with_settled_envs(spec, saved_agents), saved_agents)
                self._build_envs(spec, idle_envs)
            self.spec = resolve(spec, self.aeb_space.groups)
            self.meta = cast(Any, self.spec.meta)  # no value in it is left open now
            self.compiler = Compiler(self.meta.compile, self.meta.trace, self.meta.compile_from, lambda: self.frame)
            self.resources.callback(self.compiler.close)
            self.watch = Stopwatch(self.compiler)
            self.starts = read_starts(self.spec) if starts is None else with_opponents(self.spec, starts)
            with self.computing():
                self.agents = [self._build_agent(a) for a in range(len(spec.agent))]
            self.algorithms = [agent.algorithm for agent in self.agents]
            learning = {a for a, agent in enumerate(spec.agent) if agent.learns}
            self.contestants = learning or set(range(len(spec.agent)))  # the agents by which the session is judged
            self.leagues: list[Any] = []  # which the driver starts
            self.rules = [self._rules_of(env) for env in self.envs]
            if self.meta.eval_against and not any(rules.lineups for rules in self.rules):
                raise SpecError("needs a PettingZoo game with a fixed set of seats", "meta", "eval_against")
            self.loop = Loop(self.aeb_space, self.agents, self.envs)
            self.evaluators = [self.evaluator(env.e, self.meta.eval_episodes) for env in self.envs]
            for env in (env for env in self.envs if env.settings.eval and not self.is_handed_out):
                with under("env", env.e, "eval"), seeded_globals(0):
                    self._check_held_out(env)
            on_failure.pop_all()

    def begin(self) -> None:
        """Fill the memories that have a dataset, and start the first episodes."""
        for a, algorithm in enumerate(self.algorithms):
            if recordings := self._find_recordings(a):
                check_fit(algorithm, recordings)
                fill(cast(Any, algorithm), recordings)
        self.loop.reset(self.seed)

    def go_back_to(self, state: dict[str, Any]) -> list[Resumption]:
        """In place of `begin`, take a checkpoint's state. Returns how each environment has come back."""
        with self.aeb_space.adding_as_in(state["session"]["aeb_space"]):
            outcomes = [env.set_state(saved) for env, saved in zip(self.envs, state["envs"], strict=True)]
        restore(self, state["session"])
        return outcomes

    def restart(self, env: Env) -> None:
        """End an environment's open episodes, and start new ones."""
        self.loop.restart(env, derive_seed(self.seed, "restart", env.e, env.clock.frame))

    def running_envs(self) -> list[int]:
        return [env.e for env in self.envs if not self.loop.spent(env.e)]

    def close(self) -> None:
        """Close the environments. `run` does so itself."""
        self.resources.close()

    @property
    def frame(self) -> int:
        """Of all its environments together."""
        return sum(clock.frame for clock in self.clocks)

    @property
    def device(self) -> str:
        """The name of the GPU that any of its agents trains on, or "CPU"."""
        return next((device_name(copy.device) for copy in self.device_copies if copy), "CPU")

    @property
    def device_copies(self) -> list[DeviceCopy | None]:
        """For each agent, the GPU's copy of its tensors."""
        return [
            algorithm.trainer.steps.device_copy if isinstance(algorithm, Learner) else None
            for algorithm in self.algorithms
        ]

    def weights(self) -> Columns:
        """All that the agents have learned."""
        return {
            f"{a}.{name}": array
            for a, algorithm in enumerate(self.algorithms)
            for name, array in algorithm.weights().items()
        }

    def evaluator(self, e: int, episodes: int, render_mode: str | None = None) -> Evaluator:
        env, purpose = self.envs[e], replace(self.evaluation_purpose(e), render_mode=render_mode)
        settings, rules = env.settings.for_evaluation(), self.rules[e]
        evaluator = Evaluator(self.algorithms, settings, e, env.seating, purpose, episodes, self.allowance(e), rules)
        return self.resources.enter_context(closing(evaluator))

    def random_returns(self, e: int) -> list[BaselineRow]:
        return random_returns(self.envs[e], self.evaluation_purpose(e), self.allowance(e), self.rules[e])

    def _rules_of(self, env: Env) -> Rules:
        rules = evaluation_rules(self.spec, env.e, self.starts)
        opponents = {opponent for lineup in rules.lineups for opponent in lineup.values()}
        with under("meta", "eval_against"):
            for saved in (opponent for opponent in opponents if isinstance(opponent, SavedOpponent)):
                for group in env.groups:
                    saved.require_fit(group)
        return rules

    def allowance(self, e: int, last: bool = False) -> Allowance:
        """What an evaluation of one environment may play now. The `last` is that at the end of the run."""
        env, meta = self.envs[e], self.meta
        if meta.eval_budget is None:
            return Allowance(meta.eval_max_t)
        longest = max(log.longest_episode() for log in self.aeb_space.logs_in[e])
        if ENV_KINDS.find(env.settings.kind).has_seats:  # where they take turns, a game has all seats' steps
            longest *= sum(len(group.slots) for group in env.groups)
        share = meta.eval_budget * (meta.eval_frequency or env.clock.max_frame)
        allowance = allowance_for(env.settings.for_evaluation(), share, meta.eval_max_t, longest, last)
        return Allowance(allowance.max_t) if last and meta.final_eval_episodes else allowance

    def evaluation_purpose(self, e: int) -> Purpose:
        trainer = None if self.envs[e].settings.eval else self.envs[e]
        purpose = Purpose(1, derive_seed(self.seed, "build", "eval", e), True, self.processes, trainer=trainer)
        return replace(purpose, waiting_processes=self._waiting_processes)

    def computing(self) -> AbstractContextManager[None]:
        return torch_settings(self.meta.threads, self.meta.deterministic)

    def _build_envs(self, spec: Spec, idle: bool) -> None:
        """A session that is alone has the spec's Ray cluster to step its copies on."""
        on_ray = spec.meta.executor == "ray" and spec.meta.max_session == 1 and not (self.is_handed_out or idle)
        hire = partial(_hire_on_ray, spec.meta) if on_ray else None
        for e, (settings, seating) in enumerate(zip(spec.env, spec.seatings(), strict=True)):
            seed, shown = derive_seed(self.seed, "build", e), "human" if self.dev and has_display() else None
            centralized = frozenset(a for a in seating.counts if spec.agent[a].centralized)
            copies, shown = (1, None) if idle else (settings.num_envs, shown)
            purpose = Purpose(copies, seed, False, self.processes, shown, self.dev, centralized)
            overlapped = spec.meta.overlaps and any(_trains_from_replay(spec.agent[a]) for a in seating.counts)
            purpose = replace(purpose, waiting_processes=self._waiting_processes, hire=hire, overlapped=overlapped)
            with under("env", e):
                env = ENV_KINDS.find(settings.kind)(settings, e, seating, purpose)
            self.envs.append(self.resources.enter_context(closing(env)))
            offline = [spec.agent[a].offline for a in seating.counts]
            if not all(offline) and (any(offline) or isinstance(env, IdleEnv)):
                problem = "BehaviorCloning and IQL never play while they train, and other agents must"
                raise SpecError(f"{problem}. Give those a live environment of their own.", "env", e)
            if (all(offline) or idle) and not isinstance(env, IdleEnv):
                self.envs[-1] = IdleEnv.of(env)
        self.clocks = [env.clock for env in self.envs]
        self.aeb_space = AEBSpace([group for env in self.envs for group in env.groups])

    def _check_held_out(self, env: Env) -> None:
        """Its agents must be able to play it, which would otherwise show only at the first evaluation."""
        settings = env.settings.for_evaluation()
        with closing(ENV_KINDS.find(settings.kind)(settings, env.e, env.seating, Purpose(1, 0, True))) as held_out:
            for group in held_out.groups:
                agent, known = self.spec.agent[group.a], [other for other in env.groups if other.a == group.a]
                if known and task_of(group, settings, agent) not in [
                    task_of(other, settings, agent) for other in known
                ]:
                    has, had = (f"{shown.states.space} and {shown.actions.space}" for shown in (group, known[0]))
                    raise SpecError(f"has the spaces {has}, but training has {had}. They must agree, masks included.")

    def _build_agent(self, a: int) -> Agent:
        agent, start = self.spec.agent[a], self.starts.get(str(a))
        homes = [env for env in self.envs if a in env.seating.counts]
        groups = list(self.aeb_space.groups_of(a))
        envs = {env.e: env.settings for env in homes}
        with under("agent", a):
            if not any(env.open_seats for env in homes):
                _check_patterns(agent.seats or (), [seat for group in groups for seat in group.seats])
            if start and agent.net:
                envs = _scaled_as_saved(envs, start, agent.frozen)
            timed, clocks = agent.timed(sum(env.clock.max_frame for env in homes)), [env.clock for env in homes]
            # Once the memory is filled, only the count is needed: a resumed run does not open the dataset.
            with under("memory", "dataset"):
                recordings = [] if f"{a}.dataset" in self.starts else self._find_recordings(a)
            if recordings:
                self.starts[f"{a}.dataset"] = {"steps": sum(recording.steps for recording in recordings)}
            recorded = self.starts.get(f"{a}.dataset", {}).get("steps", 0)
            context = Context(timed, agent, groups, envs, clocks, self.seed, self.compiler, recorded=recorded)
            context = replace(context, format=self.meta.format, overlaps=self.meta.overlaps, is_sketch=self._is_sketch)
            with seeded_globals(derive_seed(self.seed, "weights", a)):
                algorithm = build_algorithm(context)
            if recordings:
                with under("memory", "dataset"):
                    check_fit(algorithm, recordings)
            if start is not None:
                with under("init_from"):
                    start_from(algorithm, start)
                    if "population" in start:
                        algorithm.take_population(**start["population"])
        return Agent(
            algorithm, a, self.aeb_space, stream(self.seed, "act", a), agent.frozen, self.meta.eval_policy == "sample"
        )

    def _find_recordings(self, a: int) -> list[Recording]:
        """An offline agent with no dataset of its own takes that of its environment."""
        agent, homes = self.spec.agent[a], (env for env in self.envs if a in env.seating.counts)
        names = getattr(agent.memory, "dataset", None) or [
            env.settings.name for env in homes if isinstance(env, DatasetEnv)
        ]
        if agent.offline and not names:
            raise SpecError(f"{agent.algorithm.name} learns from recordings, so it needs this key")
        return find_recordings(names) if names and not agent.frozen else []


def _trains_from_replay(agent: AgentSettings) -> bool:
    return agent.learns and agent.share_weights and isinstance(agent.algorithm, OffPolicySettings)


def _hire_on_ray(meta: MetaSettings, factory: Callable[[], Any], most: int, cpus: float) -> Executor:
    return ray_cluster(factory, min(most, meta.workers or most), cpus, meta.ray_address)


def with_seed(spec: Spec) -> Spec:
    return spec if spec.meta.seed is not None else spec.replace(meta=spec.meta.replace(seed=secrets.randbelow(2**31)))


def with_settled_envs(spec: Spec, saved_agents: dict[int, dict[str, Any]]) -> Spec:
    """The spec after trying its environments. Where saved agents play, bytes are scaled as those learned them."""
    envs = []
    for e, (settings, seating) in enumerate(zip(spec.env, spec.seatings(), strict=True)):
        with under("env", e):
            playing = [saved for a, saved in saved_agents.items() if a in seating.counts]
            envs.append(settled(scaled_as_learned(settings, playing)))
    return resolve_games(spec.replace(env=envs), saved_agents)


def evaluation_rules(spec: Spec, e: int, starts: Starts) -> Rules:
    """For a spec with settled environments. `starts` has the opponents' policies."""
    meta, survey, lineups = spec.meta, spec.env[e].survey, []
    samples = meta.eval_policy == "sample"
    if meta.eval_against and survey.seats:
        with under("meta", "eval_against"):
            opponents = [make_opponent(name, starts.get(f"against.{name}"), samples) for name in meta.eval_against]
        for index, opponent in enumerate(opponents):  # two runs may have folders of one name
            opponent.name += f"_{index}" * (opponent.name in [other.name for other in opponents[:index]])
        owners = zip(survey.seats, spec.seatings()[e].assign(survey.seats), strict=True)
        learning = [seat for seat, a in owners if spec.agent[a].learns]
        lineups = lineups_against(opponents, survey.sides, learning or survey.seats)
    return Rules(samples, lineups, drops_repeats=meta.format > 1)


def with_opponents(spec: Spec, starts: Starts, trust: bool = False) -> Starts:
    """With the policy of each opponent that is a run. One that `starts` has already is not read again."""
    names = [] if spec.meta.eval_against == "auto" else spec.meta.eval_against
    with under("meta", "eval_against"):
        missing = {name: read_opponent(name, trust) for name in names if f"against.{name}" not in starts}
    return starts | {f"against.{name}": policy for name, policy in missing.items() if policy}


def _saved_agents(spec: Spec, starts: Starts | None) -> dict[int, dict[str, Any]]:
    """What each agent with an `init_from` starts from."""
    found = {}
    for a, agent in enumerate(spec.agent):
        with under("agent", a, "init_from"):
            if saved := agent.init_from and (agent.init_from.saved_agent(a) if starts is None else starts.get(str(a))):
                found[a] = saved
    return found


def session_seed(spec: Spec, index: int) -> int:
    assert spec.meta.seed is not None
    return derive_seed(spec.meta.seed, "session", index) if index else spec.meta.seed


def read_starts(spec: Spec) -> Starts:
    starts = with_opponents(spec, {})
    for a, agent in enumerate(spec.agent):
        if agent.init_from:
            with under("agent", a, "init_from"):
                starts[str(a)] = agent.init_from.read(agent, a)
    return starts


def _check_patterns(patterns: Sequence[str], seats: list[str]) -> None:
    for index, pattern in enumerate(patterns):
        if not seats:
            raise SpecError("none of this agent's environments has seats. Remove this key.", "seats")
        if not any(matches(seat, pattern) for seat in seats):
            raise SpecError(f"{show(pattern)} matches no seat. {suggest(pattern, seats)}", "seats", index)


def _scaled_as_saved(envs: dict[int, EnvSettings], start: dict[str, Any], frozen: bool) -> dict[int, EnvSettings]:
    """Saved weights expect states scaled as they were then. A frozen agent gets that, whatever the others get."""
    saved = [packed["normalize_obs"] for packed in start["groups"]]
    if {env.normalize_obs for env in envs.values()} <= set(saved):
        return envs
    if not frozen and not (saved[0] and all(env.normalize_obs for env in envs.values())):
        raise SpecError(f"that run had normalize_obs {show(saved[0])}. Set the same here.", "init_from")
    return {e: env.replace(normalize_obs=saved[0]) for e, env in envs.items()}
