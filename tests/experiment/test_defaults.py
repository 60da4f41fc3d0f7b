"""What a spec gets for the keys that it leaves open, and what is said when an agent does not learn."""

import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.agent.noise import colored_normal
from slm_lab.cli.main import app
from slm_lab.experiment.session.diagnosis import Performance, diagnose
from tests.resuming import finished, outcome, stop_at
from tests.support import LEARNERS, algorithm_of, blocks, play, run_cli, session_of, write_spec

pytestmark = pytest.mark.usefixtures("no_report")


def three_keys(algorithm="PPO", env="CartPole-v1", frames=100_000, **overrides):
    spec = {"agent": {"algorithm": {"name": algorithm}}, "env": {"name": env, "max_frame": frames}}
    quick = {"seed": 0, "compile": False, "trace": True, "workers": 1, "eval_frequency": None}
    changes = {path.replace("__", "."): value for path, value in overrides.items()}
    return slm_lab.make_spec(spec | {"meta": quick}, overrides=changes)


def resolved(*arguments, **overrides):
    session = slm_lab.Session(three_keys(*arguments, **overrides))
    session.close()
    return session.spec


def first_weights(name, rewards):
    wrapper = {"name": "tests.envs:InUnits", "observations": 1, "shift": 0, "rewards": rewards}
    env = "Pendulum-v1" if name in ("TD3", "SoftActorCritic", "CrossQ") else "CartPole-v1"
    return play(three_keys(name, env, 300, env__wrappers=[wrapper], env__isolation="none").written).weights()


@pytest.mark.parametrize("name", LEARNERS)
def test_every_algorithm_learns_the_same_weights_from_rewards_in_any_units(name):
    plain, scaled = first_weights(name, 1), first_weights(name, 2**-20)  # a power of two changes no digit
    for key, expected in plain.items():
        np.testing.assert_array_equal(scaled[key], expected, err_msg=key)


@pytest.mark.parametrize(("observations", "shift", "rewards"), [(1000, 5000, 1e-3), (1e-3, 0, 1000)])
def test_three_keys_balance_a_pole_in_other_units(observations, shift, rewards, tmp_path):
    wrapper = {"name": "tests.envs:InUnits", "observations": observations, "shift": shift, "rewards": rewards}
    session = slm_lab.Session(three_keys(frames=30_000, env__wrappers=[wrapper], env__isolation="none"), tmp_path)
    [entry] = session.run()["sessions"]
    assert entry["score"] / rewards > 400
    assert entry["diagnoses"] == {}


@pytest.mark.parametrize(
    ("arguments", "overrides", "copies"),
    [
        ((), {}, 16),
        (("DQN",), {}, 4),
        (("PPO", "CartPole-v1", 5000), {}, 1),
        ((), {"agent__algorithm__time_horizon": 512}, 1),
        (("DQN",), {"agent__algorithm__training_frequency": 2}, 1),
        ((), {"body__num": 8, "env__max_frame": 10**6}, 2),
        ((), {"meta__defaults": "classic"}, 1),
        ((), {"meta__format": 1}, 1),
        ((), {"agent__algorithm__action_pdtype": "default"}, 1),
        (("Random",), {}, 1),
        (("PPO", "tests.env.habits:OnOneClock"), {}, 1),
        (("PPO", "tests.env.habits:three_doors"), {}, 1),
        (("PPO", "tests.env.habits:Bulky"), {}, 4),
    ],
)
def test_how_many_copies_there_are(arguments, overrides, copies):
    assert resolved(*arguments, **overrides).env[0].num_envs == copies


@pytest.mark.parametrize("name", LEARNERS)
def test_what_was_chosen_is_recorded_and_nothing_is_chosen_twice(name):
    spec = resolved(name, "Pendulum-v1" if name == "TD3" else "CartPole-v1", agent__net__lr_scheduler_spec=None)
    recorded = json.loads(json.dumps(spec.to_json()))
    recorded["env"]["max_frame"] //= 100
    again = session_of(recorded).spec
    assert spec.choices and not again.choices
    assert again.to_json() == recorded and again.agent[0].net.lr_scheduler_spec is None


def test_a_key_that_is_given_stays_with_those_that_depend_on_it():
    [agent] = resolved("DQN", agent__net__update_frequency=100, agent__net__optim_spec__lr=0.5).agent
    assert (agent.net.update_type, agent.net.update_frequency, agent.net.optim_spec.lr) == ("replace", 100, 0.5)
    assert not resolved("SoftActorCritic", agent__algorithm__alpha_init=0.2).env[0].normalize_reward
    assert not resolved(env__reward_scale=0.1).env[0].normalize_reward
    assert resolved(agent__net__optim_spec={"name": "SGD"}).agent[0].net.optim_spec.name == "SGD"


def test_a_subclass_keeps_its_own_defaults_and_gets_no_longer_returns():
    [agent] = resolved("tests.components:Opinionated").agent
    assert (agent.memory.batch_size, agent.algorithm.training_frequency, agent.algorithm.num_step_returns) == (7, 3, 1)
    assert agent.net.lr_scheduler_spec.name == "LinearToZero"


def test_check_says_what_was_chosen_and_why(tmp_path):
    file = write_spec(tmp_path, three_keys(frames=7000).written)
    assert "env.num_envs = 2: the budget is small" in CliRunner().invoke(app, [str(file), "mine", "check"]).stdout


