"""Every private name of ale-py that the lab uses."""

from typing import Any

import gymnasium

_REMEMBERED_LOADS = 256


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


def bare_game(env: Any) -> Any:
    """The Atari game inside, if there is one and no wrapper around it reads its screens."""
    while type(env) in (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.TimeLimit):
        env = env.env
    return env if type(env).__module__ == "ale_py.env" and hasattr(env, "_get_obs") else None


def screen_of(game: Any) -> Any:
    return game._get_obs()


def step_unseen(env: gymnasium.Env[Any, Any], game: Any, action: Any) -> Any:
    """An Atari game's step would fetch its screen, used or not, and it has no option against that."""
    game._get_obs = lambda: None
    try:
        return env.step(action)
    finally:
        del game._get_obs
