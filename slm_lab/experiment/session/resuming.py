"""What a resumed session needs to find in its folder."""

import re
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Any

from slm_lab.experiment.assembly.formats import upgrade_checkpoint
from slm_lab.experiment.session.parts import SessionParts, Starts
from slm_lab.spec.errors import SpecError
from slm_lab.storage.archive import read_archive, split
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.saved_run import STARTS
from slm_lab.storage.state import capture
from slm_lab.storage.table import read_rows


def saved_starts(folder: Path) -> Starts | None:
    """A session keeps the weights that it started from, so that resuming needs no other run."""
    path = folder / "checkpoint" / STARTS
    return read_archive(path) if path.exists() else None


def check_checkpoint(folder: Path, session: SessionParts, fall_back: bool) -> None:
    """Refuse a session that could not go on, before anything in the run is touched."""
    with closing(Checkpoints(folder / "checkpoint")) as checkpoints:
        state = checkpoints.load(fall_back)
    if state is None:
        if (folder / "eval.csv").exists() and len((folder / "eval.csv").read_bytes().splitlines()) > 1:
            raise SpecError(f"{folder} has results, but its checkpoints are gone. Resuming would start it again.")
        return
    for name, table in state["training"]["journal"]["tables"].items():
        deque(read_rows(folder / f"{name}.csv", **table), maxlen=0)
    spec, saved = session.spec, _shapes(upgrade_checkpoint(state)["session"])
    for path, shape in _shapes(capture(session)).items():
        if saved.get(path) != shape:
            raise SpecError(
                f"{folder} was saved with other nets or spaces than its spec builds now: {path} had the shape "
                f"{saved.get(path)}, and has {shape}. Has the code of a net or an environment changed?"
            )
    for e, (clock, env) in enumerate(zip(state["session"]["clocks"], spec.env, strict=True)):
        if env.max_generation and env.max_generation < (told := state["session"]["loop"]["ticks"]):
            raise SpecError(f"{folder} is at generation {told:,} already", spec.spell(("env", e, "max_generation")))
        if env.frame_budget < min(clock["frame"], clock["budget"]):
            raise SpecError(f"{folder} is at frame {clock['frame']:,} already", spec.spell(("env", e, "max_frame")))


def _shapes(state: Any) -> dict[str, tuple[int, ...]]:
    """Those of a session's tensors and rows, which stay as they were built."""
    shapes: dict[str, tuple[int, ...]] = {}
    split(
        state, lambda path, array: shapes.update({path: array.shape} if re.search("/(tensors|arrays)/", path) else {})
    )
    return shapes
