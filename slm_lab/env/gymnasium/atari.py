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


class ReportingEnds(gymnasium.vector.VectorWrapper):
    """Same-step autoreset that gives `final_info` too. ale-py's own gives only the info of the game that follows."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, actions: np.ndarray) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if np.count_nonzero(ended := terminated | truncated):
            final = {"final_obs": observations, "final_info": info}
            observations, info = self.env.reset(options={"reset_mask": ended})
            info = info | final
        return observations, rewards, terminated, truncated, info


def vector(count: int, threads: int, chosen: Mapping[str, Any], reports_ends: bool) -> VectorEnv:
    """The games are the same with `reports_ends`, but the others wait while one is reset."""
    from ale_py.vector_env import AtariVectorEnv

    threading: dict[str, Any] = {"num_threads": min(threads, count)}
    mode = AutoresetMode.NEXT_STEP if reports_ends else AutoresetMode.SAME_STEP
    games = AtariVectorEnv(num_envs=count, autoreset_mode=mode, **(threading | dict(chosen)))
    games.metadata = dict(games.metadata)  # ale-py writes the mode into a dict that all vector environments share
    names = [action.name for action in games.ale.get_action_set()]
    serves = "FIRE" in names and chosen.get("use_fire_reset", True) and not games.continuous
    env = ReportingEnds(games) if reports_ends else games
    return Serving(env, names.index("FIRE")) if serves else env


def _first_row(info: dict[str, Any]) -> dict[str, Any]:
    return {key: info[key][0] for key in ("lives", "frame_number", "episode_frame_number")}


class SingleAtari(gymnasium.Env):
    """One copy, for wrappers and for watching. It draws what the agent sees."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 30}

    def __init__(self, chosen: Mapping[str, Any], reports_ends: bool) -> None:
        self._game = vector(1, 1, chosen, reports_ends)
        self.observation_space, self.action_space = self._game.single_observation_space, self._game.single_action_space
        self.render_mode = "rgb_array"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._game.reset(seed=seed)
        self._screen = observations[0]
        return self._screen, _first_row(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self._game.step(np.array([action]))
        self._screen = (info["final_obs"] if terminated[0] or truncated[0] else observations)[0]
        return self._screen, float(rewards[0]), terminated[0], truncated[0], _first_row(info.get("final_info", info))

    def render(self) -> Any:
        screen = self._screen[0].repeat(4, 0).repeat(4, 1)
        return screen if screen.ndim == 3 else np.stack([screen] * 3, axis=-1)
