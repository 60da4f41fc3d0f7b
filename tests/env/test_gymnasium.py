import os

import gymnasium
import numpy as np
import psutil
import pytest

import slm_lab
from slm_lab.workers.process import WorkerError
from tests.support import algorithm_of, blocks, play, session_of

RECORDER = "tests.components:Recorder"
MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("way", ["process", "workers", *MODES])
def test_a_reset_is_never_a_transition(way, truncate, tmp_path):
    keys = {"env": "CounterVector", "mode": way} if way in MODES else {"stepping": way}
    session = session_of(blocks(RECORDER, frames=12, num_envs=2, truncate=truncate, info_keys=["t"], **keys), tmp_path)
    summary = session.run()["sessions"][0]
    seen = algorithm_of(session).transitions()
    assert summary["frames"] == len(seen["state"]) == 12
    assert (seen["next_state"] == seen["state"] + 1).all()
    assert (seen["truncated" if truncate else "terminated"] == (seen["state"][:, 0] == 2)).all()
    assert not seen["terminated" if truncate else "truncated"].any()
    episodes = slm_lab.load_run(tmp_path, "episodes")[0, 0, 0]
    assert episodes[["length", "total_reward", "t", "terminated"]].to_numpy().tolist() == [[3, 3, 3, not truncate]] * 4
    assert summary["bodies"][0]["eval_return"] == 3


def test_the_lab_copies_what_it_keeps():
    seen = algorithm_of(play(blocks(RECORDER, "ReusedBuffer", 6))).transitions()
    assert seen["next_state"].ravel().tolist() == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(
    ("keys", "length"),
    [
        ({"env": "tests.envs:RegisteredCounter-v0"}, 2),
        ({"env": "tests.envs:RegisteredCounter-v0", "kwargs": {"length": 9}, "max_t": 4}, 4),
        ({"length": 9, "max_t": 5}, 5),
        ({"length": 9, "wrappers": [{"name": "TimeLimit", "max_episode_steps": 6}]}, 6),
        ({"env": "CartPole-v1", "num_envs": 8, "max_t": 4}, 4),
    ],
)
def test_time_limits_truncate(keys, length):
    seen = algorithm_of(play(blocks(RECORDER, frames=64, **keys))).transitions()
    own = seen["truncated"][seen["row"] == 0]
    assert own[:length].tolist() == [False] * (length - 1) + [True]
    assert not seen["terminated"].any()


def test_each_body_has_its_own_copies_and_seeds():
    algorithm = algorithm_of(play(blocks(RECORDER, "CartPole-v1", 30, num_envs=2, body={"num": 3})))
    starts = np.concatenate([algorithm.transitions((0, 0, b))["state"][:2] for b in range(3)])
    assert len(np.unique(starts, axis=0)) == 6
    for b in range(3):
        assert (np.sign(algorithm.transitions((0, 0, b))["next_state"][-2:, 1]) == (1 if b % 2 else -1)).all()


def test_workers_give_the_results_of_one_process_and_then_exit(tmp_path):
    before = set(psutil.Process().children())
    summaries = [
        session_of(blocks("PPO", "Acrobot-v1", 300, num_envs=3, max_t=20, stepping=way), tmp_path / way).run()
        for way in ("process", "workers")
    ]
    for key in ("weights_sha256", "bodies"):
        assert summaries[0]["sessions"][0][key] == summaries[1]["sessions"][0][key]
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("env", "copies", "way"),
    [
        ("CartPole-v1", 2, "this process"),
        ("CartPole-v1", 8, "vector"),
        ("Slow", 2, "2 processes"),
        ("GlobalRandom", 2, "this process"),
    ],
)
def test_the_way_of_stepping_suits_the_environment(env, copies, way):
    session = session_of(blocks(env=env, frames=10_000, num_envs=copies, meta={"workers": 2}))
    assert way in session.envs[0].stepping
    session.close()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("raise", WorkerError, r"(?s)ZeroDivisionError: the physics broke.*Faulty\), copy 1"),
        ("constructor", WorkerError, "no licence server"),
        ("exit", slm_lab.RunError, "died, with exit status 3"),
    ],
)
def test_a_failing_worker_ends_the_run_and_leaves_no_child(fault, error, message, tmp_path):
    before = set(psutil.Process().children())
    spec = blocks(env="Faulty", num_envs=2, stepping="workers", fault=fault, at=5, only_in_child_of=os.getpid())
    with pytest.raises(error, match=message):
        session_of(spec, tmp_path).run()
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("length", [7, 100], ids=["on the last step", "mid-episode"])
@pytest.mark.parametrize("fault", ["reward:nan", "reward:inf", "observation:nan", "observation:-inf"])
def test_a_value_that_is_not_finite_stops_the_run_and_says_where(fault, length):
    kind, value = fault.split(":")
    with pytest.raises(slm_lab.RunError, match=rf"tests.envs:Faulty\), frame 7: .*{kind} is {value}"):
        play(blocks(env="Faulty", fault=fault, length=length))


