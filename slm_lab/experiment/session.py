"""A session: one seed of one spec."""

import hashlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import safetensors.numpy
import torch

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.agent.context import Context
from slm_lab.compute.compiler import Compiler
from slm_lab.env.base import ENV_KINDS, Env, Purpose
from slm_lab.experiment.journal import Journal, Stopwatch
from slm_lab.experiment.record import Record
from slm_lab.experiment.resolve import announce, resolve
from slm_lab.experiment.signals import deferred_interrupts
from slm_lab.experiment.spec import Spec
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.rollout.loop import Loop
from slm_lab.rollout.video import MAX_PICTURES, record_gif
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.layout import AEB
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import RunError, SpecError, show, under
from slm_lab.storage.run_folder import write_atomically
from slm_lab.workers.process import usable_cores

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

# Finished episodes go to disk at least this often, so that memory stays flat however rarely the run logs.
_EPISODE_FLUSH_FRAMES = 100_000


class Session:
    """Builds the environments and agents at once, so that a mistake shows before anything is written.

    `index` is its number within a trial. A `dev` session runs eagerly and shows what it does.
    """

    saved = ("aeb_space", "agents", "clocks", "loop")

    def __init__(self, spec: Spec, out: str | Path | None = None, *, index: int = 0, dev: bool = False) -> None:
        self.out, self.index, self.dev = out, index, dev
        self.envs: list[Env] = []
        self._resources = ExitStack()
        self._stopping = self._has_run = self._evaluating = False
        with spec.explaining(), ExitStack() as on_failure:
            on_failure.callback(self.close)
            changes: dict[str, Any] = {"compile": False, "max_session": 1} if dev else {}
            seed = secrets.randbelow(2**31) if spec.meta.seed is None else spec.meta.seed
            spec = spec.replace(meta=spec.meta.replace(seed=seed, **changes))
            self.seed = derive_seed(seed, "session", index) if index else seed
            self._processes = spec.meta.workers or usable_cores()
            with seeded_globals(derive_seed(self.seed, "build")):
                self._build_envs(spec)
            self.spec = resolve(spec, self.aeb_space.groups)
            self.meta = cast(Any, self.spec.meta)  # no value in it is left open now
            self.compiler = Compiler(self.meta.compile)
            self.watch = Stopwatch(self.compiler)
            with _threads(self.meta.threads):
                self._build_agents()
            on_failure.pop_all()
        if not index:
            announce(self.spec)

    def run(self, record: Record | None = None) -> dict[str, Any]:
        """Train, and return the run's summary. A trial passes the `record` that its sessions share."""
        if self._has_run:
            raise RunError("this session has already run. Make a new one.")
        with ExitStack() as stack:
            stack.callback(self.close)
            if record is None:
                self.spec = self.spec.replace(meta=self.meta.replace(max_session=1))
                record = Record(self.spec, self.out, "dev" if self.dev else "train")
                stack.enter_context(record.finishing())
            self._has_run, self.out = True, record.path
            stack.enter_context(_threads(self.meta.threads))
            stack.enter_context(seeded_globals(derive_seed(self.seed, "run")))
            stack.enter_context(deferred_interrupts(self._request_stop))
            self._run(record)
        return record.summary

    def close(self) -> None:
        """Close the environments. `run` does so itself."""
        self._resources.close()

    def weights(self) -> Columns:
        """All that the agents have learned."""
        return {
            f"{agent.a}.{name}": array for agent in self.agents for name, array in agent.algorithm.weights().items()
        }

    def summarize(self) -> dict[str, Any]:
        """This session's entry in `summary.json`."""
        digest = hashlib.sha256()
        for _, array in sorted(self.weights().items()):
            digest.update(array.tobytes())
        bodies = [
            {
                "aeb": list(body.aeb),
                "episodes": body.latest("eval", "episodes") or 0,
                "eval_return": body.latest("eval", "total_reward"),
            }
            for body in self.aeb_space.bodies
        ]
        return {
            "trial": 0,
            "session": self.index,
            "seed": self.seed,
            "frames": sum(clock.frame for clock in self.clocks),
            "updates": sum(agent.algorithm.updates for agent in self.agents),
            "train_seconds": round(self.watch.training, 4),
            "compile_seconds": round(self.compiler.seconds, 2),
            "compiled": sorted(self.compiler.compiled_steps),
            "threads": self.meta.threads,
            "weights_sha256": digest.hexdigest(),
            "bodies": bodies,
        }

    def _build_envs(self, spec: Spec) -> None:
        bodies = spec.bodies()
        self._bodies = [[aeb for aeb in bodies if aeb[1] == e] for e in range(len(spec.env))]
        for e, settings in enumerate(spec.env):
            seed, shown = derive_seed(self.seed, "build", e), "human" if self.dev and has_display() else None
            purpose = Purpose(settings.num_envs, seed, processes=self._processes, render_mode=shown)
            with under("env", e):
                env = ENV_KINDS.find(settings.kind)(settings, e, self._bodies[e], purpose)
            self.envs.append(self._resources.enter_context(closing(env)))
        self.clocks = [env.clock for env in self.envs]
        self.aeb_space = AEBSpace([group for env in self.envs for group in env.groups])

    def _build_agents(self) -> None:
        spec, meta = self.spec, self.meta
        self.agents = []
        for a, agent in enumerate(spec.agent):
            groups = [group for group in self.aeb_space.groups if group.a == a]
            context = Context(agent, groups, [spec.env[group.e] for group in groups], self.seed, self.compiler)
            with under("agent", a), seeded_globals(derive_seed(self.seed, "weights", a)):
                algorithm = ALGORITHMS.find(agent.algorithm.name)(agent.algorithm, context)
            self.agents.append(Agent(algorithm, a, self.aeb_space, stream(self.seed, "act", a)))
        self.loop = Loop(self.aeb_space, self.agents, self.envs)
        self._algorithms = [agent.algorithm for agent in self.agents]
        self.evaluators = [self._evaluator(e, meta.eval_episodes, meta.eval_max_t) for e in range(len(spec.env))]

    def _evaluator(self, e: int, episodes: int, max_t: int, render_mode: str | None = None) -> Evaluator:
        seat = self._algorithms, self.spec.env[e], self._bodies[e], derive_seed(self.seed, "build", "eval", e)
        evaluator = Evaluator(*seat, episodes, max_t, self._processes, render_mode)
        return self._resources.enter_context(closing(evaluator))

    def _run(self, record: Record) -> None:
        path = record.folder.session_path(0, self.index)
        self.watch = Stopwatch(self.compiler)
        self._journal = Journal(path, self.aeb_space, self._algorithms, self.watch)
        self._evaluated_at: dict[int, int] = {}  # the tick of each environment's latest evaluation
        failed = False
        try:
            record.update(self.summarize())
            with self.watch.aside():
                self.loop.reset(self.seed)
            self._train(record)
        except Exception:
            failed = True
            raise
        finally:
            self._journal.write_train(range(len(self.envs)))
            self.watch.stop()
            if not failed:
                arrays = {name: np.array(array, order="C") for name, array in self.weights().items()}
                write_atomically(path / "checkpoint" / "weights.safetensors", safetensors.numpy.save(arrays))
            record.update(self.summarize())
        self._journal.warn_of_unseen_keys()
        for settings, agent in zip(self.spec.agent, self.agents, strict=True):
            if settings.net and not agent.algorithm.updates:
                log.warning("%s never trained: the run ended before it had a first batch.", settings.name)
        if self.dev and not has_display():
            self._record_gif(record.path / "dev.gif")

    def _train(self, record: Record) -> None:
        meta, clocks, tick = self.meta, self.clocks, self.loop.tick
        periods = meta.log_frequency, meta.eval_frequency or sys.maxsize, _EPISODE_FLUSH_FRAMES
        while running := [e for e, clock in enumerate(clocks) if not clock.spent]:
            marks = {e: [clocks[e].next_multiple(period) for period in periods] for e in running}
            stops = [(clocks[e], min(clocks[e].max_frame, *marks[e])) for e in running]
            arrived = False
            while not (arrived or self._stopping):
                tick()
                for clock, stop in stops:
                    arrived |= clock.frame >= stop
            self._journal.write_train([e for e in running if clocks[e].frame >= min(marks[e][0], clocks[e].max_frame)])
            if self._stopping:
                raise KeyboardInterrupt
            if due := [e for e in running if marks[e][1] <= clocks[e].frame < clocks[e].max_frame]:
                for e in due:
                    # The multiple itself is recorded, and not the tick's overshoot, so that seeds line up.
                    self._evaluate(e, clocks[e].frame // periods[1] * periods[1])
                record.update(self.summarize())
                if self._reached_goal():
                    break
        for e, clock in enumerate(clocks):
            if self._evaluated_at.get(e) != self.loop.ticks:
                self._evaluate(e, min(clock.frame, clock.max_frame), meta.final_eval_episodes)

    def _evaluate(self, e: int, frame: int, episodes: int | None = None) -> None:
        self._evaluating = True
        with self.watch.aside():
            results = self.evaluators[e].run(derive_seed(self.seed, "eval", e, frame), episodes)
            self._evaluating = False
            self._journal.write_eval(e, frame, results)
        self._evaluated_at[e] = self.loop.ticks

    def _reached_goal(self) -> bool:
        scores = (body.latest("eval", "total_reward") for body in self.aeb_space.bodies)
        goal = self.meta.stop_return
        return goal is not None and all(score is not None and score >= goal for score in scores)

    def _request_stop(self) -> bool:
        """The first request waits for the end of the tick. Compiling and evaluating change nothing, and need not."""
        at_once, self._stopping = self._stopping or self._evaluating or self.compiler.building, True
        return at_once

    def _record_gif(self, path: Path) -> None:
        evaluator = self._evaluator(0, 1, min(self.meta.eval_max_t, MAX_PICTURES), "rgb_array")
        try:
            if record_gif(evaluator, self.seed, path):
                log.info("There is no display, so an episode is in %s", path)
        except Exception as error:  # a machine with no display often cannot render at all
            log.warning("%s could not be rendered: %s", self.spec.env[0].name, error)


def has_display() -> bool:
    return sys.platform in ("darwin", "win32") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def get_session_data(session: Session, table: str = "eval") -> "dict[AEB, pd.DataFrame]":
    """Each body's `train` or `eval` DataFrame, by its (a, e, b)."""
    if table not in ("train", "eval"):
        raise SpecError(f'the table is "train" or "eval", not {show(table)}')
    return {body.aeb: getattr(body, f"{table}_df") for body in session.aeb_space.bodies}
