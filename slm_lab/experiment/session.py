"""A session: one seed of one spec."""

import math
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from slm_lab.agent.agent import Agent, build_algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.context import Context
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.device import DeviceCopy, release_graphs
from slm_lab.compute.hardware import device_name
from slm_lab.compute.threads import torch_settings
from slm_lab.dataset.fill import check_fit, fill
from slm_lab.env.base import ENV_KINDS, Env, Purpose, Resumption
from slm_lab.env.habitat import SCORE, Habitat
from slm_lab.env.probe import settled
from slm_lab.env.recorded.env import DatasetEnv, Standstill
from slm_lab.env.recorded.finding import find_recordings
from slm_lab.env.recorded.recording import Recording
from slm_lab.experiment.caveats import Caveats
from slm_lab.experiment.defaults import tune_envs
from slm_lab.experiment.diagnosis import Diagnoses
from slm_lab.experiment.evolving import check_evolution, evolver, generations
from slm_lab.experiment.habitats import for_habitat
from slm_lab.experiment.meta import MetaSettings
from slm_lab.experiment.resolve import announce, resolve
from slm_lab.experiment.spec import Spec, require_spec
from slm_lab.experiment.stopwatch import Stopwatch
from slm_lab.rollout.allowance import Allowance, allowance_for
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.rollout.loop import Loop
from slm_lab.rollout.saved_agent import scaled_as_learned, start_from, weights_sha256
from slm_lab.rollout.video import has_display
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.layout import AEB
from slm_lab.space.rows import Columns
from slm_lab.space.seating import matches
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import RunError, SpecError, show, suggest, under
from slm_lab.storage.state import restore
from slm_lab.workers.executor import Executor, ray_cluster
from slm_lab.workers.process import usable_cores
from slm_lab.workers.warned import show_warnings_once

if TYPE_CHECKING:
    import pandas as pd

# The saved agents that agents start from, by their index; and the size of any dataset.
Starts = dict[str, dict[str, Any]]
_MOST_WAITING_PROCESSES = 64
_FOR_DEV = {"compile": False, "trace": False, "max_session": 1, "executor": "local"}


