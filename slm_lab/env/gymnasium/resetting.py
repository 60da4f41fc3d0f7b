"""A seeded reset that leaves nothing of the episodes before it."""

import sys
from typing import Any

from slm_lab.env.info import naming_reset_arguments
from slm_lab.space.seeds import derive_seed

_BOX2D_MODULES = {"bipedal_walker": "BipedalWalker", "car_racing": "CarRacing"}


def seeded_reset(env: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """An environment may draw from its own spaces too, which `reset` does not seed."""
    spaces = {
        id(space): space for layer in (env.unwrapped, env) for space in (layer.observation_space, layer.action_space)
    }
    for index, space in enumerate(spaces.values()):
        space.seed(derive_seed(seed, "space", index))
    _renew_box2d_world(env.unwrapped)
    with naming_reset_arguments():
        return env.reset(seed=seed)


def _renew_box2d_world(env: Any) -> None:
    """These two keep their world through a reset, and the order of its contacts depends on all that it has held."""
    for module, name in _BOX2D_MODULES.items():
        kind = getattr(sys.modules.get(f"gymnasium.envs.box2d.{module}"), name, None)
        if kind and isinstance(env, kind):
            env._destroy()
            if not env.world.bodyCount:  # a subclass may have put bodies of its own there
                env.world = type(env.world)(gravity=tuple(env.world.gravity))
