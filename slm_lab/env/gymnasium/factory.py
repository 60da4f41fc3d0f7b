"""Building copies of a Gymnasium environment."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from slm_lab.env.arguments import check_arguments, is_gymnasiums
from slm_lab.env.gymnasium import atari
from slm_lab.env.gymnasium.ale_internals import remember_loads
from slm_lab.env.gymnasium.lookup import ADD_KIND, find_env
from slm_lab.env.gymnasium.masks import vector_with_masks, with_masks
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.registrations import WorkerRegistrations, package_of
from slm_lab.env.wrapping import find_wrappers
from slm_lab.spec.credentials import reads_variables, with_variables
from slm_lab.spec.errors import Key, SpecError, under
from slm_lab.spec.given import given_objects

_EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}
# `gymnasium.make` takes these itself.
_FOR_MAKE = ("max_episode_steps", "disable_env_checker")


class Sample(NamedTuple):
    """What one copy shows."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    masked: bool
    metadata: dict[str, Any]
    is_vector: bool


class Factory:
    """Makes one copy, or a vector of them. It holds no names to look up, so it can be sent to a worker."""

    def __init__(self, settings: GymnasiumSettings, repeats_seeds: bool = False) -> None:
        self.name, self.kwargs, self.max_t = settings.name, with_variables(settings.kwargs, "kwargs"), settings.max_t
        self.reads_variables = reads_variables([settings.kwargs, *(wrapper.kwargs for wrapper in settings.wrappers)])
        self.source = find_env(settings.name)
        self.registrations = WorkerRegistrations(settings.model_dump())
        self._mask_sources, self._reports_ends = settings.mask_sources, bool(settings.info_keys)
        self.is_function = not isinstance(self.source, EnvSpec | type)  # only calling it tells what it makes
        sample = settings.findings.sample
        if atari.is_atari(self.source) and isinstance(skips := self.kwargs.get("frameskip"), list):
            self.kwargs = self.kwargs | {"frameskip": tuple(skips)}  # a range, which JSON can give only as a list
        self.atari: dict[str, Any] | None = None  # the arguments of preprocessed Atari
        self._consoles: dict[int, Any] | None = {} if repeats_seeds and atari.is_atari(self.source) else None
        single: Any
        self.vector_entry: Any
        if isinstance(self.source, EnvSpec):
            single, self.vector_entry = self.source.entry_point, self.source.vector_entry_point
        elif (sample and sample.is_vector) or (isinstance(self.source, type) and issubclass(self.source, VectorEnv)):
            single, self.vector_entry = None, self.source
        else:
            single, self.vector_entry = self.source, None
        if atari.is_atari(self.source):
            self.vector_entry = None  # the id's own would preprocess, and clip the scores
        if isinstance(self.source, EnvSpec) and settings.is_standard_atari():
            with under("kwargs"):
                # A wrapper's step may be several of the game's, so then only the outer limit applies.
                self.atari = atari.arguments(self.source, self.kwargs, None if settings.wrappers else self.max_t)
            single = self.vector_entry = "ale_py.vector_env:AtariVectorEnv"
        self.only_vector = single is None
        self._entry: Any = single or self.vector_entry
        with self._naming_the_extra():
            constructor = load_env_creator(self._entry) if isinstance(self._entry, str) else self._entry
        registered = self.source.kwargs if isinstance(self.source, EnvSpec) else {}
        built_in = {
            key: value
            for key, value in self.kwargs.items()
            if not (isinstance(self.source, EnvSpec) and key in _FOR_MAKE)
        }
        parameters = inspect.signature(constructor).parameters
        self._sized = "num_envs" in parameters if self.is_function else self._entry is self.vector_entry
        with under("kwargs"):
            check_arguments(self.name, constructor, registered | built_in | ({"num_envs": 1} if self._sized else {}))
        # Gymnasium's own environments keep nothing through a seeded reset, so their attributes need not be followed.
        is_stock = package_of(self._entry) in ("gymnasium", "ale_py") and settings.name not in given_objects()
        self.tracked = bool(settings.wrappers) or not is_stock
        self.wrappers = find_wrappers(settings.wrappers)

    def __call__(self, render_mode: str | None = None) -> gymnasium.Env:
        kwargs: Any = copy.deepcopy(self.kwargs) | ({"render_mode": render_mode} if render_mode else {})
        env: gymnasium.Env
        if self.atari:
            env = atari.SingleAtari(self.atari, self._reports_ends)
            env = gymnasium.wrappers.HumanRendering(env) if render_mode == "human" else env
        elif isinstance(self.source, EnvSpec):
            unlimited = {"max_episode_steps": -1} if self.max_t else {}
            with _blaming(self._entry, self.name, "kwargs"), self._naming_the_extra():
                env = gymnasium.make(self.source, **({"disable_env_checker": True} | kwargs | unlimited))
            if self._consoles is not None:
                remember_loads(env.unwrapped, self._consoles)
        else:
            env = self.source(**kwargs)
        return self._dressed(env)

    def call_function(self, count: int) -> gymnasium.Env | VectorEnv:
        """What a function makes: a single copy, or a vector of `count` if it takes a `num_envs`."""
        assert not isinstance(self.source, EnvSpec)
        made = self.source(**copy.deepcopy(self.kwargs) | ({"num_envs": count} if self._sized else {}))
        if not isinstance(made, VectorEnv):
            return self._dressed(made)
        self.only_vector, self.vector_entry = True, self.source
        return vector_with_masks(made, self._mask_sources)

    def _dressed(self, env: Any) -> gymnasium.Env:
        """A new copy in its wrappers."""
        if type(env).__module__.startswith("pettingzoo") or hasattr(env, "possible_agents"):
            raise SpecError(f"{self.name} is a PettingZoo environment. {ADD_KIND}", "name")
        if not isinstance(env, gymnasium.Env):
            raise SpecError(f"{self.name} gave a {type(env).__name__}, not a gymnasium.Env", "name")
        for key in ("observation_space", "action_space"):
            if not hasattr(env, key):
                raise SpecError(f"{self.name} has no {key}", "name")
            if isinstance(shared := getattr(type(env.unwrapped), key, None), gymnasium.Space):
                vars(env.unwrapped).setdefault(key, copy.deepcopy(shared))  # each copy seeds its own
        for index, (wrapper, arguments) in enumerate(self.wrappers):
            with _blaming(wrapper, wrapper.__name__, "wrappers", index):
                env = wrapper(env, **copy.deepcopy(arguments))
        with under("name"):
            return with_masks(gymnasium.wrappers.TimeLimit(env, self.max_t) if self.max_t else env, self._mask_sources)

    def vector(self, count: int, threads: int) -> VectorEnv:
        if self.atari:
            return atari.vector(count, threads, self.atari, self._reports_ends)
        kwargs: Any = copy.deepcopy(self.kwargs) | ({"max_episode_steps": self.max_t} if self.max_t else {})
        if isinstance(self.source, EnvSpec):
            env = gymnasium.make_vec(self.source, count, "vector_entry_point", **kwargs)
        else:
            kwargs |= {"num_envs": count} if self._sized else {}
            with under("max_t"):
                check_arguments(self.name, self.source, kwargs)
            env = self.source(**kwargs)
        return vector_with_masks(env, self._mask_sources)

    @contextmanager
    def _naming_the_extra(self) -> Iterator[None]:
        try:
            yield
        except gymnasium.error.DependencyNotInstalled as error:
            for package, extra in _EXTRAS.items():
                if str(self._entry).startswith(package):
                    raise SpecError(f'{self.name} needs an extra: pip install ".[{extra}]"', "name") from None
            raise SpecError(f"{self.name} needs more packages: {error}", "name") from None
        except ImportError as error:
            if not is_gymnasiums(self._entry):
                raise
            raise SpecError(f"Gymnasium cannot build {self.name}: {error}", "name") from None


@contextmanager
def _blaming(code: Any, name: str, *path: Key) -> Iterator[None]:
    """If Gymnasium's own constructor raises, its arguments are at fault. The user's code keeps its traceback."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AssertionError) as error:
        if isinstance(error, SpecError) or not is_gymnasiums(code):
            raise
        raise SpecError(f"{name} cannot be built like this ({type(error).__name__}: {error})", *path) from None
