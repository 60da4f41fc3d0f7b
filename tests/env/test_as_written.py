"""An environment as its author wrote it gives the right answer, or a message that says why not."""

import itertools
import json
import os
import sys

import gymnasium
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from slm_lab.env.random_play import RandomPlay
from slm_lab.rollout.export import to_onnx
from slm_lab.space.observations import StateCodec
from slm_lab.storage.archive import read_archive
from tests.env.habits import GIVEN, DoorsByObservation
from tests.resuming import finished, outcome, stop_at
from tests.support import algorithm_of, blocks, record, run_cli, session_of, write_spec
from tests.unity.support import free_port

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytestmark = pytest.mark.usefixtures("no_report")

TWO_EVALUATIONS = {"eval_frequency": 30}


def habit(name, algorithm="Random", frames=60, **keys):
    """A spec that leaves the lab to find everything out."""
    seats = {"kind": "pettingzoo"} if "Seats" in name or name == "League" else {}
    return blocks(algorithm, f"tests.env.habits:{name}", frames, **{"isolation": "auto", **seats, **keys})


def quick(name, *arguments, **keys):
    return habit(name, *arguments, isolation="none", **keys)


def train(spec, run):
    [entry] = session_of(spec, run).run()["sessions"]
    return entry


def cli(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments)])
    assert done.exit_code == 0, done.output
    return done.stdout


def scored_again(run, *arguments):
    return cli(f"eval@{run}", *arguments).splitlines()[1]


def returns(run):
    """Of every episode of training, every evaluation and the baseline."""
    tables = [run / "t0/s0/episodes.csv", run / "t0/s0/eval.csv", run / "t0/baseline.csv"]
    rows = [pd.read_csv(path) for path in tables]
    rows[0] = rows[0][rows[0].terminated]
    return {value for table in rows for value in table.total_reward}


@pytest.mark.parametrize(
    "spec",
    [
        habit("DoorsByMethod", "PPO"),
        quick("DoorsByObservation", "DQN", 100),
        quick("Doors", "PPO", wrappers=["tests.env.habits.Masker", "RecordEpisodeStatistics"]),
        quick("doors_vector", "PPO", num_envs=2),
        habit("three_doors", "PPO"),
        quick("flattened_doors", "PPO"),
        quick("stacked_doors", "PPO"),
        quick("informing_doors_vector", num_envs=2),
    ],
    ids=[
        "method",
        "observation",
        "wrapper",
        "vector",
        "vector of a fixed size",
        "flattened",
        "stacked",
        "two in a vector",
    ],
)
def test_a_mask_is_obeyed_wherever_it_is_kept(spec, tmp_path):
    train(spec, tmp_path)  # the environment asserts
    assert returns(tmp_path) == {4}
    assert "Return 4.0 over 10 " in scored_again(tmp_path)


def test_masks_reach_extraction_a_dataset_and_a_loaded_policy(tmp_path):
    dataset = record(tmp_path / "data", "tests.env.habits:DoorsByObservation")
    train(quick("DoorsByObservation", "BehaviorCloning", 5, agent={"memory": {"dataset": dataset}}), tmp_path / "run")
    policy, env = slm_lab.load_policy(tmp_path / "run"), DoorsByObservation()
    assert [env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(30)] == [1] * 30
    with slm_lab.Extractor("tests.env.habits:DoorsByMethod", seed=0) as extractor:
        assert extractor.statistics(20).total_reward.tolist() == [4] * 20


