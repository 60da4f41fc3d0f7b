"""One environment and its player, in whichever process plays."""

import copy
import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from slm_lab.dataset.episode import Episode, Padding, episode_seed
from slm_lab.dataset.players import make_player
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.env.gymnasium.resetting import seeded_reset
from slm_lab.env.gymnasium.wrappers import EachFrame, FrameSkip
from slm_lab.env.info import as_reward, check_step_result, is_missing_at_end
from slm_lab.space.leaves import leaves, nest, pick
from slm_lab.space.observations import StateCodec
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.spec.registry import import_object


@dataclass(frozen=True)
class Script:
    """All that a process needs to play. `settings.max_steps` is set."""

    factory: Factory
    policy: Any
    settings: ExtractSettings
    seed: int


class Frames(NamedTuple):
    """Observations of one episode after another. `first` marks those of resets, so it is true at index 0."""

    observations: np.ndarray
    first: np.ndarray


class Layout(NamedTuple):
    """Frames in one piece of memory: the observations, and then `first`."""

    size: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return self.size * (math.prod(self.shape) * self.dtype.itemsize + 1)

    def frames(self, memory: np.ndarray) -> Frames:
        """Views of some bytes."""
        observations = memory[: self.bytes - self.size].view(self.dtype).reshape(self.size, *self.shape)
        return Frames(observations, memory[self.bytes - self.size : self.bytes].view(bool))


class _Step(NamedTuple):
    observation: Any
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Stage:
    def __init__(self, script: Script, descriptor: int = -1) -> None:
        """`descriptor` is that of the shared file, in a provider's worker."""
        self._descriptor, self.reads_variables = descriptor, script.factory.reads_variables
        self._seed, self._settings = script.seed, (settings := script.settings)
        with seeded_globals(derive_seed(script.seed, "build")), ExitStack() as on_failure:
            script.factory.registrations.install()
            env = self.env = script.factory()
            on_failure.callback(env.close)
            self.action_space, self._action_leaves = env.action_space, list(leaves(env.action_space, "action"))
            with under("extract"):
                if change := settings.on_frame:
                    with under("on_frame"):
                        self.env = EachFrame(env, import_object(change) if isinstance(change, str) else change)
                if settings.frame_skip > 1:
                    with under("frame_skip"):
                        self.env = FrameSkip(self.env, settings.frame_skip, aggregate="max")
                self._seen: Any = self.env.observation_space
                self._check = StateCodec(self._seen).check
                with under("pad"):
                    self._padding = settings.pad and Padding(self._seen.shape or (), settings.pad)
                self.observation_space = self._padding.space(self._seen) if self._padding else self._seen
                self._player = make_player(script.policy, settings, self._seen, copy.deepcopy(self.action_space))
            self.is_plain = self.env is env and not self._padding
            on_failure.pop_all()
        self._buffers: dict[int, Frames] = {}

    def episode(self, number: int, keep_observations: bool = True, most_steps: int = sys.maxsize) -> Episode:
        seed, steps = episode_seed(self._seed, number), []
        with self._seeded(seed):
            for step in islice(self._steps(seed), min(most_steps, sys.maxsize - 1) + 1):
                observation = step.observation if keep_observations else None
                # An environment may reuse its arrays and its dicts.
                steps.append(step._replace(observation=copy.deepcopy(observation), info=_copied(step.info)))
        observations, actions, rewards, terminations, truncations, infos = zip(*steps, strict=True)
        frames = _stacked(self._seen, observations) if keep_observations else None
        truncated = np.array(truncations[1:], bool)
        truncated[-1] |= not terminations[-1]
        return Episode(
            seed,
            self._padding(frames) if self._padding and frames is not None else frames,
            _stacked(self.action_space, actions[1:]),
            np.array(rewards[1:], np.float64),
            np.array(terminations[1:], bool),
            truncated,
            list(infos),
        )

    def frames_layout(self, size: int) -> Layout:
        space = self.observation_space
        if space.shape is None:
            raise SpecError(f"observations of {space} are not one array. Use on_frame to pick one.")
        return Layout(size, space.shape, np.dtype(space.dtype))

    def fill_batch(self, number: int, size: int, offset: int) -> None:
        """Play a batch into shared memory. Only its first reset is seeded: on Atari one costs hundreds of steps."""
        if offset not in self._buffers:
            layout = self.frames_layout(size)
            self._buffers[offset] = layout.frames(
                np.frombuffer(mmap.mmap(self._descriptor, layout.bytes, offset=offset), np.uint8)
            )
        observations, first = self._buffers[offset]
        seed = (derive_seed(self._seed, "batch") + number) % 2**31
        steps = (step for episode in count() for step in self._steps(None if episode else seed, stream(seed, episode)))
        with self._seeded(seed):
            for index, step in enumerate(islice(steps, size)):
                first[index] = step.action is None
                if self._padding:
                    observations[index] = 0  # whoever had this buffer last may have written on it
                    observations[index][self._padding.inside] = step.observation
                else:
                    observations[index] = step.observation

    def close(self) -> None:
        self.env.close()

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Nothing in an episode may depend on the process that plays it: no global generator, nor torch's threads."""
        threads: Any = nullcontext()
        if "torch" in sys.modules:
            from slm_lab.compute.threads import torch_settings

            threads = torch_settings(1)
        with seeded_globals(seed), threads:
            yield

    def _exactly(self, action: Any) -> Any:
        """A copy in the space's own types, so that the action that is stored is the one that was played."""
        space = self.action_space
        if isinstance(space, gymnasium.spaces.Discrete) and isinstance(action, int | np.integer):
            return space.dtype.type(action)
        parts = []
        for path, leaf in self._action_leaves:
            given = np.asarray(pick(action, path))
            if given.size != math.prod(leaf.shape) or (
                given.dtype.kind == "f" != leaf.dtype.kind and (given % 1).any()
            ):
                raise RunError(f"the policy chose {given.tolist()}, which is no action of {leaf}")
            part = given.astype(leaf.dtype).reshape(leaf.shape)
            parts.append(part if isinstance(leaf, gymnasium.spaces.Box) else part[()])
        return nest(space, iter(parts))

    def _steps(self, seed: int | None, rng: np.random.Generator | None = None) -> Iterator[_Step]:
        """The reset, which has no action, and then each step."""
        env: Any = self.env
        player, reward = self._player, 0.0
        player.begin(rng or stream(seed or 0, "player"))
        observation, info = env.reset() if seed is None else seeded_reset(env, seed)
        self._check(observation)
        yield _Step(observation, None, reward, False, False, info)
        for _ in range(self._settings.max_steps or 0):
            action = self._exactly(player.act(observation, reward, info))
            check_step_result(result := env.step(self._exactly(action)))  # it may change that action
            shown, reward, terminated, truncated, info = result
            if not ((terminated or truncated) and is_missing_at_end(shown, terminated)):
                self._check(observation := shown)
            reward = reward if type(reward) is float else as_reward(reward)
            yield _Step(observation, action, reward, terminated, truncated, info)
            if terminated or truncated:
                return


def _copied(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value if np.isscalar(value) else copy.deepcopy(value) for key, value in info.items()}


def _stacked(space: gymnasium.Space, values: Any) -> Any:
    parts = (np.array([pick(value, path) for value in values], leaf.dtype) for path, leaf in leaves(space, "recorded"))
    return nest(space, parts)
