"""An agent with a replay trains while its environments step."""

import time
from contextlib import closing
from pathlib import Path

import pytest

import slm_lab
from slm_lab.agent.algorithm.dqn import DQN
from slm_lab.rollout.saved_agent import weights_sha256
from tests.envs import Counter
from tests.resuming import finished, outcome, stop_at
from tests.support import algorithm_of, blocks, play, session_of

pytestmark = pytest.mark.usefixtures("no_report")

EACH_TICK = {"algorithm": {"training_start_step": 0, "training_frequency": 2}, "memory": {"batch_size": 2}}


class Marking(Counter):
    """Each step leaves a file, which another process can see."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.steps = folder, 0

    def step(self, action):
        self.steps += 1
        Path(self.folder, str(self.steps)).touch()
        return super().step(action)


class Watching(DQN):
    """It trains only once the step that follows its transitions has been made."""

    def learn(self):
        mark = Path(self.context.envs[0].kwargs["folder"], str(self.progress.transitions // 2 + 1))
        deadline = time.monotonic() + 20
        while not mark.exists():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        super().learn()


def test_the_copies_step_while_it_trains(tmp_path):
    name, env = f"{__name__}:Watching", f"{__name__}:Marking"
    meta = {"overlap": True, "workers": 2}
    spec = blocks(name, env, 20, agent=EACH_TICK, meta=meta, num_envs=2, stepping="workers", folder=str(tmp_path))
    session = play(spec)
    session.close()
    assert session.envs[0].stepping == "in 1 other process, while this one trains"
    assert algorithm_of(session).updates == 9


def test_copies_take_no_other_call_while_they_step():
    session = session_of(blocks("DQN", meta={"overlap": True, "workers": 2}, num_envs=2, stepping="workers"))
    session.begin()
    session.envs[0].begin_step()
    with closing(session), pytest.raises(slm_lab.RunError, match="the copies are stepping"):
        session.set_env_attr("length", 3)


@pytest.mark.parametrize(("overlap", "updates"), [(False, [1, 2, 3]), (True, [0, 1, 2])])
def test_it_trains_a_tick_later(overlap, updates):
    session, seen = session_of(blocks("DQN", agent=EACH_TICK, meta={"overlap": overlap}, num_envs=2)), []
    session.begin()
    for _ in updates:
        session.loop.tick()
        seen.append(algorithm_of(session).updates)
    assert seen == updates and session.aeb_space.groups[0].loss[0] > 0


@pytest.mark.parametrize("algorithm", ["DQN", "SoftActorCritic"])
def test_the_result_is_the_same_on_any_workers_and_in_a_loop_that_gives_it_no_turn(algorithm):
    def trained(workers, has_turn=True):
        keys = {"num_envs": 4, "normalize_obs": True, "stepping": "workers" if workers > 1 else "auto"}
        session = session_of(blocks(algorithm, "CartPole-v1", meta={"overlap": True, "workers": workers}, **keys))
        if not has_turn:
            session.agents[0].while_stepping = lambda: None
        session.begin()
        for _ in range(40):
            session.loop.tick()
        session.close()
        assert algorithm_of(session).updates == 23
        return weights_sha256([session.weights()])

    assert trained(1) == trained(3) == trained(1, has_turn=False)


def test_it_resumes_exactly(tmp_path, monkeypatch):
    spec = blocks("DQN", "CartPole-v1", 300, meta={"overlap": True, "eval_episodes": 1}, num_envs=2)
    stop_at(66, session_of(spec, tmp_path / "stopped").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "stopped").run()
    assert outcome(tmp_path / "stopped") == finished(spec, tmp_path / "whole")


@pytest.mark.parametrize(
    ("meta", "overlaps"), [({}, True), ({"defaults": "classic"}, False), ({"format": 2}, False), ({"format": 1}, False)]
)
def test_only_a_new_run_with_tuned_defaults_does_it_unasked(meta, overlaps):
    spec = {"agent": {"algorithm": {"name": "DQN"}}, "env": {"name": "CartPole-v1", "max_frame": 100}, "meta": meta}
    session = session_of(spec)
    session.close()
    assert session.meta.overlap is algorithm_of(session).trainer.overlaps is overlaps