class Session:
    """Builds the environments and agents at once, so that a mistake shows before anything is written.

    `index` is its number within a trial. A `dev` session runs eagerly and shows what it does. `processes` is the most
    that may step its environments. `starts` stands in for reading the runs that `init_from` names.
    """

    saved = ("clocks", "aeb_space", "agents", "loop", "compiler")  # in this order: agents read the clocks

    def __init__(
        self,
        spec: Spec,
        out: str | Path | None = None,
        *,
        index: int = 0,
        dev: bool = False,
        processes: int | None = None,
        starts: Starts | None = None,
    ) -> None:
        require_spec(spec)
        show_warnings_once()
        self.out, self.index, self.dev = out, index, dev
        self.envs: list[Env] = []
        self.has_run = self.ran_elsewhere = False
        self.caveats, self.diagnoses = Caveats(), Diagnoses(self)
        self._resources = ExitStack()
        self._resources.callback(release_graphs)
        with spec.explaining(), ExitStack() as on_failure:
            on_failure.callback(self.close)
            spec = with_seed(spec.replace(meta=spec.meta.replace(**_FOR_DEV if dev else {})))
            spec = for_habitat(spec)
            check_evolution(spec)
            self.evolving = evolver(spec) is not None
            self.seed = session_seed(spec, index)
            self._processes = processes or spec.meta.workers or usable_cores()
            self._waiting_processes = spec.meta.workers or _MOST_WAITING_PROCESSES
            with seeded_globals(derive_seed(self.seed, "build")):
                saved_agents = _saved_agents(spec, starts)
                spec = tune_envs(with_settled_envs(spec, saved_agents), saved_agents)
                self._build_envs(spec, is_alone=processes is None and spec.meta.max_session == 1)
            self.habitat = next((env for env in self.envs if isinstance(env, Habitat)), None)
            self.spec = resolve(spec, self.aeb_space.groups)
            self.meta = cast(Any, self.spec.meta)  # no value in it is left open now
            self.compiler = Compiler(self.meta.compile, self.meta.trace, self.meta.compile_from, lambda: self.frame)
            self._resources.callback(self.compiler.close)
            self.watch = Stopwatch(self.compiler)
            self.starts = read_starts(self.spec) if starts is None else dict(starts)
            with self.computing():
                self.agents = [self._build_agent(a) for a in range(len(spec.agent))]
            self.algorithms = [agent.algorithm for agent in self.agents]
            learning = {a for a, own in enumerate(spec.agent) if own.learns}
            self.contestants = learning or set(range(len(spec.agent)))  # the agents by which the session is judged
            self.loop = Loop(self.aeb_space, self.agents, self.envs)
            if self.evolving:
                with seeded_globals(derive_seed(self.seed, "build")):
                    evaluator = generations(self, self._processes, on_ray=processes is None)
                self.loop = self._resources.enter_context(closing(evaluator))
            self.evaluators = [self.evaluator(env.e, self.meta.eval_episodes) for env in self.envs]
            on_failure.pop_all()
        if processes is None:  # and not again for each session that a trial hands out
            announce(self.spec, self.aeb_space.groups)

    def run(self) -> dict[str, Any]:
        """Train, and return the run's summary."""
        from slm_lab.experiment.trial import Trial  # a session that runs by itself is a trial of one

        if self.has_run:
            raise RunError("this session has already run. Make a new one.")
        self.spec = self.spec.replace(meta=self.meta.replace(max_session=1, executor="local"))
        trial = Trial(self, self.out)
        try:
            return trial.run()
        finally:
            self.out = trial.out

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

    def close(self) -> None:
        """Close the environments. `run` does so itself."""
        self._resources.close()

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
        return {f"{a}.{name}": array for a, own in enumerate(self.algorithms) for name, array in own.weights().items()}

    def summarize(self) -> dict[str, Any]:
        """This session's entry in `summary.json`."""
        bodies: list[dict[str, Any]] = [
            {
                "aeb": list(body.aeb),
                "episodes": body.latest("eval", "episodes") or 0,
                "eval_return": body.latest("eval", "total_reward"),
            }
            | ({"seat": body.seat} if body.seat else {})
            for body in self.aeb_space.bodies
        ]
        returns = [own["eval_return"] for own in bodies if own["aeb"][0] in self.contestants and own["episodes"]]
        figures: dict[str, Any] = {"score": sum(returns) / len(returns) if returns else None}
        if self.habitat:  # as elsewhere, a higher `score` is better
            figures = self.habitat.figures()
            figures["score"] = None if figures[SCORE] is None else -figures[SCORE]
            for body, score in zip(bodies, self.habitat.occupants()[SCORE].tolist(), strict=True):
                body[SCORE] = None if math.isnan(score) else score
        return {
            "session": self.index,
            "seed": self.seed,
            "frames": self.frame,
            "updates": sum(algorithm.updates for algorithm in self.algorithms),
            "train_seconds": round(self.watch.training, 4),
            "compile_seconds": round(self.compiler.seconds, 2),
            "compiled": sorted(self.compiler.compiled_steps),
            "threads": self.meta.threads,
            "device": self.device,
            "weights_sha256": weights_sha256([algorithm.weights() for algorithm in self.algorithms]),
            **figures,
            "caveats": dict(self.caveats.texts),
            "diagnoses": self.diagnoses.texts,
            "bodies": bodies,
        }

    def evaluator(self, e: int, episodes: int, render_mode: str | None = None) -> Evaluator:
        env, purpose = self.envs[e], replace(self.evaluation_purpose(e), render_mode=render_mode)
        evaluator = Evaluator(self.algorithms, env.settings, e, env.seating, purpose, episodes, self.allowance(e))
        return self._resources.enter_context(closing(evaluator))

    def allowance(self, e: int, last: bool = False) -> Allowance:
        """What an evaluation of one environment may play now. The `last` is that at the end of the run."""
        env, meta = self.envs[e], self.meta
        if meta.eval_budget is None:
            return Allowance(meta.eval_max_t)
        longest = max(log.longest_episode() for log in self.aeb_space.logs if log.group.e == e)
        if ENV_KINDS.find(env.settings.kind).has_seats:  # where they take turns, a game has all seats' steps
            longest *= sum(len(group.slots) for group in env.groups)
        share = meta.eval_budget * (meta.eval_frequency or env.clock.max_frame)
        allowance = allowance_for(env.settings, share, meta.eval_max_t, longest, last)
        return Allowance(allowance.max_t) if last and meta.final_eval_episodes else allowance

    def evaluation_purpose(self, e: int) -> Purpose:
        purpose = Purpose(1, derive_seed(self.seed, "build", "eval", e), True, self._processes, trainer=self.envs[e])
        return replace(purpose, waiting_processes=self._waiting_processes)

    def computing(self) -> AbstractContextManager[None]:
        return torch_settings(self.meta.threads, self.meta.deterministic)

    def _build_envs(self, spec: Spec, is_alone: bool) -> None:
        """A session that `is_alone` has the spec's Ray cluster to step its copies on."""
        on_ray = is_alone and spec.meta.executor == "ray" and not self.evolving
        hire = partial(_hire_on_ray, spec.meta) if on_ray else None
        for e, (settings, seating) in enumerate(zip(spec.env, spec.seatings(), strict=True)):
            seed, shown = derive_seed(self.seed, "build", e), "human" if self.dev and has_display() else None
            centralized = frozenset(a for a in seating.counts if spec.agent[a].centralized)
            copies, shown = (1, None) if self.evolving else (settings.num_envs, shown)
            purpose = Purpose(copies, seed, False, self._processes, shown, self.dev, centralized)
            purpose = replace(purpose, waiting_processes=self._waiting_processes, hire=hire)
            with under("env", e):
                env = ENV_KINDS.find(settings.kind)(settings, e, seating, purpose)
            self.envs.append(self._resources.enter_context(closing(env)))
            offline = [spec.agent[a].offline for a in seating.counts]
            if not all(offline) and (any(offline) or isinstance(env, Standstill)):
                problem = "BehaviorCloning and IQL never play while they train, and other agents must"
                raise SpecError(f"{problem}. Give those a live environment of their own.", "env", e)
            if (all(offline) or self.evolving) and not isinstance(env, Standstill):
                self.envs[-1] = Standstill.of(env)
        self.clocks = [env.clock for env in self.envs]
        self.aeb_space = AEBSpace([group for env in self.envs for group in env.groups])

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
                self.starts[f"{a}.dataset"] = {"steps": sum(own.steps for own in recordings)}
            recorded = self.starts.get(f"{a}.dataset", {}).get("steps", 0)
            context = Context(
                timed, agent, groups, envs, clocks, self.seed, self.compiler, recorded=recorded, format=self.meta.format
            )
            with seeded_globals(derive_seed(self.seed, "weights", a)):
                algorithm = build_algorithm(context)
            if recordings:
                with under("memory", "dataset"):
                    check_fit(algorithm, recordings)
            if start is not None:
                with under("init_from"):
                    start_from(algorithm, start)
        return Agent(algorithm, a, self.aeb_space, stream(self.seed, "act", a), greedy=agent.frozen)

    def _find_recordings(self, a: int) -> list[Recording]:
        """An offline agent with no dataset of its own takes that of its environment."""
        agent, homes = self.spec.agent[a], (env for env in self.envs if a in env.seating.counts)
        names = getattr(agent.memory, "dataset", None) or [
            env.settings.name for env in homes if isinstance(env, DatasetEnv)
        ]
        if agent.offline and not names:
            raise SpecError(f"{agent.algorithm.name} learns from recordings, so it needs this key")
        return find_recordings(names) if names and not agent.frozen else []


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
    return spec.replace(env=envs)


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
    starts = {}
    for a, agent in enumerate(spec.agent):
        if agent.init_from:
            with under("agent", a, "init_from"):
                starts[str(a)] = agent.init_from.read(agent, a)
    return starts


