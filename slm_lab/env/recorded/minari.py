"""Reading a Minari dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.env.recorded.recording import Recording, Steps
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import MASK, StateCodec
from slm_lab.spec.errors import RunError, SpecError


def import_minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError:
        raise SpecError('datasets need an extra: pip install ".[minari]"') from None
    return minari


class MinariRecording(Recording):
    def __init__(self, path: Path) -> None:
        """`path` is the folder that holds `data/metadata.json`."""
        minari, self.path = import_minari(), path
        try:
            self._dataset = minari.MinariDataset(path / "data")
            first = self._dataset[0] if self._dataset.total_episodes else None
        except (ValueError, KeyError, OSError, AssertionError, ImportError) as error:
            raise SpecError(f"Minari cannot read {path}: {error}") from None
        self.observation_space, self.action_space = self._dataset.observation_space, self._dataset.action_space
        self.steps, self.masked = self._dataset.total_steps, first is not None and MASK in (first.infos or {})

    def episodes(self, states: StateCodec, actions: ActionCodec) -> Iterator[Steps]:
        for episode in self._dataset.iterate_episodes():
            count = len(episode.rewards)
            encoded = np.zeros((count + 1, *states.shape), states.dtype)
            infos, place = episode.infos or {}, f"episode {episode.id} of {self.path}"
            try:
                states.write(encoded, slice(None), episode.observations)
                masks = np.array(infos[MASK], bool).reshape(count + 1, -1) if MASK in infos else None
            except (ValueError, TypeError):
                raise RunError(f"{place} has {count} steps, so it needs {count + 1} observations and masks") from None
            if masks is not None:
                masks[-1] |= not masks[-1].any()  # nothing need be legal at the end
            chosen = actions.encode_batch(episode.actions)
            yield Steps(encoded, masks, chosen, episode.rewards, bool(episode.terminations[-1]), infos.get("lives"))
