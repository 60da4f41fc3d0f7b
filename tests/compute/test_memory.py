import pytest

import slm_lab
from slm_lab.compute import memory
from tests.support import blocks, session_of


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """The file in which a container would find its limit."""
    monkeypatch.setattr(memory, "_LIMIT_FILES", (tmp_path / "memory.max",))
    return tmp_path / "memory.max"


def test_a_container_lowers_the_limit_and_never_raises_it(limit):
    whole = memory.usable_memory()
    for text, expected in (("max\n", whole), (f"{2**63 - 4096}\n", whole), ("1000\n", 1000)):
        limit.write_text(text)
        assert memory.usable_memory() == expected


def test_a_replay_counts_at_the_size_that_the_budget_lets_it_reach(limit):
    limit.write_text(str(10**8))
    large = {"memory": {"max_size": 10**7}}
    session_of(blocks("DQN", "CartPole-v1", 10**6, agent=large)).close()
    with pytest.raises(slm_lab.SpecError, match=r"memory\.max_size: 10,000,000 transitions need 0\.6 GB.* has 0\.1 GB"):
        session_of(blocks("DQN", "CartPole-v1", 10**8, agent=large))
