import json

import numpy as np
import pandas as pd
import pytest

import slm_lab
from slm_lab.experiment.assembly import resolve
from slm_lab.storage.archive import read_archive
from tests.support import algorithm_of, blocks, session_of

RECORDER = "tests.components:Recorder"


def run(spec, out):
    session = session_of(spec, out)
    return session, session.run()["sessions"][0]


@pytest.mark.parametrize(
    ("name", "env"),
    [("PPO", "CartPole-v1"), ("DQN", "CartPole-v1"), ("CrossQ", "Pendulum-v1"), ("PPO", "GlobalRandom")],
)
def test_one_seed_gives_one_result_with_evaluation_on_or_off(name, env, tmp_path):
    def digest(folder, **meta):
        spec = blocks(name, env, 400, num_envs=8, max_t=30, normalize_obs=True, normalize_reward=True, meta=meta)
        return run(spec, tmp_path / folder)[1]["weights_sha256"]

    assert digest("off") == digest("on", eval_frequency=100, log_frequency=7) != digest("other", seed=1)


def test_the_run_folder_holds_what_python_sees(tmp_path):
    meta = {"eval_frequency": 100, "eval_episodes": 3, "final_eval_episodes": 7, "log_frequency": 60}
    session, entry = run(blocks("DQN", frames=300, body={"num": 2}, info_keys=["t"], meta=meta), tmp_path)
    for table in ("train", "eval"):
        from_disk, live = slm_lab.load_run(tmp_path, table), slm_lab.get_session_data(session, table)
        assert list(from_disk) == list(live) == [(0, 0, 0), (0, 0, 1)]
        for aeb, frame in live.items():
            pd.testing.assert_frame_equal(from_disk[aeb], frame, check_exact=True)
    body = session.aeb_space.body_space.data[0, 0, 1]
    assert body.eval_df[["frame", "episodes", "total_reward", "t"]].to_numpy().tolist() == [
        [100, 3, 3, 3],
        [200, 3, 3, 3],
        [300, 7, 3, 3],
    ]
    assert body.train_df[["frame", "epi", "total_reward_ma"]].to_numpy().tolist() == [
        [60 * k, 10 * k, 3] for k in range(1, 6)
    ]
    assert body.train_df.explore_var.iloc[-1] == 0.05
    assert len(body.memory) == 300

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["sessions"]) == (3, "finished", [entry])
    assert (entry["frames"], entry["updates"]) == (300, 59)
    assert entry["bodies"][1] == {"aeb": [0, 0, 1], "episodes": 7, "eval_return": 3, "metrics": {"t": 3}}
    assert len(pd.read_csv(tmp_path / "curves.csv")) == 6
    assert (tmp_path / "graph" / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    saved = read_archive(tmp_path / "t0/s0/checkpoint/last.safetensors")
    np.testing.assert_equal(saved["agents"][0]["weights"], session.agents[0].algorithm.weights())


def test_the_recorded_spec_gives_the_same_run_though_the_seed_was_drawn(tmp_path):
    _, first = run(blocks("PPO", "CartPole-v1", 200, meta={"seed": None}), tmp_path / "a")
    again = slm_lab.Session(slm_lab.load_spec(tmp_path / "a" / "spec.json", "spec"), tmp_path / "b").run()["sessions"][
        0
    ]
    assert (again["seed"], again["weights_sha256"]) == (first["seed"], first["weights_sha256"])


def test_a_run_is_never_overwritten(tmp_path):
    run(blocks(frames=3), tmp_path)
    before = (tmp_path / "summary.json").read_bytes()
    with pytest.raises(slm_lab.SpecError, match="never overwritten"):
        run(blocks(frames=6), tmp_path)
    assert (tmp_path / "summary.json").read_bytes() == before


def test_evaluation_starts_afresh_and_its_frames_line_up_across_seeds(tmp_path):
    session, _ = run(blocks(RECORDER, frames=20, meta={"eval_frequency": 10}), tmp_path / "counter")
    assert algorithm_of(session).first_states == [0, 1, 2] * 20
    for seed in (0, 1):
        session, _ = run(
            blocks(env="CartPole-v1", frames=1000, num_envs=8, meta={"seed": seed, "eval_frequency": "auto"}),
            tmp_path / str(seed),
        )
        assert session.aeb_space.bodies[0].eval_df.frame.tolist() == list(range(100, 1001, 100))


def test_evaluation_counts_long_episodes_as_much_as_short_ones(tmp_path):
    _, entry = run(blocks(env="CartPole-v1", frames=1, meta={"eval_episodes": 1001}), tmp_path)
    assert entry["bodies"][0]["episodes"] == 1001
    assert entry["bodies"][0]["eval_return"] == pytest.approx(22.3, abs=1.2)


def test_evaluation_of_an_endless_environment_ends(tmp_path, caplog):
    _, entry = run(blocks(frames=1, length=-1, meta={"eval_episodes": 1}), tmp_path)
    assert entry["bodies"][0]["eval_return"] == 10_000
    assert "eval_max_t" in caplog.text


def test_scores_are_the_environments_own_rewards(tmp_path):
    session, entry = run(blocks("DQN", frames=30, reward_scale=0.01, normalize_reward=True), tmp_path)
    assert entry["bodies"][0]["eval_return"] == session.aeb_space.bodies[0].train_df.total_reward.item() == 3


@pytest.mark.parametrize(("goal", "frames"), [(3, 10), (3.5, 50)])
def test_stop_return(goal, frames, tmp_path):
    session, entry = run(blocks(frames=50, meta={"eval_frequency": 10, "stop_return": goal}), tmp_path)
    assert entry["frames"] == session.aeb_space.bodies[0].train_df.frame.item() == frames
    assert len(session.aeb_space.bodies[0].eval_df) == frames // 10


@pytest.mark.parametrize(("meta", "frequency"), [({}, 5000), ({"eval_episodes": 2}, 1000)])
def test_frequent_evaluation_is_thinned_unless_episodes_are_set_too(meta, frequency, caplog):
    assert session_of(blocks(frames=100_000, meta={"eval_frequency": 1000, **meta})).meta.eval_frequency == frequency
    assert ("Evaluating every 5000" in caplog.text) == (not meta)


@pytest.mark.parametrize(
    ("frames", "compiler", "compiles"), [(1000, True, False), (10**7, True, True), (10**7, False, False)]
)
def test_auto_compiles_long_runs_where_there_is_a_compiler(frames, compiler, compiles, monkeypatch, caplog):
    if not compiler:
        monkeypatch.setenv("CXX", "no-such-compiler")
    assert resolve.has_cpp_compiler() == compiler
    assert session_of(blocks("PPO", frames=frames, meta={"compile": "auto"})).meta.compile is compiles
    assert ("No C++ compiler" in caplog.text) == (not compiler)


def test_a_failure_is_recorded_with_the_rows_so_far(tmp_path):
    with pytest.raises(ZeroDivisionError, match=r"Faulty\), frame 6"):
        run(blocks(env="Faulty", fault="raise", meta={"log_frequency": 2}), tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert slm_lab.load_run(tmp_path, "train")[0, 0, 0].frame.tolist() == [2, 4, 6]


def test_environments_keep_their_own_speeds_and_budgets(tmp_path):
    spec = blocks(RECORDER)
    spec["env"] = [spec["env"] | {"max_frame": 9, "clock_speed": 3}, spec["env"] | {"max_frame": 6}]
    session, entry = run(spec, tmp_path)
    assert (entry["frames"], session.loop.ticks) == (15, 18)
    for e, episodes in enumerate([3, 2]):
        assert algorithm_of(session).transitions((0, e, 0))["state"].ravel().tolist() == [0, 1, 2] * episodes


def test_agents_side_by_side_learn_in_environments_that_they_share(tmp_path):
    spec = blocks(env="NameTheSide", frames=1500, num_envs=2)
    spec |= {"agent": [blocks(name)["agent"] for name in ("PPO", "DQN", "Random")], "env": [spec["env"]] * 2}
    returns = [body["eval_return"] for body in run(spec, tmp_path)[1]["bodies"]]
    assert returns[:4] == [1] * 4
    assert max(returns[4:]) < 1


def test_a_trial_runs_distinct_seeds_each_of_which_can_be_run_alone(tmp_path):
    spec = blocks("PPO", "CartPole-v1", 64, meta={"max_session": 2})
    first, second = slm_lab.Trial(slm_lab.Spec.model_validate(spec), tmp_path / "trial").run()["sessions"]
    _, alone = run(blocks("PPO", "CartPole-v1", 64, meta={"seed": second["seed"]}), tmp_path / "alone")
    assert first["weights_sha256"] != second["weights_sha256"] == alone["weights_sha256"]
    assert len(slm_lab.load_run(tmp_path / "trial", session=1)) == 1


def test_the_recorded_spec_keeps_infinities_and_arrays(tmp_path):
    run(blocks(frames=1, max_t=1, kwargs={"length": np.inf, "truncate": np.array([1])}), tmp_path)
    assert slm_lab.load_spec(tmp_path / "spec.json", "spec").env[0].kwargs == {"length": np.inf, "truncate": [1]}


@pytest.mark.parametrize("kind", ["Session", "Trial", "Experiment"])
@pytest.mark.parametrize("given", [blocks(), "demo.json"])
def test_what_is_not_yet_a_spec_is_refused_with_the_way_to_make_one(kind, given):
    with pytest.raises(TypeError, match=r"make_spec.*load_spec"):
        getattr(slm_lab, kind)(given)