def test_a_game_may_keep_its_masks_in_a_method(tmp_path):
    train(quick("SeatsByMethod", "PPO"), tmp_path)
    assert returns(tmp_path) == {0}


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("Emulator", {"num_envs": 2}, "a second one in the same process failed with ZeroDivisionError"),
        ("Emulator", {"aborts": True}, "died, with exit status 9"),
        ("OnOneClock", {"num_envs": 2}, "stepping one copy changes another"),
        ("OnOneClock", {"noisy": True}, "stepping one copy changes another"),
        ("the_counter", {"num_envs": 2}, "every copy is the same object"),
        ("SeatsOnOneClock", {"num_envs": 2}, "stepping one copy changes another"),
    ],
)
def test_copies_that_are_not_independent_get_a_process_each(name, keys, reason, tmp_path):
    session = session_of(habit(name, meta=TWO_EVALUATIONS, **keys), tmp_path)
    assert "in a process each" in session.envs[0].stepping and reason in session.envs[0].stepping
    session.run()
    assert returns(tmp_path) == {3}
    assert session.spec.env[0].isolation == "process"


def test_chance_is_not_taken_for_dependence_but_is_recorded(tmp_path):
    session = session_of(habit("Noisy"), tmp_path)
    assert session.envs[0].stepping == "in this process"
    assert "One seed does not give one run" in session.run()["sessions"][0]["caveats"]["unrepeatable"]
    assert "One seed does not give one run" in slm_lab.write_report(tmp_path).read_text()


