import gc
import os

import pytest
import torch
from hypothesis import settings

from slm_lab.compute import build

os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
torch.set_num_threads(1)
build.OPTIONS["aot_inductor.precompile_headers"] = True  # they pay over the dozens of builds here
build.OPTIONS["aot_inductor.compile_wrapper_opt_level"] = "O0"  # of the code around the kernels, which computes nothing
settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # so that later collections skip all that has been imported


@pytest.fixture(autouse=True, scope="session")
def _own_compile_cache(tmp_path_factory):
    os.environ.setdefault("SLM_LAB_CACHE", str(tmp_path_factory.mktemp("cache")))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))  # where the key that signs runs is made


@pytest.fixture
def no_report(monkeypatch):
    """A report takes longer than a tiny run."""
    monkeypatch.setattr("slm_lab.experiment.runs.record.Record._write_report", lambda _: None)
