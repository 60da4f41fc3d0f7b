"""Seeded episodes of a policy in an environment."""

import secrets
import sys
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from slm_lab.compute.memory import require_memory
from slm_lab.dataset.episode import Episode
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.dataset.stage import Frames, Script, Stage
from slm_lab.env.base import ENV_KINDS, EnvSettings
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.probe import settled
from slm_lab.spec.errors import SpecError, under
from slm_lab.workers.process import Worker, usable_cores

if TYPE_CHECKING:
    import pandas as pd

    from slm_lab.dataset.provider import Provider

MAX_STEPS = 10_000  # where an environment has no limit
_ALONE_SECONDS = 1.0  # of playing, before workers are worth their start


class Extractor:
    """Episode k depends only on `seed` and k, however many workers play.

    An environment whose attributes outlive an episode plays them one after another, here, unless `workers` is given.

    `env` is a Gymnasium id, or an `env` block. `policy` is None for random play, a function, a run's folder, what
    `load_policy` gives, or an .onnx or .keras file. `options` are the keys of a spec's `extract` block.
    """

    def __init__(
        self,
        env: str | Mapping[str, Any] | EnvSettings,
        policy: Any = None,
        *,
        seed: int | None = None,
        workers: int | None = None,
        **options: Any,
    ) -> None:
        with under("env"):
            block = {"name": env} if isinstance(env, str) else env
            settings = ENV_KINDS.parse(
                {"kind": "gymnasium", "max_frame": 1, **block} if isinstance(block, Mapping) else block
            )
            if not isinstance(settings, GymnasiumSettings):
                problem = "an Extractor plays only a Gymnasium environment"
                raise SpecError(f"{problem}. The extract mode records games and scenes too.", "kind")
            settings = settled(settings)
            factory = Factory(settings)
            if factory.only_vector:
                raise SpecError(f"{settings.name} has only a vector entry point, which cannot play one seeded episode")
        with under("extract"):
            extraction = ExtractSettings.parse(options)
        extraction = extraction.replace(max_steps=extraction.max_steps or settings.step_limit() or MAX_STEPS)
        self.seed, self._workers = secrets.randbelow(2**31) if seed is None else seed, workers
        findings = settings.findings
        self._plays_alone = settings.exclusive or not findings.portable or (findings.carries and workers is None)
        self._is_exclusive = settings.exclusive
        self.script = Script(factory, policy, extraction, self.seed)
        self.stage = Stage(self.script)
        self.observation_space, self.action_space = self.stage.observation_space, self.stage.action_space

    def episode(self, number: int = 0) -> Episode:
        return self.stage.episode(number)

    def episodes(
        self, n: int | None = None, *, steps: int | None = None, observations: bool = True
    ) -> Generator[Episode, None, None]:
        """The first `n` in order, or as many as have exactly this many `steps`: the last is then cut short."""
        left = sys.maxsize if steps is None else steps
        with closing(self._played(n, observations, left)) as played:
            while left > 0 and (episode := next(played, None)) is not None:
                yield episode.cut(left)
                left -= len(episode)

    def statistics(self, n: int, observations: bool = False) -> "pd.DataFrame":
        """A row for each of the first `n` episodes: `seed`, `length`, `total_reward`, and if asked `observations`."""
        import pandas as pd

        rows = [
            (episode.seed, len(episode), episode.total_reward, episode.observations)
            for episode in self.episodes(n, observations=observations)
        ]
        return pd.DataFrame(rows, columns=["seed", "length", "total_reward", "observations"]).iloc[
            :, : 3 + observations
        ]

    def observations(self, n: int) -> Frames:
        """Exactly `n`, from episode 0 on. Each episode gives that of its reset, and one for each step."""
        layout = self.stage.frames_layout(max(n, 0))
        require_memory(layout.bytes, f"{n:,} observations")
        frames = layout.frames(np.zeros(layout.bytes, np.uint8))
        start = 0
        with closing(self._played(None, True, max(n - 1, 1))) as played:
            while start < n:
                taken = next(played).observations[: n - start]
                frames.observations[start : start + len(taken)], frames.first[start] = taken, True
                start += len(taken)
        return frames

    def provider(self, batch_size: int, batches: int | None = None, queued: int | None = None) -> "Provider":
        """Batches of observations that workers keep ready, without end unless `batches` is given."""
        from slm_lab.dataset.provider import Provider

        workers = 1 if self._is_exclusive else self._workers or usable_cores()
        if min(batch_size, 1 if queued is None else queued) < 1:
            raise SpecError("batch_size and queued must be 1 or more")
        layout, queued = self.stage.frames_layout(batch_size), queued or 2 * workers
        require_memory((queued + 2) * layout.bytes, f"{queued} queued batches of {batch_size:,}, and two in use,")
        if self._is_exclusive:  # the worker needs the only copy
            self.stage.close()
        return Provider(self.script, layout, batches, min(workers, queued), queued)

    def close(self) -> None:
        self.stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _played(self, n: int | None, observations: bool, most_steps: int) -> Generator[Episode, None, None]:
        """Here at first, or throughout with one worker. Each worker then plays one episode ahead."""
        numbers, size = iter(count() if n is None else range(n)), self._workers or usable_cores()
        if self._workers is None and any(map(callable, (self.script.policy, self.script.settings.on_frame))):
            size = 1  # a function may have state, or effects, that a worker would not share
        size, spent = 1 if self._plays_alone else size, 0.0
        while size == 1 or (self._workers is None and spent < _ALONE_SECONDS):
            if (number := next(numbers, None)) is None:
                return
            started = time.perf_counter()
            episode = self.stage.episode(number, observations, most_steps)
            spent += time.perf_counter() - started
            yield episode
        with ExitStack() as stack:
            busy: list[Worker] = []
            for index, number in zip(range(size), numbers, strict=False):
                busy.append(Worker(f"extraction worker {index}", partial(Stage, self.script)))
                stack.callback(busy[-1].close, patience=0.2)
                busy[-1].send("episode", number, observations, most_steps)
            while busy:
                episode = (worker := busy.pop(0)).receive()
                if (number := next(numbers, None)) is not None:
                    worker.send("episode", number, observations, most_steps)
                    busy.append(worker)
                yield episode
