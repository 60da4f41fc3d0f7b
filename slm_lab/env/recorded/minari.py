"""Reading a Minari dataset."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.env.recorded.recording import Recording, Steps
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import MASK, StateCodec
from slm_lab.space.seat_ids import with_seat
from slm_lab.spec.errors import RunError, SpecError, show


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
        with self._naming_damage():
            about = json.loads((path / "data" / "metadata.json").read_bytes())
            if not {"observation_space", "action_space"} <= about.keys():
                raise SpecError(f"{path} does not list its spaces, so Minari would run the code that it names")
            self._dataset = minari.MinariDataset(path / "data")
            count = self._dataset.total_episodes
            of_episodes = list(self._dataset.storage.get_episode_metadata(range(count)))
            self._seats = [metadata.get("seat") for metadata in of_episodes]
            steps = sum(int(metadata["total_steps"]) for metadata in of_episodes)
            if steps != self._dataset.total_steps:
                raise ValueError(f"its episodes have {steps:,} steps, and its metadata {self._dataset.total_steps:,}")
            first = self._dataset[0] if count else None
        self.observation_space, self.action_space = self._dataset.observation_space, self._dataset.action_space
        self.steps, self.masked = self._dataset.total_steps, first is not None and MASK in (first.infos or {})

    def episodes(self, states: StateCodec, actions: ActionCodec, seat_ids: Sequence[str] = ()) -> Iterator[Steps]:
        for episode, seat in zip(self._read(), self._seats, strict=True):
            count = len(episode.rewards)
            encoded = np.zeros((count + 1, *states.shape), states.dtype)
            infos, place = episode.infos or {}, f"episode {episode.id} of {self.path}"
            observations = episode.observations
            if seat_ids:
                if seat not in seat_ids:
                    problem = f"{place} was played in none of the seats that the agent tells apart, {show(seat_ids)}"
                    raise RunError(f'{problem}. Give the agent "seat_ids": [].')
                observations = with_seat(states.space, observations, np.full(count + 1, seat_ids.index(seat)))
            try:
                states.write_batch(encoded, observations)
                given = infos.get(MASK, episode.observations[MASK] if states.has_mask else None)
                masks = None if given is None else np.array(given, bool).reshape(count + 1, -1)
            except (ValueError, TypeError, RunError) as error:
                needs = f"{count + 1} observations and masks that fit its spaces"
                raise RunError(f"{place} has {count} steps, so it needs {needs}: {error}") from None
            rewards, terminations = np.reshape(episode.rewards, (count, -1)), np.asarray(episode.terminations)
            if rewards.shape[1] != 1:
                raise RunError(f"{place} has rewards of shape {np.shape(episode.rewards)}. Each must be one number.")
            if masks is not None:
                masks[-1] |= not masks[-1].any()  # nothing need be legal at the end
            chosen = actions.encode_batch(episode.actions)
            lives = np.ravel(infos["lives"]) if "lives" in infos else None
            yield Steps(encoded, masks, chosen, rewards[:, 0], bool(terminations[-1].all()), lives)

    def _read(self) -> Iterator[Any]:
        with self._naming_damage():
            yield from self._dataset.iterate_episodes()

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except SpecError:
            raise
        except ImportError as error:
            raise SpecError(f"Minari cannot read {self.path}: {error}") from None
        except (ValueError, LookupError, OSError, AssertionError, RuntimeError, TypeError, AttributeError) as error:
            raise SpecError(f"the dataset {self.path} is damaged. Minari cannot read it: {error}") from None
