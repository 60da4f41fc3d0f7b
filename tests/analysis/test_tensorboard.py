import sys

import numpy as np
import pytest

from slm_lab import SpecError
from slm_lab.analysis.tensorboard import MAX_BODIES, Board


def read(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def block(b, frame, **metrics):
    columns = {"a": [0] * len(b), "e": [1] * len(b), "b": b, "frame": [frame] * len(b), **metrics}
    return {name: np.array(column) for name, column in columns.items()}


def test_rows_come_back_as_scalars(tmp_path):
    pytest.importorskip("tensorboard")
    board = Board(tmp_path / "board")
    board.add("train", block([0, 1, MAX_BODIES], 100, loss=[0.5, np.nan, 9]))
    board.add("train", block([0, 1], 200, loss=[0.25, 2]))
    board.add("episodes", block([0], 150, terminated=[True]))
    board.add("eval", block([], 200, total_reward=[]))
    board.close()
    assert read(tmp_path / "board") == {
        "train/loss/a0_e1_b0": [(100, 0.5), (200, 0.25)],
        "train/loss/a0_e1_b1": [(200, 2)],
        "episodes/terminated/a0_e1_b0": [(150, 1)],
    }


def test_a_missing_package_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.event_file_writer", None)
    with pytest.raises(SpecError, match=r'meta.tensorboard: .* pip install "\.\[tensorboard\]"'):
        Board(tmp_path)