@pytest.mark.parametrize("name", ["PPO", "DQN", "SoftActorCritic"])
def test_it_resumes_exactly_and_keeps_its_choices_under_a_larger_budget(name, tmp_path, monkeypatch):
    spec = three_keys(name, frames=1000, env__num_envs=2, meta__eval_episodes=1)
    expected = finished(spec.written, tmp_path / "whole")
    stop_at(300, slm_lab.Session(spec, tmp_path / "run").run, monkeypatch)
    slm_lab.Trial.resume(tmp_path / "run").run()
    assert outcome(tmp_path / "run") == expected
    longer = slm_lab.Trial.resume(tmp_path / "run", spec=three_keys(name, frames=10**6)).spec
    assert longer.to_json()["agent"] == slm_lab.load_spec(tmp_path / "run/spec.json", "spec").to_json()["agent"]
    assert longer.env[0].num_envs == 2


@pytest.mark.parametrize("defaults", ["classic", "tuned"])
def test_an_heir_scales_as_the_run_that_it_starts_from(defaults, tmp_path):
    slm_lab.Session(three_keys(frames=8, meta__defaults=defaults), tmp_path).run()
    [env] = resolved(agent__init_from=str(tmp_path)).env
    assert (env.normalize_obs, env.normalize_reward) == (("vectors", True) if defaults == "tuned" else (False, False))


@pytest.mark.parametrize("copies", [1, 16])
def test_copies_change_neither_the_updates_nor_the_pace_of_a_target_net(copies, caplog):
    agent = {"algorithm": {"training_iter": None, "training_start_step": 0}, "net": {"update_frequency": 64}}
    learner = algorithm_of(play(blocks("DQN", frames=640, num_envs=copies, agent=agent)))
    assert learner.updates == 160
    assert "once a tick" not in caplog.text
    session_of(blocks("DQN", num_envs=copies))
    assert ("every 16 transitions, and not every 4" in caplog.text) == (copies == 16)


@pytest.mark.parametrize(("color", "least", "most"), [(0, -0.02, 0.02), (1, 0.6, 0.85), (2, 0.95, 1)])
def test_colored_noise_is_standard_normal_and_lasts(color, least, most):
    noise = colored_normal(np.random.default_rng(0), 256, 4000, color)
    assert noise.std() == pytest.approx(1, abs=0.02) and noise.mean() == pytest.approx(0, abs=0.03)
    assert least < np.mean(noise[1:] * noise[:-1]) < most


def test_ppo_logs_how_far_it_moved_and_stops_at_its_target_kl():
    def trained(target_kl):
        return algorithm_of(
            play(blocks("PPO", "NameTheSide", 64, num_envs=4, agent={"algorithm": {"target_kl": target_kl}}))
        )

    free, held = trained(None), trained(1e-9)
    assert (free.updates, held.updates) == (8, 2)  # the first is taken at the very policy that acted
    report = free.report()
    assert 0 < report["clip_fraction"] < 1 and report["explained_variance"] < 1


NOISE = np.array([-1.0, 1.0] * 50)


@pytest.mark.parametrize(
    ("record", "random", "kind"),
    [
        (Performance(-200, np.full(100, -200.0), -200, 0, False), -200, "no_reward"),
        (Performance(20, 20 + NOISE, 20, 0.3, False), 20, "no_better_than_random"),
        (Performance(20, 9 + NOISE, 9, 0.3, True), 20, "entropy_collapsed"),
        (Performance(20, 400 + NOISE, 30, 0.3, False), 20, "greedy_below_training"),
        (Performance(20, 400 + NOISE, 500, 0, True), None, None),
        (Performance(500, np.full(100, 500.0), 500, 0, True), 20, None),
        (Performance(20, 20 + NOISE, 20, 0.3, False), np.nan, None),
    ],
)
def test_the_diagnosis_of_a_record(record, random, kind):
    found = diagnose(record, lambda: random + 0)
    assert (found and found[0]) == kind


def test_a_run_that_sees_no_reward_says_so_as_it_goes_and_in_its_report(tmp_path, caplog):
    shown = []
    spec = three_keys("PPO", "MountainCar-v0", 2000, env__max_t=20, meta__eval_frequency=1000)
    slm_lab.Trial(spec, tmp_path).run(
        lambda _, update: update.status == "running" and shown.extend(update.progress.diagnoses)
    )
    assert "every episode returns -20" in shown[0] and shown[0] in caplog.text
    assert "noise_color" in slm_lab.write_report(tmp_path).read_text().rpartition("Not learning")[2].split("<h2")[0]


def test_a_long_run_hides_its_build_unless_it_is_told_to_compile():
    hidden = resolved(frames=2 * 10**6, meta__compile="auto").meta
    assert hidden.compile and 0 < hidden.compile_from < 10**6
    assert resolved(frames=2 * 10**6, meta__compile=True).meta.compile_from == 0


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"])
def test_a_limit_on_threads_is_respected(variable, tmp_path):
    wide = three_keys("SoftActorCritic", agent__net__hid_layers=[512, 512]).written
    done = run_cli(write_spec(tmp_path, wide), "mine", "check", "--json", env=os.environ | {variable: "1"})
    assert json.loads(done.stdout)["spec"]["meta"]["threads"] == 1


def test_rewards_stay_in_their_units_for_an_algorithm_with_keys_of_its_own():
    assert resolved("tests.components:Opinionated").env[0].normalize_reward
    assert not resolved("tests.components:Tempered").env[0].normalize_reward
