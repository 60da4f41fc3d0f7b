"""Recording an evaluation episode."""

from pathlib import Path

import numpy as np

from slm_lab.env.base import Env
from slm_lab.rollout.evaluation import Evaluator

MAX_PICTURES = 300


def record_gif(evaluator: Evaluator, seed: int, path: Path) -> bool:
    """Write the start of an episode, from an evaluator that renders to arrays. Returns whether it could draw."""
    import imageio.v3 as imageio

    pictures: list[np.ndarray] = []

    def keep(env: Env) -> None:
        if len(pictures) < MAX_PICTURES and (picture := env.render()) is not None:
            pictures.append(np.array(picture))

    evaluator.run(seed, on_tick=keep)
    if pictures:
        imageio.imwrite(path, np.stack(pictures), duration=30, loop=0)
    return bool(pictures)
