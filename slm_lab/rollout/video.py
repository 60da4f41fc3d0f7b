"""Showing and recording episodes."""

import logging
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from slm_lab.env.base import Env
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import writing

log = logging.getLogger(__name__)

MAX_GIF_PICTURES = 1000  # a GIF is put together in memory


def has_display() -> bool:
    return sys.platform in ("darwin", "win32") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise SpecError(f"a video's name ends in .gif or .mp4, and {path.name} does not")
    if path.suffix.lower() == ".mp4" and not find_spec("imageio_ffmpeg"):
        raise SpecError('MP4 needs an extra: pip install ".[video]". A .gif needs none.')


class Playable(Protocol):
    def run(self, seed: int, *, on_tick: Callable[[Env], None]) -> Columns: ...


def record(evaluator: Playable, seed: int, path: Path) -> Columns | None:
    """Write the episodes of an evaluator that renders to arrays. Returns them, or None if it cannot draw."""
    import imageio.v2 as imageio

    gif, partial = path.suffix.lower() == ".gif", path.with_name(f".partial.{path.name}")
    writer: Any = None
    count = 0

    def keep(env: Env) -> None:
        nonlocal writer, count
        count += 1
        if gif and count == MAX_GIF_PICTURES + 1:
            log.warning("The GIF has only the first %d steps. An MP4 has no limit.", MAX_GIF_PICTURES)
        if (gif and count > MAX_GIF_PICTURES) or (picture := env.render()) is None:
            return
        if writer is None:
            options: Any = (
                {"duration": max(1000 / env.fps, 20), "loop": 0} if gif else {"fps": env.fps, "macro_block_size": 2}
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            writer = imageio.get_writer(partial, **options)
        writer.append_data(np.array(picture))

    with writing(path):
        try:
            episodes = evaluator.run(seed, on_tick=keep)
            if writer is None:
                return None
            writer.close()
            partial.replace(path)
        finally:
            if writer is not None:
                writer.close()
            partial.unlink(missing_ok=True)
    return episodes
