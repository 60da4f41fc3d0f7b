from types import SimpleNamespace

import pytest

import slm_lab
from slm_lab.cli import modes
from slm_lab.compute import memory
from tests.support import blocks, session_of, write_spec


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """The file in which a container would find its limit."""
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("4:cpu,memory:/old/job\n0::/slurm/job/step\n")
    memory.usable_memory.cache_clear()
    yield tmp_path / "memory.max"
    memory.usable_memory.cache_clear()


@pytest.mark.parametrize("name", ["memory.max", "slurm/job/memory.max", "memory/old/job/memory.limit_in_bytes"])
def test_a_container_or_a_job_lowers_the_limit_and_never_raises_it(limit, name):
    whole, file = memory.usable_memory(), limit.parent / name
    file.parent.mkdir(parents=True, exist_ok=True)
    for text, expected in (("max\n", whole), (f"{2**63 - 4096}\n", whole), ("1000\n", 1000)):
        file.write_text(text)
        memory.usable_memory.cache_clear()
        assert memory.usable_memory() == expected


def test_a_replay_counts_at_the_size_that_the_budget_lets_it_reach(limit):
    limit.write_text(str(10**8))
    large = {"memory": {"max_size": 10**7}}
    session_of(blocks("DQN", "CartPole-v1", 10**6, agent=large)).close()
    with pytest.raises(slm_lab.SpecError, match=r"memory\.max_size: 10,000,000 transitions need 0\.6 GB.* has 0\.1 GB"):
        session_of(blocks("DQN", "CartPole-v1", 10**8, agent=large))


def test_the_replays_of_sessions_that_run_at_once_must_fit_together(limit, tmp_path, monkeypatch):
    limit.write_text(str(130 * 10**6))  # for two replays of 58 MB
    monkeypatch.setattr("slm_lab.experiment.runs.footprint.usable_cores", lambda: 8)
    spec = blocks("DQN", "CartPole-v1", 10**6, meta={"max_session": 3, "workers": None})
    search = spec | {"search": {"agent.algorithm.gamma__grid_search": [0.9]}}

    def check(**overrides):
        file = write_spec(tmp_path, spec)
        return modes._check(SimpleNamespace(spec=(file, "mine"), overrides=overrides, variables={}, trust=False))

    for start in (
        check,
        slm_lab.Trial(slm_lab.make_spec(spec), tmp_path / "run").run,
        slm_lab.Experiment(slm_lab.make_spec(search), tmp_path / "run").run,
    ):
        with pytest.raises(
            slm_lab.SpecError, match=r"meta\.workers: set this to 2 at most: the replays of \d sessions"
        ):
            start()
    assert not (tmp_path / "run").exists()
    assert check(**{"meta.workers": 2})["name"] == "mine"


@pytest.mark.parametrize(
    ("agent", "key"), [({"net": {"hid_layers": [32768] * 100}}, "net"), ({"share_weights": False}, "share_weights")]
)
def test_nets_that_cannot_fit_are_refused_before_they_are_built(limit, agent, key):
    limit.write_text(str(10**8))
    with pytest.raises(slm_lab.SpecError, match=f"agent.{key}: to be trained, .* parameters need"):
        session_of(blocks("PPO", "CartPole-v1", agent=agent, body={"num": 20_000}))


@pytest.mark.parametrize(
    "net",
    [
        {"type": "ConvNet", "conv_hid_layers": [[10**6, 1, 1, 0, 1]] * 2},
        {"type": "RecurrentNet", "rnn_hidden_size": 32768},
    ],
)
def test_so_are_convolutions_and_cells(limit, net):
    limit.write_text(str(10**8))
    with pytest.raises(slm_lab.SpecError, match=r"agent\.net: to be trained, .* parameters need"):
        session_of(blocks("PPO", "NameTheSide", agent={"net": net}, observations="image_in_dict"))


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [
        ({"name": "NES", "population": 10**7}, "population"),
        ({"name": "NES", "strategy": "snes", "hid_layers": [1000, 1000]}, "hid_layers"),
        ({"name": "NES", "hid_layers": [64, 64]}, "strategy"),
        ({"name": "TPG", "population": 10**5}, "population"),
    ],
)
def test_a_population_that_cannot_fit_is_refused(limit, algorithm, key):
    limit.write_text(str(10**8))
    with pytest.raises(slm_lab.SpecError, match=f"agent.algorithm.{key}: .* need"):
        session_of({"agent": {"algorithm": algorithm}, "env": {"name": "CartPole-v1", "max_generation": 1}})
