"""Atari with the standard preprocessing (Mnih et al. 2015), which ale-py's own vector environment does in C++.

Up to 30 no-ops and a FIRE open each game. An action lasts 4 frames, the last two of which are max-pooled, made grey
and scaled to 84×84. Stacking, reward clipping and lost lives are left to the lab, so that scores stay whole.
"""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from slm_lab.spec.errors import SpecError

FRAME_SKIP = 4
_REMEMBERED_LOADS = 256
_FIXED = {"stack_num": 1, "reward_clipping": False, "episodic_life": False, "life_loss_info": False, "batch_size": 0}
_INSTEAD = {"stack_num": "frame_op_len", "reward_clipping": "reward_scale", "episodic_life": "life_loss_info"}


def looks_like_atari(name: str) -> bool:
    return bool(re.fullmatch(r"ALE/.+|\w+(NoFrameskip|Deterministic)-v\d", name))


def is_atari(source: object) -> bool:
    return isinstance(source, EnvSpec) and source.entry_point == "ale_py.env:AtariEnv"


def arguments(source: EnvSpec, kwargs: Mapping[str, Any], max_t: int | None) -> dict[str, Any]:
    """For the vector environment. Sticky actions and the action set are the id's own."""
    for key in kwargs.keys() & {*_FIXED, "autoreset_mode", "num_envs"}:
        instead = f"Use env.{_INSTEAD[key]}" if key in _INSTEAD else "Remove it"
        raise SpecError(f"the lab's Atari preprocessing sets this itself. {instead}.", key)
    chosen = source.kwargs | {"frameskip": FRAME_SKIP} | dict(kwargs) | _FIXED
    return chosen | ({"max_num_frames_per_episode": max_t * chosen["frameskip"]} if max_t else {})


def remember_loads(game: Any, consoles: dict[int, Any]) -> None:
    """A seeded reset loads the ROM anew, which takes as long as 300 steps. Copies that share `consoles` do so once."""
    load, ale = game.load_game, game.ale

    def load_once() -> None:
        if (seed := ale.getInt("random_seed")) in consoles:
            ale.restoreState(consoles[seed])
            return
        load()
        consoles[seed] = ale.cloneState(include_rng=True)
        if len(consoles) > _REMEMBERED_LOADS:
            del consoles[next(iter(consoles))]

    game.load_game = load_once


class Serving(gymnasium.vector.VectorWrapper):
    """The step after a lost life presses FIRE, whatever was chosen. Some games would otherwise wait for ever."""

    def __init__(self, env: VectorEnv, fire: int) -> None:
        super().__init__(env)
        self._fire = fire
        self._lives, self._lost = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)

    def reset(self, **options: Any) -> Any:
        observations, info = self.env.reset(**options)
        fresh = (options.get("options") or {}).get("reset_mask", True)
        self._lives, self._lost = np.where(fresh, info["lives"], self._lives), np.where(fresh, False, self._lost)
        return observations, info

    def step(self, actions: np.ndarray) -> Any:
        result = self.env.step(np.where(self._lost, self._fire, actions))
        self._lives, self._lost = result[-1]["lives"], result[-1]["lives"] < self._lives
        return result


def vector(count: int, threads: int, chosen: Mapping[str, Any]) -> VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    threading: dict[str, Any] = {"num_threads": min(threads, count)}
    games = AtariVectorEnv(num_envs=count, autoreset_mode=AutoresetMode.SAME_STEP, **(threading | dict(chosen)))
    names = [action.name for action in games.ale.get_action_set()]
    serves = "FIRE" in names and chosen.get("use_fire_reset", True) and not games.continuous
    return Serving(games, names.index("FIRE")) if serves else games


class SingleAtari(gymnasium.Env):
    """One copy, for wrappers and for watching. It draws what the agent sees."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 30}

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self._game = vector(1, 1, chosen)
        self.observation_space, self.action_space = self._game.single_observation_space, self._game.single_action_space
        self.render_mode = "rgb_array"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._game.reset(seed=seed)
        self._screen = observations[0]
        return self._screen, {"lives": info["lives"][0]}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self._game.step(np.array([action]))
        self._screen = (info["final_obs"] if terminated[0] or truncated[0] else observations)[0]
        return self._screen, float(rewards[0]), terminated[0], truncated[0], {"lives": info["lives"][0]}

    def render(self) -> Any:
        screen = self._screen[0].repeat(4, 0).repeat(4, 1)
        return screen if screen.ndim == 3 else np.stack([screen] * 3, axis=-1)
