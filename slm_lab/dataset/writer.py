"""Streaming episodes into a Minari dataset."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.dataset.episode import Episode
from slm_lab.dataset.stage import Stage
from slm_lab.env.info import flat_mask
from slm_lab.env.recorded.minari import import_minari
from slm_lab.space.observations import MASK
from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import file_stem, writing
from slm_lab.storage.table import Table

_WAITING_SECONDS, _WAITING_STEPS = 1.0, 1000  # Minari opens its files for each write, so short episodes go together


class DatasetWriter:
    """Writes `<root>/<name>-v0/`, lossless, and `<root>/episodes.csv`. Call `flush` at the end, however it comes."""

    def __init__(self, root: Path, name: str, stage: Stage, algorithm: str) -> None:
        self._minari, self.id = import_minari(), f"{file_stem(name)}-v0"
        self._table = Table(root / "episodes.csv", ["seed", "length", "total_reward"])
        self._path = root.absolute() / self.id / "data"  # Minari cannot write to a relative one
        if self._path.parent.exists() or self._table.path.exists():
            raise SpecError(f"{root} already has a dataset, which is never overwritten. Choose another --out.")
        with writing(self._path):
            self._path.mkdir(parents=True)
            env_spec = stage.env.spec if stage.is_plain else None
            spaces = stage.observation_space, stage.action_space
            storage = self._minari.dataset.minari_storage.MinariStorage
            self._storage = storage.new(self._path, *spaces, env_spec, jpeg_encoding=False)
            about = {"dataset_id": self.id, "minari_version": self._minari.__version__, "algorithm_name": algorithm}
            self._storage.update_metadata(about)
            self._storage.update_episodes([])
        self._table.start()
        self._waiting: list[Episode] = []
        self._flushed_at = time.monotonic()
        self.episodes = self.steps = 0
        self.total_reward = 0.0

    def add(self, episode: Episode) -> None:
        self._waiting.append(episode)
        if sum(map(len, self._waiting)) >= _WAITING_STEPS or time.monotonic() - self._flushed_at > _WAITING_SECONDS:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._flushed_at = self._waiting, [], time.monotonic()
        if not waiting:
            return
        buffer = self._minari.data_collector.EpisodeBuffer
        with writing(self._path):
            self._storage.update_episodes(
                buffer(
                    None,
                    own.seed,
                    None,
                    own.observations,
                    own.actions,
                    own.rewards,
                    own.terminations,
                    own.truncations,
                    _columns([self._flat(info) for info in own.infos]),
                )
                for own in waiting
            )
        lengths, returns = np.array([len(own) for own in waiting]), np.array([own.total_reward for own in waiting])
        self._table.append(
            {"seed": np.array([own.seed for own in waiting]), "length": lengths, "total_reward": returns}
        )
        self.episodes, self.steps = self.episodes + len(waiting), self.steps + int(lengths.sum())
        self.total_reward += float(returns.sum())

    def _flat(self, info: dict[str, Any]) -> dict[str, Any]:
        """An action mask becomes one array."""
        if MASK not in info:
            return info
        return info | {MASK: flat_mask(info[MASK], self._storage.action_space).astype(np.int8)}


def _columns(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """The entries of infos that make arrays of numbers. Where a single number is missing, it is NaN."""
    columns = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        missing = np.ones_like(infos[0][key]) if key == MASK and key in infos[0] else np.nan  # no mask forbids nothing
        values, name = [info.get(key, missing) for info in infos], str(key).replace("/", "%2F")  # to HDF5, a folder
        if all(isinstance(value, dict) for value in values):
            columns[name] = _columns(values)
            continue
        try:
            column = np.array(values)
        except ValueError:  # its shape varies
            continue
        if column.dtype.kind in "biuf" and column.size:
            columns[name] = column  # type: ignore[assignment]
    return columns