def test_a_huge_finite_value_is_no_fault():
    assert play(blocks(env="Faulty", frames=10, fault="observation:1e30")).clocks[0].frame == 10


def test_an_action_outside_the_space_never_reaches_the_environment():
    with pytest.raises(slm_lab.RunError, match=r"chose \[2\], which is no action of Discrete\(2\)"):
        play(blocks("tests.components:OutOfRange"))


def test_a_recorded_episode_is_what_plain_gymnasium_gives():
    from slm_lab.space.seeds import derive_seed

    seen = algorithm_of(play(blocks(RECORDER, "FrozenLake-v1", 2))).transitions()
    env = gymnasium.make("FrozenLake-v1")
    cells = [env.reset(seed=derive_seed(derive_seed(0, "env", 0), 0, 0))[0], env.step(0)[0], env.step(0)[0]]
    assert [*seen["state"].argmax(1), seen["next_state"][-1].argmax()] == cells


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "LunarLander-v3", "Blackjack-v1", "Taxi-v4"])
def test_real_environments_train(name):
    assert algorithm_of(play(blocks("PPO", name, 64))).updates == 16


@pytest.mark.parametrize("name", ["Random", "PPO"])
def test_a_dict_mask_follows_the_order_of_its_space(name, tmp_path):
    assert session_of(blocks(name, "DictMask", 50), tmp_path).run()["status"] == "finished"  # the environment asserts


def test_what_an_environment_draws_besides_its_own_generator_is_seeded_too(tmp_path):
    def digest(folder, stepping, **meta):
        spec = blocks("PPO", "SelfSampling", 64, num_envs=2, stepping=stepping, meta=meta)
        return session_of(spec, tmp_path / folder).run()["sessions"][0]["weights_sha256"]

    assert digest("a", "process") == digest("b", "process", eval_frequency=20) == digest("c", "workers")


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"fault": "reset"}, slm_lab.SpecError, r"reset should return \(observation, info\)"),
        ({"fault": "shape"}, slm_lab.SpecError, r"shape \(2,\), but its space is"),
        ({"fault": "step"}, slm_lab.RunError, "step should return five values"),
        ({"fault": "late mask"}, slm_lab.RunError, "but reset does not"),
        ({"env": "FrozenLake-v1", "map_name": "9x9"}, slm_lab.SpecError, "kwargs: FrozenLake-v1 cannot be built"),
        (
            {"env": "CartPole-v1", "wrappers": ["ClipAction"]},
            slm_lab.SpecError,
            "wrappers.0: ClipAction cannot be built",
        ),
    ],
)
def test_a_common_mistake_in_an_environment_is_named(keys, error, message):
    with pytest.raises(error, match=message):
        play(blocks(**{"env": "OldStyle", **keys}))


def test_wrappers_get_the_tuples_and_arrays_that_json_lacks():
    wrappers = [
        {"name": "ReshapeObservation", "shape": [3, 1]},
        {"name": "RescaleAction", "min_action": [0], "max_action": [1]},
    ]
    group = play(blocks(env="Pendulum-v1", frames=2, wrappers=wrappers)).aeb_space.groups[0]
    assert (group.states.shape, group.actions.low.tolist()) == ((3, 1), [0])


@pytest.mark.parametrize(("workers", "stepping"), [(None, "in 16 processes"), (3, "in 3 processes")])
def test_copies_that_wait_get_a_process_each_whatever_the_cores(workers, stepping):
    session = session_of(blocks(env="Waiting", frames=10**5, num_envs=16, meta={"workers": workers}))
    assert session.envs[0].stepping == stepping
    session.close()
