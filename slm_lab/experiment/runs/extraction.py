"""The `extract` mode: episodes of a spec's environment, streamed into a dataset."""

import logging
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from slm_lab.dataset.extractor import Extractor
from slm_lab.dataset.writer import DatasetWriter
from slm_lab.env.recorded.minari import import_minari
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.runs.record import versions
from slm_lab.spec.errors import SpecError
from slm_lab.storage.archive import FORMAT
from slm_lab.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

EPISODES = 10
_NOTICE_SECONDS = 10.0


def extract(
    spec: Spec, policy: Any, out: Path | None, episodes: int | None, frames: int | None, seed: int | None
) -> dict[str, Any]:
    """Returns a summary. However it ends, the finished episodes are kept."""
    with spec.explaining():
        if len(spec.env) > 1:
            raise SpecError("extract plays one environment. Give a spec that has only that one.", "env")
        import_minari()
        seed = spec.meta.seed if seed is None else seed
        extractor = Extractor(spec.env[0], policy, seed=seed, workers=spec.meta.workers, **dict(spec.extract))
    with extractor:
        folder = RunFolder.new(out, f"{spec.name}_episodes")
        try:
            label = Path(policy).name if isinstance(policy, Path) else "Random" if policy is None else spec.name
            writer = DatasetWriter(folder.path, spec.name, extractor.stage, label)
            _stream(extractor, writer, episodes or (None if frames else EPISODES), frames)
        finally:
            folder.release()
    about = {"format": FORMAT, "status": "finished", "name": spec.name, "mode": "extract", "versions": versions()}
    totals = {"episodes": writer.episodes, "frames": writer.steps, "mean_return": writer.total_reward / writer.episodes}
    return about | {"out": str(folder.path), "dataset_id": writer.id, "seed": extractor.seed} | totals


def _stream(extractor: Extractor, writer: DatasetWriter, episodes: int | None, frames: int | None) -> None:
    told_at = time.monotonic()
    with closing(writer), closing(extractor.episodes(episodes, steps=frames)) as played:
        for episode in played:
            writer.add(episode)
            if time.monotonic() - told_at > _NOTICE_SECONDS:
                told_at = time.monotonic()
                log.info("%s episodes, %s frames", f"{writer.episodes:,}", f"{writer.steps:,}")