@pytest.mark.parametrize("name", ["Licensed", "Robot", "LicensedSeats"])
def test_all_take_turns_on_a_copy_that_is_the_only_one_on_the_machine(name, tmp_path, monkeypatch):
    keys = {"arm": str(tmp_path / "arm")} if name == "Robot" else {"port": free_port()}
    spec = habit(name, "PPO", 70, meta={"eval_frequency": 20, "workers": 2}, **keys)
    assert "take turns" in cli(write_spec(tmp_path, spec), "mine", "check")
    spec["env"]["isolation"] = "machine"
    expected = finished(spec, tmp_path / "whole")
    assert returns(tmp_path / "whole") == {3}
    stop_at(45, session_of(spec, tmp_path / "run").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == expected
    assert "return 3.0" in scored_again(tmp_path / "run").lower()


def test_the_only_copy_serves_two_seeds_evolution_and_extraction_and_two_copies_are_refused(tmp_path):
    spec = habit("Licensed", port=free_port(), meta={"max_session": 2, "workers": 2})
    summary = slm_lab.Trial(slm_lab.Spec.parse(spec), tmp_path / "seeds").run()
    assert [entry["score"] for entry in summary["sessions"]] == [3, 3]
    evolving = spec | {"agent": {"algorithm": {"name": "NES", "population": 4}}}
    assert train(evolving, tmp_path / "evolved")["score"] == 3
    with slm_lab.Extractor(spec["env"], workers=2) as extractor:
        assert extractor.statistics(3).total_reward.tolist() == [3] * 3
    with pytest.raises(slm_lab.SpecError, match=r"num_envs: only one copy of .* can exist \(a second one in another"):
        session_of(spec | {"env": spec["env"] | {"num_envs": 2}})


def test_an_instance_that_no_other_process_can_have_is_shared_in_turns_and_not_closed_early(tmp_path, monkeypatch):
    from tests.env.habits import Licensed

    env = Licensed(free_port())
    env.step = lambda action, step=env.step: (env.licence.getsockname(), step(action))[1]
    monkeypatch.setattr(sys.modules["__main__"], "make", lambda: env, raising=False)
    train(blocks(env="__main__:make", frames=60, meta=TWO_EVALUATIONS, isolation="auto"), tmp_path)
    assert returns(tmp_path) == {3}


RESUMED = {"eval_frequency": 400, "checkpoint_frequency": 300}


@pytest.mark.parametrize("marks", [0.005, np.inf], ids=["few marks", "a mark at every anchor"])
@pytest.mark.parametrize(
    "spec",
    [
        quick("School", "PPO", 1300, meta=RESUMED),
        quick("School", frames=2600, meta=RESUMED, num_envs=2, stepping="workers"),
        quick("Tangled", frames=1300, meta=RESUMED),
        quick("Telling", frames=1300, meta=RESUMED),
        habit("Careless", frames=1300, meta=RESUMED),
        quick("League", frames=1300, meta=RESUMED),
        blocks(env="Hopper-v5", frames=1300, meta=RESUMED, wrappers=["tests.env.habits:Wind"], isolation="none"),
    ],
    ids=["containers", "in workers", "shared objects", "get_state", "global generator", "a game", "a wrapper"],
)
def test_what_outlives_an_episode_resumes_exactly(spec, marks, tmp_path, monkeypatch):
    monkeypatch.setattr("slm_lab.env.copy._SNAPSHOT_SHARE", marks)
    expected = finished(spec, tmp_path / "whole")
    stop_at(620, session_of(spec, tmp_path / "run").run, monkeypatch)
    stop_at(1250, slm_lab.Trial.resume(tmp_path / "run").run, monkeypatch, ZeroDivisionError())
    [entry] = slm_lab.Trial.resume(tmp_path / "run").run()["sessions"]
    assert outcome(tmp_path / "run") == expected
    assert "inexact_resume" not in entry["caveats"]


def test_an_unseeded_generator_goes_on_from_where_it_was(tmp_path, monkeypatch):
    stop_at(40, session_of(habit("Careless", seeded=False), tmp_path / "run").run, monkeypatch)
    for fork in "ab":
        [entry] = slm_lab.Trial.resume(tmp_path / "run", out=tmp_path / fork).run()["sessions"]
        assert list(entry["caveats"]) == ["unrepeatable"]
    assert outcome(tmp_path / "a")["t0/s0/episodes.csv"] == outcome(tmp_path / "b")["t0/s0/episodes.csv"]


def test_a_copy_that_takes_over_as_an_episode_ends_goes_on_as_the_first_does():
    first, other = (RandomPlay(slm_lab.Spec.parse(quick("Counter", length=3)).env[0], 0) for _ in range(2))
    first.play(0, 3)
    other.reset(1)
    assert other.take_position(first.position())
    assert other.step().tolist() == first.step().tolist()


def test_a_resume_that_is_not_exact_stays_on_record(tmp_path, monkeypatch):
    monkeypatch.setattr("slm_lab.env.copy._SNAPSHOT_SHARE", np.inf)
    stop_at(620, session_of(quick("Hidden", frames=700), tmp_path).run, monkeypatch)
    slm_lab.Trial.resume(tmp_path).run()
    [entry] = slm_lab.Trial.resume(tmp_path, {"env.max_frame": 710}).run()["sessions"]
    assert "At frame 620" in entry["caveats"]["inexact_resume"]
    assert "The resume is not exact" in slm_lab.write_report(tmp_path).read_text()


def test_what_cannot_be_saved_is_named_though_the_replay_agrees(tmp_path, monkeypatch):
    monkeypatch.setattr("slm_lab.env.copy._SNAPSHOT_SHARE", np.inf)
    stop_at(620, session_of(quick("Unsavable", frames=700), tmp_path).run, monkeypatch)
    caveat = slm_lab.Trial.resume(tmp_path).run()["sessions"][0]["caveats"]["inexact_resume"]
    assert all(name in caveat for name in ("stages", "Unsavable.resets", "Unsavable.get_state()"))


def test_nodes_that_are_shared_many_times_over_are_not_read_once_for_each_path(tmp_path):
    assert train(quick("Lattice", meta={"eval_episodes": 1}), tmp_path)["score"] == 3


def test_data_that_does_not_change_is_never_written(tmp_path):
    train(quick("School", rows=10**6, meta={"checkpoint_frequency": 20}), tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 500_000


@pytest.mark.parametrize(("name", "named"), [("School", "lessons"), ("Promoted", "level"), ("CountsEpisodes", None)])
def test_a_level_that_evaluation_has_not_reached_is_named(name, named, tmp_path):
    caveats = train(quick(name, frames=1000), tmp_path)["caveats"]
    assert named in caveats["levels_differ"].partition("differ in")[2] if named else not caveats


def ships_with_gymnasium(spec):
    return str(spec.entry_point).startswith(tuple(f"gymnasium.envs.{own}" for own in GYMNASIUM_FAMILIES))


GYMNASIUM_FAMILIES = ("classic_control", "box2d", "toy_text", "mujoco", "phys2d", "tabular")


@pytest.mark.parametrize("name", [name for name, spec in gymnasium.registry.items() if ships_with_gymnasium(spec)])
def test_every_environment_of_gymnasium_resumes_exactly(name, tmp_path, monkeypatch):
    if name.startswith(("phys2d", "tabular")):
        pytest.importorskip("jax")
    if name == "Pusher-v4":
        pytest.skip("Gymnasium builds it only with MuJoCo 2")
    monkeypatch.setattr("slm_lab.env.gymnasium.copies.ANCHOR_STEPS", 20)
    monkeypatch.setattr("slm_lab.rollout.baseline._EPISODES", 1)
    monkeypatch.setattr("slm_lab.rollout.baseline._ROUND", 1)
    steps = 25 if name.startswith("CarRacing") else 60
    spec = blocks(env=name, frames=5 * steps, max_t=steps, meta={"eval_episodes": 1, "eval_max_t": 1})
    expected = finished(spec, tmp_path / "whole")
    stop_at(int(3.9 * steps), session_of(spec, tmp_path / "run").run, monkeypatch)
    [entry] = slm_lab.Trial.resume(tmp_path / "run").run()["sessions"]
    assert outcome(tmp_path / "run") == expected
    assert "inexact_resume" not in entry["caveats"]


def test_arguments_come_back_as_they_went_in(tmp_path):
    spec = slm_lab.make_spec(quick("Given", kwargs={"name": "all", "value": GIVEN["all"]}))
    assert slm_lab.Trial(spec, tmp_path).run()["sessions"][0]["score"] == 3
    json.loads((tmp_path / "spec.json").read_text(), parse_constant=pytest.fail)
    assert "Return 3.0" in scored_again(tmp_path / "spec.json")
    assert slm_lab.Trial.resume(tmp_path, {"env.max_frame": 90}).run()["sessions"][0]["score"] == 3
    assert repr(slm_lab.load_spec(tmp_path / "spec.json", "spec").env[0].kwargs["value"]) == repr(GIVEN["all"])


def test_a_dataclass_among_the_arguments_comes_back_in_a_new_process(tmp_path):
    from tests.env.habits import Syllabus

    train(quick("Given", kwargs={"name": "other", "value": Syllabus(3)}), tmp_path)
    done = run_cli(f"check@{tmp_path}")
    assert done.returncode == 0, done.stderr


def test_a_search_keeps_the_types_of_its_values(tmp_path):
    from tests.search.support import search

    spec = quick("Given", kwargs={"name": "other", "value": 0}, meta={"leaders": 0})
    assert (
        search(spec | {"search": {"env.value__grid_search": [[5, 5], (5, 5)]}}, tmp_path)["search"]["best_trial"] == 1
    )
    assert "Return 3.0" in scored_again(tmp_path)


def test_what_a_spec_cannot_hold_is_refused_by_name_until_it_is_given_again(tmp_path):
    prices = pd.DataFrame({"close": [1, 2]})
    train(quick("Given", kwargs={"name": "other", "value": {"prices": prices}}), tmp_path)
    refused = CliRunner().invoke(app, [f"eval@{tmp_path}"])
    assert refused.exit_code == 2 and "env.kwargs.value.prices: was a pandas.DataFrame" in refused.stderr
    summary = slm_lab.Trial.resume(tmp_path, {"env.value.prices": prices, "env.max_frame": 70}).run()
    assert summary["sessions"][0]["frames"] == 70


@pytest.mark.parametrize(
    ("shape", "bright", "seen"),
    [([5], 3, 3), ([7, 7, 3], 3, 3), ([7, 7, 3], 255, 1), ([40, 40], 3, 3 / 255)],
    ids=["flat codes", "a grid of codes", "a small picture", "a dark screen"],
)
@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_only_images_are_scaled(shape, bright, seen, isolation, tmp_path):
    import torch

    session = session_of(habit("Coded", "PPO", 16, shape=shape, bright=bright, isolation=isolation), tmp_path)
    session.run()
    state = torch.full((1, *shape), bright, dtype=torch.uint8)
    for learner in (algorithm_of(session), slm_lab.load_policy(tmp_path).learner):
        assert learner.reader(state).unique().tolist() == [pytest.approx(seen)]


def test_a_run_of_format_1_and_its_heirs_read_their_environment_as_it_did(tmp_path):
    old = quick("Coded", "PPO", 16, shape=[5], meta={"format": 1})
    train(old, tmp_path / "old")
    recorded = json.loads((tmp_path / "old/spec.json").read_text())
    for block, key in [("env", "scale_bytes"), ("env", "mask_sources"), ("meta", "format"), ("meta", "eval_budget")]:
        del recorded["spec"][block][key]
    (tmp_path / "old/spec.json").write_text(json.dumps(recorded))
    new = quick("Coded", "PPO", 32, shape=[5])
    heir = quick("Coded", "PPO", 16, shape=[5], agent={"init_from": str(tmp_path / "old")})
    for session in (
        slm_lab.Trial.resume(tmp_path / "old").session,
        slm_lab.Trial.resume(tmp_path / "old", spec=slm_lab.Spec.parse(new)).session,
        session_of(heir),
    ):
        assert session.aeb_space.groups[0].states.parts[0].divisor == 255
    assert session_of(new).aeb_space.groups[0].states.parts[0].divisor == 1
    assert slm_lab.Trial.resume(tmp_path / "old").spec.env[0].mask_sources == ["info"]


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"cells": [1, 256]}, r"entry 1 of the observation\['cells'\] is 256"),
        ({"cells": [-1, 2]}, r"entry 0 of the observation\['cells'\] is -1"),
        ({"cells": [1]}, r"observation\['cells'\] is int64 of shape \(1,\).* of shape \(2,\)"),
        ({"pose": [[0] * 2] * 3}, r"observation\['pose'\] is int64 of shape \(3, 2\).* of shape \(2, 3\)"),
        ({"reward": {"speed": 1}}, "the reward is {'speed': 1}, and must be one number"),
    ],
)
def test_a_late_fault_in_what_a_step_returns_stops_training_and_extraction(late, message, tmp_path):
    spec = quick("Spoiled", frames=100, late=late)
    with pytest.raises(slm_lab.RunError, match=f"frame 79: {message}"):
        train(spec, tmp_path)
    with slm_lab.Extractor(spec["env"], workers=1) as extractor, pytest.raises(Exception, match=message):
        extractor.statistics(40)


