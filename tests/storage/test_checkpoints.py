import errno
import itertools
import json
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slm_lab
from slm_lab.storage import checkpoints as module
from slm_lab.storage.archive import read_archive
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.state import Ring
from tests.resuming import finished, outcome
from tests.support import blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")

SPEC = blocks("DQN", "CartPole-v1", 200, meta={"checkpoint_frequency": 100, "eval_episodes": 1, "log_frequency": 30})


def save(store, state, frame=0):
    store.save(state, frame)
    store.wait()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    return run, finished(SPEC, run)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 150), st.booleans()), min_size=1, max_size=6))
def test_a_ring_comes_back_whatever_was_written_between_checkpoints(tmp_path_factory, steps):
    folder, array, written = tmp_path_factory.mktemp("ring"), np.zeros((100, 2**13)), 0
    store = Checkpoints(folder)
    for count, reopen in steps:
        for _ in range(count):
            written += 1
            array[(written - 1) % 100] = written
        save(store, {"ring": Ring(array, written), "odd": [np.arange(6).reshape(2, 3).T, np.zeros(()), None, 2**100]})
        with closing(Checkpoints(folder)) as other:
            found = other.load()
        np.testing.assert_array_equal(found["ring"].array, array)
        np.testing.assert_equal(found["odd"], [np.arange(6).reshape(2, 3).T, 0, None, 2**100])
        if reopen:
            store.close()
            (store := Checkpoints(folder)).load()
    store.close()


def test_a_large_replay_is_not_written_again_and_only_two_checkpoints_stay(tmp_path, monkeypatch):
    sizes, write = [], module.write_atomically
    monkeypatch.setattr(module, "write_atomically", lambda path, data: (sizes.append(len(data)), write(path, data)))
    array = np.random.default_rng(0).random((4096, 1024))
    with closing(Checkpoints(tmp_path)) as store:
        save(store, Ring(array, 4096))
        assert sum(sizes) > 32 * 2**20
        for written in range(4097, 4101):
            sizes.clear()
            array[written - 4097] = 0
            save(store, Ring(array, written))
            assert sum(sizes) < 1.1 * 2**20
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["00000003.json", "00000004.json"]
    assert len(list((tmp_path / "parts").iterdir())) == 32 + 1 + 1


def test_a_ring_that_takes_anothers_place_shares_no_part_with_it(tmp_path):
    with closing(Checkpoints(tmp_path)) as store:
        for mark in (1, 2):
            save(store, Ring(np.full((100, 2**13), mark), 50 + mark))
        assert (store.load().filled == 2).all()


def test_each_write_of_a_run_fails_in_turn_and_it_still_resumes_exactly(whole, tmp_path, monkeypatch):
    """The disk fills half way through the n-th file, and stays full."""
    for failing in itertools.count():
        run, writes = tmp_path / str(failing), itertools.count()

        def write_bytes(path, data, writes=writes, failing=failing):
            with path.open("wb") as file:
                file.write(data if (fits := next(writes) < failing) else data[: len(data) // 2])
            if not fits:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", write_bytes)
            try:
                session_of(SPEC, run).run()
                break
            except slm_lab.RunError as error:
                assert "No space left on device" in str(error)
        assert not list(run.rglob("*.partial"))
        if (run / "spec.json").exists():
            slm_lab.Trial.resume(run).run()
            assert outcome(run) == whole[1], failing
            assert read_archive(run / "t0/s0/checkpoint/last.safetensors")["frame"] == 200
    assert failing > 15


def damage(path, how):
    data = path.read_bytes()
    if how == "gone":
        path.unlink()
    elif how == "newer":
        path.write_text(json.dumps(json.loads(data) | {"format": 99}))
    elif how == "edited":
        path.write_bytes(data.replace(b'"frame": 200', b'"frame": 201'))
    else:
        path.write_bytes(data[:-9] if how == "cut" else data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("target", "how", "message"),
    [
        ("manifest", "cut", "is damaged"),
        ("manifest", "edited", "is damaged"),
        ("manifest", "newer", "has the newer format 99"),
        ("part", "flipped", "is damaged"),
        ("part", "gone", "is missing"),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_one_before_is_offered(whole, target, how, message, tmp_path):
    run = shutil.copytree(whole[0], tmp_path / "run")
    manifest = max((run / "t0/s0/checkpoint").glob("*.json"))
    part = manifest.parent / "parts" / f"{json.loads(manifest.read_text())['small']}.safetensors"
    damage(manifest if target == "manifest" else part, how)
    summary = (run / "summary.json").read_bytes()
    with pytest.raises(slm_lab.SpecError, match=f"{message}.* at frame 100, is good: add --checkpoint previous"):
        slm_lab.Trial.resume(run, {"meta.workers": 2}).run()
    assert (run / "summary.json").read_bytes() == summary
    slm_lab.Trial.resume(run, {"meta.workers": 2}, fall_back=True).run()
    assert outcome(run) == whole[1]
    slm_lab.Trial.resume(run, {"meta.workers": 1}).run()  # the damaged one has been replaced


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_in_place_of_any_checkpoint_file_is_refused_and_never_run(whole, tmp_path):
    folder = whole[0] / "t0/s0/checkpoint"
    latest = max(folder.glob("*.json"))
    part = f"parts/{json.loads(latest.read_text())['small']}.safetensors"
    for index, name in enumerate([latest.name, part, "best.safetensors", "last.safetensors"]):
        run = shutil.copytree(whole[0], tmp_path / str(index))
        (run / "t0/s0/checkpoint" / name).write_bytes(pickle.dumps(Marker(tmp_path / "marker")))
        with pytest.raises(slm_lab.SpecError, match="is damaged"):
            slm_lab.load_policy(run, checkpoint=name[:4]) if index > 1 else slm_lab.Trial.resume(run).run()
    assert not (tmp_path / "marker").exists()


def test_results_are_not_started_over_when_their_checkpoints_or_rows_are_gone(whole, tmp_path):
    run = shutil.copytree(whole[0], tmp_path / "run")
    (run / "t0/s0/episodes.csv").write_text("a,e,b\n")
    with pytest.raises(slm_lab.SpecError, match=r"episodes\.csv had \d+ rows"):
        slm_lab.Trial.resume(run).run()
    shutil.rmtree(run / "t0/s0/checkpoint")
    with pytest.raises(slm_lab.SpecError, match="its checkpoints are gone"):
        slm_lab.Trial.resume(run).run()
