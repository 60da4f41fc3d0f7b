"""Streaming episodes into a Minari dataset that is whole at every moment.

A fault in the middle of a write can ruin an HDF5 file, so none is ever changed in place. Each batch of episodes is a
new file in `parts/`, and Minari's `main_data.hdf5` has a link to each episode. A part, then the links and then the
metadata are each written beside their place and renamed into it.
"""

import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from slm_lab.dataset.episode import Episode
from slm_lab.dataset.stage import Stage
from slm_lab.env.info import flat_mask
from slm_lab.env.recorded.minari import import_minari
from slm_lab.space.observations import MASK
from slm_lab.spec.credentials import find_credentials
from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import file_stem, flush_to_disk, write_atomically, writing
from slm_lab.storage.table import Table

_BATCH_SECONDS = 0.25  # for which episodes gather, at least
_LINK_SHARE = 0.1  # of the time, at most, goes into rewriting the links
_MOST_WAITING_BYTES = 2**27


class Source(Protocol):
    @property
    def observation_space(self) -> spaces.Space: ...

    @property
    def action_space(self) -> spaces.Space: ...


class DatasetWriter:
    """Writes `<root>/<name>-v0/`, lossless, and `<root>/episodes.csv`. Call `close` at the end, however it comes.

    A thread writes, so a finished episode reaches the disk within a moment, however long the next one takes.
    """

    def __init__(self, root: Path, name: str, source: Source, about: dict[str, str], namespace: str = "") -> None:
        """`about` is further metadata. A `namespace` is a folder in `root`, and the first part of the dataset's id."""
        minari, self.id = import_minari(), f"{namespace}/{file_stem(name)}-v0".lstrip("/")
        self._table = Table(root / namespace / "episodes.csv", ["seed", "length", "total_reward"])
        self._path, self._action_space = root / self.id / "data", source.action_space
        if (self._path / "metadata.json").exists() or self._table.path.exists():
            raise SpecError(f"{root} already has a dataset, which is never overwritten. Choose another --out.")
        self._metadata: dict[str, Any] = {
            "dataset_id": self.id,
            "minari_version": minari.__version__,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": minari.serialization.serialize_space(source.observation_space),
            "action_space": minari.serialization.serialize_space(source.action_space),
        } | about
        self.episodes = self.steps = self._bytes = 0
        self.total_reward = 0.0
        self._links, self._pause = io.BytesIO(), _BATCH_SECONDS
        self._publish("", 0, 0)
        self._table.start()
        self._waiting: list[Episode] = []
        self._waiting_bytes, self._closing = 0, False
        self._changed = threading.Condition()
        self._thread = ThreadPoolExecutor(1)
        self._work = self._thread.submit(self._keep_writing)

    def add(self, episode: Episode) -> None:
        """It raises what an earlier write has raised."""
        with self._changed:
            self._waiting.append(episode)
            self._waiting_bytes += _size(episode.observations)
            if self._waiting_bytes > _MOST_WAITING_BYTES and not self._work.done():
                self._write_waiting()
        if self._work.done():
            self._work.result()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.shutdown()
        self._work.result()

    def _keep_writing(self) -> None:
        """It keeps the lock as it writes. If play went on, it would starve this thread of Python's own lock."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._closing, self._pause):
                self._write_waiting()
            self._write_waiting()

    def _write_waiting(self) -> None:
        batch, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if batch:
            self._write(batch)

    def _write(self, batch: list[Episode]) -> None:
        import h5py

        data, part = io.BytesIO(), f"parts/{self.episodes:08d}.hdf5"
        with h5py.File(data, "w") as file:
            for number, episode in enumerate(batch, start=self.episodes):
                group = file.create_group(f"episode_{number}")
                group.attrs.update(id=number, seed=episode.seed, total_steps=len(episode))
                if episode.seat is not None:
                    group.attrs["seat"] = episode.seat
                names = ("observations", "actions", "rewards", "terminations", "truncations")
                infos = _columns([self._flat(info) for info in episode.infos])
                _store(group, {name: getattr(episode, name) for name in names} | {"infos": infos})
        write_atomically(self._path / part, data.getbuffer())
        self._bytes += data.getbuffer().nbytes
        lengths, returns = (
            np.array([len(episode) for episode in batch]),
            np.array([episode.total_reward for episode in batch]),
        )
        self._publish(part, len(batch), int(lengths.sum()))
        self.total_reward += float(returns.sum())
        rows = {"seed": np.array([episode.seed for episode in batch]), "length": lengths, "total_reward": returns}
        seats = {} if batch[0].seat is None else {"seat": np.array([episode.seat for episode in batch])}
        self._table.append(rows | seats)

    def _publish(self, part: str, episodes: int, steps: int) -> None:
        """Link to the episodes of a part that is on the disk, and only then count them."""
        import h5py

        with h5py.File(self._links, "a" if part else "w", track_order=True) as file:
            for number in range(self.episodes, self.episodes + episodes):
                file[f"episode_{number}"] = h5py.ExternalLink(part, f"episode_{number}")
        started = time.monotonic()
        with writing(self._path):
            if part:
                flush_to_disk((self._path / part).parent)
            write_atomically(self._path / "main_data.hdf5", self._links.getvalue())
            flush_to_disk(self._path)
        totals = {"total_episodes": self.episodes + episodes, "total_steps": self.steps + steps}
        totals_and_size = totals | {"dataset_size": round(self._bytes / 1e6, 1)}
        write_atomically(self._path / "metadata.json", json.dumps(self._metadata | totals_and_size).encode())
        self.episodes, self.steps = totals.values()
        self._pause = max(_BATCH_SECONDS, min(time.monotonic() - started, self._links.tell() / 1e8) / _LINK_SHARE)

    def _flat(self, info: dict[str, Any]) -> dict[str, Any]:
        """An action mask becomes one array."""
        if MASK not in info:
            return info
        return info | {MASK: flat_mask(info[MASK], self._action_space).astype(np.int8)}


def env_spec_of(stage: Stage) -> dict[str, str]:
    """What lets Minari build the environment again, where JSON can hold that and it has no secret."""
    spec = stage.env.spec if stage.is_plain and not stage.reads_variables else None
    if spec is None:
        return {}
    if callable(entry := spec.entry_point):
        name = getattr(entry, "__qualname__", "")
        if not name.isidentifier() or entry.__module__ == "__main__":
            return {}
        spec = replace(spec, entry_point=f"{entry.__module__}:{name}")
    try:
        text = spec.to_json()
    except (TypeError, ValueError):
        return {}
    return {} if find_credentials(json.loads(text)) else {"env_spec": text}


def _size(tree: Any) -> int:
    if isinstance(tree, np.ndarray):
        return tree.nbytes
    return sum(map(_size, tree.values() if isinstance(tree, dict) else tree))


def _store(group: Any, tree: dict[str, Any] | tuple[Any, ...]) -> None:
    """In Minari's layout: a group for each dict or tuple, and a dataset for each array."""
    for key, value in tree.items() if isinstance(tree, dict) else ((f"_index_{i}", v) for i, v in enumerate(tree)):
        if isinstance(value, dict | tuple):
            _store(group.create_group(key), value)
        else:
            group[key] = value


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