def test_a_box_is_never_broadcast_or_wrapped():
    for space, observation in [
        (gymnasium.spaces.Box(0, 9, (2,)), np.ones(1, np.float32)),
        (gymnasium.spaces.Box(0, 255, (2,), np.uint8), np.array([0, 256])),
        (gymnasium.spaces.MultiDiscrete([3, 3]), np.array([0, 1.5])),
    ]:
        codec = StateCodec(space)
        states = np.zeros((3, *codec.shape), codec.dtype)
        with pytest.raises(slm_lab.RunError):
            codec.write(states, 0, observation)
        with pytest.raises(slm_lab.RunError):
            codec.write_batch(states, np.stack([observation] * 3))


def test_the_last_observation_may_be_none_only_at_a_termination(tmp_path):
    assert train(quick("Vanishing", "PPO"), tmp_path / "run")["score"] == 3
    assert slm_lab.Extractor(quick("Vanishing")["env"]).episode().observations.ravel().tolist() == [0, 1, 2, 2]
    with pytest.raises(slm_lab.RunError, match="the observation is None where the episode is truncated"):
        train(quick("Vanishing", truncate=True), tmp_path / "truncated")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Objectives", r"the reward is \[1, -1\], and must be one number. .*TransformReward"),
        ("Unseedable", r"def reset\(self, \*, seed=None, options=None\)"),
        ("UnseedableSeats", r"def reset\(self, \*, seed=None, options=None\)"),
    ],
)
def test_a_break_of_the_api_is_refused_before_training(name, message):
    with pytest.raises(slm_lab.SpecError, match=message):
        session_of(habit(name))


