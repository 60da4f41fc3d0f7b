"""`slm_lab.train`, and the run that it gives."""

import json
from functools import partial

import gymnasium
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab import SpecError
from slm_lab.cli.main import app
from tests.api.tasks import Wage, Wages, Wider, wages
from tests.resuming import outcome
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("no_report")
BRIEF = {"meta.eval_frequency": None, "meta.compile": False, "meta.workers": 1, "meta.eval_episodes": 4}
UNTRIED = BRIEF | {"env.isolation": "none"}


def quick(name):
    return QUICK[name] | {"algorithm": {"name": name, **QUICK[name].get("algorithm", {})}}


def cli(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.parametrize(
    ("env", "score"),
    [
        ("tests.api.tasks:Wage", 4),
        (Wage, 4),
        (lambda: Wage(2), 8),
        (partial(Wage, 3), 12),
        ({"name": Wage, "table": pd.DataFrame({"pay": [2, 3]})}, 20),
        (wages, 4),
        (wages(3), 4),
        (Wages, 7),
        (lambda: Wages(), 7),
        (Wages(), 7),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_form_of_environment_trains_scores_and_resumes(env, score, tmp_path):
    run = slm_lab.train(env, "Random", frames=60, out=tmp_path / "run", overrides=BRIEF)
    assert run.score == score == run.curves.total_reward.iloc[-1]
    assert set(run.evaluate(episodes=3).total_reward) == {score}
    assert slm_lab.open_run(run.out, env).resume(frames=120).summary["sessions"][0]["frames"] >= 120


def test_an_instance_is_the_only_copy_and_stays_open(tmp_path):
    env = Wage()
    run = slm_lab.train(env, "Random", frames=40, out=tmp_path, overrides=BRIEF)
    assert (env.steps >= 40 + 16, env.closings, run.score) == (True, 0, 4)
    with pytest.raises(SpecError, match="given as a Python object"):
        slm_lab.open_run(tmp_path).evaluate()
    assert slm_lab.open_run(tmp_path).policy.act(np.zeros(2)) in (0, 1)


def test_a_closure_trains_in_workers_and_resumes_as_if_never_stopped(tmp_path):
    table = pd.DataFrame({"pay": [1, 2]})
    train = partial(slm_lab.train, lambda: Wage(bonus=1, table=table), quick("PPO"), seed=0, seeds=2)
    steady = UNTRIED | {"meta.log_frequency": 64, "meta.defaults": "classic"}
    train(frames=128, out=tmp_path / "parts", overrides=steady | {"meta.workers": 2}).resume(
        256, overrides={"meta.workers": 1}
    )
    whole = train(frames=256, out=tmp_path / "whole", overrides=steady)
    assert outcome(tmp_path / "parts") == outcome(whole.out) and 12 <= whole.score <= 16


def test_two_runs_of_lambdas_keep_their_own_environments(tmp_path):
    first, second = (
        slm_lab.train(lambda pay=pay: Wage(pay), "Random", frames=8, out=tmp_path / str(pay), overrides=UNTRIED)
        for pay in (1, 2)
    )
    assert [run.evaluate(episodes=1).total_reward[0] for run in (first, second)] == [4, 8]
    assert first.evaluate(lambda: Wage(5), 2).total_reward.tolist() == [20, 20]


def test_evaluation_the_baseline_and_the_goal_go_by_the_held_out_environment(tmp_path):
    env = {"name": Wage, "pay": 1, "length": 5, "eval": {"pay": 10}}
    keys = UNTRIED | {"meta.eval_frequency": 20, "meta.stop_return": 50}
    run = slm_lab.train(env, "Random", frames=200, out=tmp_path, overrides=keys)
    assert (run.score, run.summary["sessions"][0]["frames"]) == (50, 20)
    assert set(slm_lab.load_run(run.out, "episodes")[0, 0, 0].total_reward) == {5}
    assert pd.read_csv(tmp_path / "t0/baseline.csv").total_reward[0] == 50
    for assignment, score in {"meta.seed=0": 50, "env.pay=3": 15, "env.eval.pay=4": 20, "env.length=9": 90}.items():
        assert f"  Return {score}.0 over" in cli(f"eval@{tmp_path}", "--set", assignment)


def test_held_out_instances_are_played_apart(tmp_path):
    training, held_out = Wage(1), Wage(2)
    run = slm_lab.train(training, "Random", frames=40, eval_env=held_out, out=tmp_path, overrides=BRIEF)
    assert (run.score, training.steps) == (8, 40)
    assert slm_lab.open_run(tmp_path, eval_env=Wage(3)).evaluate(episodes=1).total_reward[0] == 12


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"eval_env": Wider}, SpecError, "env.eval: has the spaces"),
        ({"overrides": {"env.eval": {"num_envs": 2}}}, SpecError, "cannot differ in this"),
        ({"overrides": {"env.eval": {"pai": 2}}}, SpecError, 'Did you mean "pay"'),
        ({"learning_rate": 0.1}, TypeError, "agent.net.optim_spec.lr"),
        ({"algorithm": {"name": "PPO", "gae_lambda": 0.9}}, SpecError, "agent.algorithm.lam"),
        ({"algorithm": {"name": "SAC", "buffer_size": 9}}, SpecError, "agent.memory.max_size"),
        ({"overrides": {"env.n_envs": 2}}, SpecError, "num_envs"),
        ({"frames": None}, TypeError, "needs a budget"),
        ({"seeds": [1, 2]}, SpecError, "how many"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(arguments, error, message, tmp_path):
    arguments = {"frames": 8, **arguments, "overrides": UNTRIED | arguments.get("overrides", {})}
    with pytest.raises(error, match=message):
        slm_lab.train(Wage, out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("env", [Wage, wages])
def test_info_keys_are_reduced_and_success_is_a_rate(env, tmp_path, caplog):
    keys = ["costs.rent", *({"key": "costs.rent", "reduce": how} for how in ("sum", "mean", "max")), "lost"]
    run = slm_lab.train(env, "Random", frames=400, seed=0, out=tmp_path, overrides=UNTRIED | {"env.info_keys": keys})
    expected = {"costs.rent": 4, "costs.rent_sum": 10, "costs.rent_mean": 2.5, "costs.rent_max": 4}
    played = run.evaluate(episodes=200)
    for table in (played, run.curves, slm_lab.load_run(tmp_path, "episodes")[0, 0, 0]):
        assert {name: set(table[name]) for name in expected} == {name: {value} for name, value in expected.items()}
    # An episode that does not say it succeeded has failed.
    assert 0.35 < played.is_success.mean() < 0.65
    assert 0.35 < slm_lab.load_run(tmp_path, "train")[0, 0, 0].is_success.mean() < 0.75
    assert "No episode's info had these info_keys: lost" in caplog.text
    printed = cli(f"eval@{tmp_path}", "--episodes", 50)
    assert "costs.rent_sum 10" in printed and "success rate" in printed and "Body" not in printed


def test_sampled_play_follows_the_probabilities(tmp_path):
    keys = UNTRIED | {"meta.eval_policy": "sample", "meta.eval_episodes": 200, "agent.net.optim_spec.lr": 1e-9}
    run = slm_lab.train(
        {"name": Wage, "pay": 0, "bonus": 1}, quick("PPO"), frames=32, seed=0, out=tmp_path, overrides=keys
    )
    assert 1.7 < run.score < 2.3
    assert run.evaluate(sample=False).total_reward.std() < run.evaluate().total_reward.std() * 1.5
    policy, observation = run.policy, np.zeros(2)
    np.testing.assert_allclose(policy.probabilities(observation), [0.5, 0.5], atol=0.02)
    draws = []
    for _ in range(2):
        policy.seed(1)
        draws.append([policy.reset() or policy.act(observation, sample=True) for _ in range(200)])
    assert draws[0] == draws[1] and 70 < sum(draws[0]) < 130
    assert {policy.act(observation) for _ in range(20)} == {policy.probabilities(observation).argmax()}


@pytest.mark.parametrize("name", ["PPO", "DQN", "SoftActorCritic"])
def test_a_value_is_in_the_units_of_the_rewards(name, tmp_path):
    keys = UNTRIED | {"env.normalize_reward": True, "agent.algorithm.gamma": 1, "meta.trace": True}
    run = slm_lab.train({"name": Wage, "pay": 1000}, quick(name), frames=2000, seed=0, out=tmp_path, overrides=keys)
    values = [run.load_policy(checkpoint="last").value(np.float32([t, 0.5])) for t in range(4)]
    np.testing.assert_allclose(values, [4000, 3000, 2000, 1000], rtol=0.15)


def test_looking_at_an_observation_leaves_a_recurrent_policy_as_it_was(tmp_path):
    keys = UNTRIED | {"agent.net": {"type": "RecurrentNet", "actor_init_std": 5}, "env.frame_op_len": 2}
    run = slm_lab.train(Wage, "PPO", frames=8, seed=0, out=tmp_path, overrides=keys)
    curious, plain = run.load_policy(), run.load_policy()
    for observation in np.random.default_rng(0).normal(size=(6, 2)):
        curious.value(-observation), curious.probabilities(3 * observation)
        chances = curious.probabilities(observation)
        assert curious.act(observation) == plain.act(observation) == chances.argmax()
    assert curious.value(observation) == plain.value(observation) != run.load_policy().value(observation)


def test_what_a_policy_lacks_is_named(tmp_path):
    policy = slm_lab.train(gymnasium.make("Pendulum-v1"), "TD3", frames=2, out=tmp_path, overrides=BRIEF).policy
    assert policy.act(np.ones(3), sample=True) == policy.act(np.ones(3))
    with pytest.raises(TypeError, match="has no probabilities"):
        policy.probabilities(np.ones(3))


class Fading(Wage):
    def reset(self, **arguments):
        self.pay = 9 if self.steps < 4 else 1
        return super().reset(**arguments)


def test_a_score_of_the_last_policy_comes_with_that_of_the_best(tmp_path):
    keys = UNTRIED | {"meta.eval_frequency": 20, "meta.eval_episodes": 1}
    run = slm_lab.train(Fading, "Random", frames=40, out=tmp_path, overrides=keys)
    assert (run.score, run.best_score) == (4, 36) and "score 4, and 36 for its best" in repr(run)
    assert "The report's return, 4.0, is the last policy's" in cli(f"eval@{tmp_path}")
    assert "Best checkpoint <b>36</b>" in slm_lab.write_report(run).read_text()
    assert "data:image/png" in run._repr_html_()
    assert json.loads((tmp_path / "summary.json").read_text())["sessions"][0]["best"] == {"score": 36, "frame": 20}


def test_a_body_knows_its_agent_and_environment():
    session = slm_lab.Session(
        slm_lab.make_spec({"agent": quick("PPO"), "env": {"name": "CartPole-v1", "max_frame": 9}})
    )
    [body] = session.aeb_space.bodies
    assert (body.agent, body.env) == (session.agents[0], session.envs[0])


def test_a_whole_environment_takes_none_of_trainings_arguments(tmp_path):
    run = slm_lab.train({"name": Wage, "pay": 100}, "Random", frames=8, eval_env=Wage, out=tmp_path, overrides=UNTRIED)
    assert (run.score, run.evaluate(Wage, 1).total_reward[0], run.evaluate({"length": 2}, 1).total_reward[0]) == (
        4,
        4,
        200,
    )


def test_a_sum_counts_the_episodes_that_never_give_its_key(tmp_path, caplog):
    keys = {"env.info_keys": [{"key": key, "reduce": "sum"} for key in ("is_success", "lost")]}
    run = slm_lab.train(Wage, "Random", frames=8, seed=0, out=tmp_path, overrides=UNTRIED | keys)
    assert 0.35 < run.evaluate(episodes=200).is_success.mean() < 0.65
    assert caplog.text.count("info_keys: lost") + caplog.text.count(", lost") == 1


def test_a_report_tells_lambdas_apart_by_how_they_play(tmp_path):
    runs = [
        slm_lab.train(
            lambda pay=pay: Wage(pay), "Random", frames=8, seed=seed, out=tmp_path / str(seed), overrides=BRIEF
        )
        for seed, pay in enumerate((1, 1, 100))
    ]
    slm_lab.write_report(runs[0], runs[1:])
    assert pd.read_csv(tmp_path / "0/comparison.csv")[["seeds", "iqm"]].to_numpy().tolist() == [[2, 4], [1, 400]]
