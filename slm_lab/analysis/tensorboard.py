"""A session's tables as TensorBoard scalars."""

import time
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from slm_lab.spec.errors import SpecError

KEYS = ("a", "e", "b", "frame")
MAX_BODIES = 16  # of each agent and environment; every body and metric is a chart


def import_tensorboard() -> tuple[ModuleType, ModuleType]:
    """Its writer and its events. Calling this early finds a missing package before any training."""
    try:
        writer = import_module("tensorboard.summary.writer.event_file_writer")
        return writer, import_module("tensorboard.compat.proto.event_pb2")
    except ModuleNotFoundError:
        message = 'TensorBoard is not installed. Install it with: pip install ".[tensorboard]"'
        raise SpecError(message, "meta", "tensorboard") from None


class Board:
    """Writes scalars tagged `<table>/<metric>/a0_e0_b0`, with the frame as the step."""

    def __init__(self, folder: Path) -> None:
        writer, self._events = import_tensorboard()
        self._writer = writer.EventFileWriter(str(folder), max_queue_size=1000, flush_secs=5)

    def add(self, table: str, block: Mapping[str, np.ndarray]) -> None:
        """Add rows, given as equally long columns. NaN cells are skipped."""
        metrics = {name: np.asarray(column, float) for name, column in block.items() if name not in KEYS}
        for row in np.flatnonzero(block["b"] < MAX_BODIES):
            a, e, b, frame = (int(block[key][row]) for key in KEYS)
            event = self._events.Event(wall_time=time.time(), step=frame)
            for name, column in metrics.items():
                if not np.isnan(column[row]):
                    event.summary.value.add(tag=f"{table}/{name}/a{a}_e{e}_b{b}", simple_value=column[row])
            self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()
