import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("mlagents_envs") else ["test_*.py"]


@pytest.fixture
def stage(tmp_path):
    from tests.unity.support import Stage

    stage = Stage(tmp_path)
    yield stage
    assert not stage.survivors()