def test_a_game_with_no_version_is_pinned_to_the_latest():
    spec = blocks(env="classic/tictactoe-v3", kind="pettingzoo")
    spec["env"]["name"] = "classic/tictactoe"
    assert session_of(spec).spec.env[0].name == "classic/tictactoe-v3"


@pytest.mark.parametrize(("frames", "keys"), [(1000, {}), (20_000, {}), (1000, {"max_t": 10**6})])
def test_scoring_an_endless_environment_costs_steps_in_proportion(frames, keys, tmp_path):
    spec = habit(
        "Metered", frames=frames, meter=str(tmp_path / "meter"), length=-1, meta={"eval_frequency": "auto"}, **keys
    )
    assert "cut episodes" in train(spec, tmp_path / "run")["caveats"]["evaluation_cut_short"]
    assert (tmp_path / "meter").stat().st_size - frames < 0.6 * frames + 3000


def test_long_episodes_are_played_whole_and_fewer(tmp_path):
    spec = quick("Metered", frames=4000, meter=str(tmp_path / "meter"), length=1500, meta={"eval_frequency": 2000})
    assert "after 1 of 10 episodes" in train(spec, tmp_path / "run")["caveats"]["evaluation_cut_short"]
    assert returns(tmp_path / "run") == {1500}


def test_a_score_from_cut_episodes_is_neither_the_best_nor_the_goal(tmp_path):
    spec = quick("Costly", frames=2000, length=600, meta={"eval_frequency": 400}, num_envs=1)
    train(spec, tmp_path / "run")
    assert pd.read_csv(tmp_path / "run/t0/s0/eval.csv").total_reward.tolist() == [-250, *[-600] * 4]
    assert read_archive(tmp_path / "run/t0/s0/checkpoint/best.safetensors")["score"] == -600
    spec["meta"]["stop_return"] = -300
    assert train(spec, tmp_path / "goal")["frames"] == 2000


