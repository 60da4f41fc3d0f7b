"""The `extract` mode: episodes of a spec's environment, streamed into datasets."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.compute.threads import torch_settings
from slm_lab.dataset.episode import Episode
from slm_lab.dataset.extractor import MAX_STEPS, Extractor
from slm_lab.dataset.seats import SeatRecorder
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.dataset.writer import DatasetWriter, env_spec_of
from slm_lab.env.base import ENV_KINDS, Purpose
from slm_lab.env.probe import settled
from slm_lab.env.recorded.minari import import_minari
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.runs.record import versions
from slm_lab.experiment.session.parts import SessionParts, with_seed, with_settled_envs
from slm_lab.rollout.allowance import Allowance
from slm_lab.rollout.evaluation import Evaluator, Rules
from slm_lab.rollout.saved_agent import unpack_agent
from slm_lab.spec.errors import SpecError, under
from slm_lab.storage.archive import FORMAT
from slm_lab.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

EPISODES = 10
_NOTICE_SECONDS = 10.0

Addressed = Iterable[tuple[DatasetWriter, Episode]]


def has_seats(spec: Spec) -> bool:
    """Whether the spec's only environment has seats, each of which plays episodes of its own."""
    with spec.explaining():
        if len(spec.env) > 1:
            raise SpecError("extract plays one environment. Give a spec that has only that one.", "env")
        import_minari()
        with under("env"):
            if not ENV_KINDS.find(spec.env[0].kind).has_episodes:
                raise SpecError("has no episodes to extract", "kind")
            return ENV_KINDS.find(settled(spec.env[0]).kind).has_seats


def extract(
    spec: Spec, policy: Any, out: Path | None, episodes: int | None, frames: int | None, seed: int | None
) -> dict[str, Any]:
    """One policy's episodes in a Gymnasium environment. Returns a summary."""
    with spec.explaining():
        seed = spec.meta.seed if seed is None else seed
        extractor = Extractor(spec.env[0], policy, seed=seed, workers=spec.meta.workers, **dict(spec.extract))
    label = Path(policy).name if isinstance(policy, Path) else "Random" if policy is None else spec.name

    def play(folder: Path, stack: ExitStack) -> Addressed:
        about = {"algorithm_name": label} | env_spec_of(extractor.stage)
        writer = stack.enter_context(closing(DatasetWriter(folder, spec.name, extractor, about)))
        played = extractor.episodes(episodes or (None if frames else EPISODES), steps=frames)
        return ((writer, episode) for episode in stack.enter_context(closing(played)))

    with extractor:
        return _write(spec, out, extractor.seed, play)


def extract_agents(
    spec: Spec,
    saved_agents: Sequence[dict[str, Any]],
    out: Path | None,
    episodes: int | None,
    frames: int | None,
    seed: int | None,
) -> dict[str, Any]:
    """The play of a run's `saved_agents`, or else of the spec's own, as a dataset for each kind of seat."""
    spec = with_seed(spec if seed is None else spec.replace(meta=spec.meta.replace(seed=seed)))
    seed = spec.meta.seed or 0
    with spec.explaining():
        for key in spec.extract.changed(*ExtractSettings.model_fields.keys() - {"max_steps", "sample"}):
            raise SpecError("has no effect where the spec's own agents play. Remove it.", "extract", key)
        spec, algorithms = _players(spec, saved_agents)
    settings, rules = spec.env[0], Rules(spec.extract.sample or spec.meta.eval_policy == "sample")
    allowance = Allowance(spec.extract.max_steps or settings.step_limit() or MAX_STEPS)
    evaluator = Evaluator(algorithms, settings, 0, spec.seatings()[0], Purpose(1, seed, True), 1, allowance, rules)

    def play(folder: Path, stack: ExitStack) -> Iterator[tuple[DatasetWriter, Episode]]:
        writers: dict[str, DatasetWriter] = {}
        left = frames
        for kind, episode in SeatRecorder(evaluator, seed).episodes(episodes or (None if frames else EPISODES)):
            if kind.name not in writers:
                about = {"algorithm_name": spec.agent[kind.a].algorithm.name}
                writer = DatasetWriter(folder, spec.name, kind, about, namespace=kind.name)
                writers[kind.name] = stack.enter_context(closing(writer))
            yield writers[kind.name], episode if left is None else episode.cut(left)
            if left is not None and (left := left - len(episode)) <= 0:
                return

    with closing(evaluator), torch_settings(1), spec.explaining():
        return _write(spec, out, seed, play)


def _players(spec: Spec, saved_agents: Sequence[dict[str, Any]]) -> tuple[Spec, list[Algorithm]]:
    """The settled spec, and the algorithm of each agent."""
    if not saved_agents:
        with closing(SessionParts(spec, processes=1, idle_envs=True)) as session:
            return session.spec, session.algorithms
    if len(saved_agents) != len(spec.agent):
        raise SpecError(f"the run has {len(saved_agents)} agents, and the spec {len(spec.agent)}")
    return with_settled_envs(spec, dict(enumerate(saved_agents))), [unpack_agent(saved) for saved in saved_agents]


def _write(spec: Spec, out: Path | None, seed: int, play: Callable[[Path, ExitStack], Addressed]) -> dict[str, Any]:
    """`play` opens its writers in a folder, and on a stack. However it ends, the finished episodes are kept."""
    folder, told_at = RunFolder.new(out, f"{spec.name}_episodes"), time.monotonic()
    writers: dict[str, DatasetWriter] = {}
    with ExitStack() as stack:
        stack.callback(folder.release)
        for writer, episode in play(folder.path, stack):
            writers.setdefault(writer.id, writer).add(episode)
            if time.monotonic() - told_at > _NOTICE_SECONDS:
                told_at, so_far = time.monotonic(), _totals(list(writers.values()))
                log.info("%s episodes, %s frames", f"{so_far['episodes']:,}", f"{so_far['frames']:,}")
    if not writers:
        raise SpecError("no seat has made a step. Raise extract.max_steps.")
    datasets = [{"dataset_id": writer.id} | _totals([writer]) for writer in writers.values()]
    about = {"format": FORMAT, "status": "finished", "name": spec.name, "mode": "extract", "versions": versions()}
    about |= {"out": str(folder.path), "dataset_id": datasets[0]["dataset_id"], "seed": seed, "datasets": datasets}
    return about | _totals(list(writers.values()))


def _totals(writers: Sequence[DatasetWriter]) -> dict[str, Any]:
    episodes, steps = sum(writer.episodes for writer in writers), sum(writer.steps for writer in writers)
    mean_return = sum(writer.total_reward for writer in writers) / max(episodes, 1)
    return {"episodes": episodes, "frames": steps, "mean_return": mean_return}