def _check_patterns(patterns: Any, seats: list[str]) -> None:
    for index, pattern in enumerate(patterns):
        if not seats:
            raise SpecError("none of this agent's environments has seats. Remove this key.", "seats")
        if not any(matches(seat, pattern) for seat in seats):
            raise SpecError(f"{show(pattern)} matches no seat. {suggest(pattern, seats)}", "seats", index)


def _scaled_as_saved(envs: dict[int, Any], start: dict[str, Any], frozen: bool) -> dict[int, Any]:
    """Saved weights expect states scaled as they were then. A frozen agent gets that, whatever the others get."""
    saved = [packed["normalize_obs"] for packed in start["groups"]]
    if {env.normalize_obs for env in envs.values()} <= set(saved):
        return envs
    if not frozen and not (saved[0] and all(env.normalize_obs for env in envs.values())):
        raise SpecError(f"that run had normalize_obs {show(saved[0])}. Set the same here.", "init_from")
    return {e: env.replace(normalize_obs=saved[0]) for e, env in envs.items()}


def get_session_data(session: Session, table: str = "eval") -> "dict[AEB, pd.DataFrame]":
    """Each body's `train` or `eval` DataFrame, by its (a, e, b)."""
    if table not in ("train", "eval"):
        raise SpecError(f'the table is "train" or "eval", not {show(table)}')
    if session.ran_elsewhere:
        raise RunError("this session trained in a worker, so its tables are on disk. Use load_run(trial.out).")
    return {body.aeb: getattr(body, f"{table}_df") for body in session.aeb_space.bodies}