def test_a_warning_shows_once_and_an_accented_name_needs_no_utf8_locale(tmp_path):
    spec = habit("Complaining", frames=20, num_envs=4, stepping="workers", meta={"max_session": 2, "workers": 2})
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    file = write_spec(tmp_path, spec, "café")
    assert "is ready to train" in run_cli(file, "café", "check", env=ascii_only).stdout
    done = run_cli(file, "café", "train", "--out", tmp_path / "run", env=ascii_only)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Warning: this simulator is out of date") == 1


def test_an_empty_box_in_a_hybrid_action_exports(tmp_path):
    import onnxruntime

    train(quick("NoParameter", "PPO", 16), tmp_path)
    policy, observation = slm_lab.load_policy(tmp_path), np.eye(2, dtype=np.float32)
    outputs = onnxruntime.InferenceSession(to_onnx(policy)).run(None, {"observation": np.stack([observation] * 3)})
    assert [output.shape for output in outputs] == [(3,), (3, 0), (3, 1)]
    assert outputs[0][0] == policy.act(observation)[0]


def test_a_dataset_may_have_its_rewards_in_a_column(tmp_path):
    import h5py

    dataset = record(tmp_path / "data", "Counter", episodes=2)
    for part in (tmp_path / "data").rglob("parts/*.hdf5"):
        with h5py.File(part, "r+") as file:
            for episode, key in itertools.product(file.values(), ("rewards", "terminations", "truncations")):
                episode[key] = episode.pop(key)[()][:, None]
    session = session_of(blocks("DQN", frames=1, agent={"memory": {"dataset": dataset}}))
    session.begin()
    assert algorithm_of(session).memory.sample()["reward"].tolist() == [1] * 32
