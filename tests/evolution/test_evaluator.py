"""The population evaluator, with an algorithm that is simple enough to check by hand."""

import signal

import gymnasium
import numpy as np
import pandas as pd
import pytest

import slm_lab
from slm_lab.env.gymnasium.factory import Factory
from slm_lab.rollout.generations import Generations
from slm_lab.spec.errors import RunError, SpecError
from tests.evolution.climber import climbing
from tests.resuming import finished, outcome
from tests.support import blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")


def told(spec):
    """The candidates, returns and findings of the first generation."""
    session = session_of(spec)
    try:
        session.begin()
        while not session.loop.ticks:
            session.loop.tick()
        return session.algorithms[0]._told[0]
    finally:
        session.close()


def by_hand(name, weights, seed, **arguments):
    env = gymnasium.make(name, **arguments)
    state, total, over = env.reset(seed=int(seed))[0], 0, False
    while not over:
        state, reward, *ends, _ = env.step(int((state.ravel()[:4] * weights).sum() > 0))
        total, over = total + reward, any(ends)
    return total


@pytest.mark.parametrize("keys", [{}, {"num_envs": 9}, {"num_envs": 4}, {"stepping": "process"}])
def test_a_score_is_that_of_the_individual_alone_on_the_seed(keys):
    candidates, returns, findings = told(climbing(algorithm={"episodes": 3}, max_t=80, **keys))
    seeds = findings["seeds"][:, 0]
    assert len(set(seeds[0])) == 3
    assert (seeds == seeds[0]).all()
    expected = [[by_hand("CartPole-v1", own, seed, max_episode_steps=80) for seed in seeds[0]] for own in candidates]
    assert returns[:, 0].tolist() == findings["steps"][:, 0].tolist() == expected
    assert returns.min() < returns.max()


def test_an_emulator_that_remembers_a_load_plays_as_one_that_loads():
    pytest.importorskip("ale_py")
    settings = slm_lab.Spec.parse(climbing("ALE/Breakout-v5", preprocess="none", frameskip=2)).env[0]
    plain, quick = Factory(settings), Factory(settings, repeats_seeds=True)

    def screens(env, seed):
        env.reset(seed=seed)
        return b"".join(env.step(action)[0].tobytes() for action in np.random.default_rng(0).integers(4, size=60))

    reference, first, second = plain(), quick(), quick()
    expected = {seed: screens(reference, seed) for seed in (1, 2)}
    assert expected[1] != expected[2]
    for env, seed in [(first, 1), (second, 2), (first, 2), (second, 1), (first, 1)]:
        assert screens(env, seed) == expected[seed]


def test_opening_steps_are_random_and_legal_and_the_same_for_all():
    _, returns, _ = told(climbing(algorithm={"episodes": 4, "random_steps": 500}))
    assert (returns == returns[0]).all()
    assert len(np.unique(returns)) > 1
    _, returns, _ = told(climbing("MaskedBandit", algorithm={"episodes": 12, "random_steps": 1}))
    assert len(np.unique(returns)) == 2


def test_workers_change_nothing_and_every_episode_is_logged(tmp_path):
    def spec(**keys):
        own = climbing(algorithm={"episodes": 2}, num_envs=6, max_t=50, **keys)
        return own | {"env": [own["env"], own["env"] | {"name": "tests.envs:Counter", "info_keys": ["t"]}]}

    assert finished(spec(), tmp_path / "alone") == finished(spec(stepping="workers"), tmp_path / "workers")
    train, episodes = (pd.read_csv(tmp_path / f"workers/t0/s0/{name}.csv") for name in ("train", "episodes"))
    assert train["generation"].tolist() == train["opt_step"].tolist() == [1, 1, 2, 2, 3, 3]
    counter = train[train["e"] == 1]
    assert counter["frame"].tolist() == [60, 120, 180]
    assert (counter[["fitness_min", "fitness_mean", "fitness_max", "t"]] == 3).all(axis=None)
    assert episodes.groupby("e")["length"].sum().tolist() == train["frame"].tail(2).tolist()
    assert train["fitness_mean"].tolist() == pytest.approx(train["total_reward"].tolist())


def test_a_run_stopped_inside_a_generation_or_given_more_ends_the_same(tmp_path, monkeypatch):
    spec = climbing(generations=6, num_envs=3, max_t=50, meta={"eval_frequency": "auto", "eval_generations": 2})
    expected = finished(spec, tmp_path / "whole")
    assert pd.read_csv(tmp_path / "whole/t0/s0/eval.csv")["opt_step"].tolist() == [2, 4, 6]
    original, calls = Generations.tick, iter(range(1000))

    def tick(loop):
        original(loop)
        if next(calls) == 9:  # a generation has four chunks
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Generations, "tick", tick)
        session_of(spec, tmp_path / "stopped").run()
    assert outcome(tmp_path / "stopped")["sessions"][0]["updates"] == 2
    slm_lab.Trial.resume(tmp_path / "stopped", {"env.max_generation": 3}).run()
    with pytest.raises(SpecError, match="at generation 3 already"):
        slm_lab.Trial.resume(tmp_path / "stopped", {"env.max_generation": 2}).run()
    with pytest.raises(SpecError, match="size: cannot change"):
        slm_lab.Trial.resume(tmp_path / "stopped", {"agent.algorithm.size": 5})
    slm_lab.Trial.resume(tmp_path / "stopped", {"env.max_generation": 6}).run()
    assert outcome(tmp_path / "stopped") == expected


def test_a_budget_of_frames_ends_with_the_generation_that_spends_it(tmp_path):
    spec = climbing("Counter", None, max_frame=100, meta={"eval_frequency": 50, "eval_episodes": 1})
    session = session_of(spec, tmp_path / "run")
    assert session.run()["sessions"][0]["updates"] == 4
    assert session.aeb_space.bodies[0].train_df["frame"].tolist() == [30, 60, 90, 120]
    assert session.aeb_space.bodies[0].eval_df["frame"].tolist() == [50, 100]


def test_the_champion_is_the_policy_and_plays_on_when_frozen(tmp_path):
    session = session_of(climbing(max_t=100), tmp_path / "run")
    learned = session.run()["sessions"][0]["weights_sha256"]
    weights, policy = session.algorithms[0].champion["weights"][0], slm_lab.load_policy(tmp_path / "run")
    for state in np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32):
        assert policy.act(state) == int(state @ weights > 0)

    spec = blocks(env="CartPole-v1", frames=3) | {"agent": {"init_from": str(tmp_path / "run")}}
    with pytest.raises(SpecError, match='Add "frozen": true'):
        session_of(spec)
    spec["agent"]["frozen"] = True
    assert finished(spec, tmp_path / "frozen")["sessions"][0]["weights_sha256"] == learned
    resumed = slm_lab.Trial.resume(tmp_path / "frozen", {"env.max_frame": 5})
    resumed.run()
    assert [controller.steps.tolist() for controller in resumed.session.algorithms[0]._playing()] == [[5]]


def test_an_individual_takes_all_of_its_agents_seats_beside_an_opponent(tmp_path):
    pytest.importorskip("pettingzoo")
    spec = climbing("tests.games:Seats", 2, kind="pettingzoo", count=3, pays=[2, 100, 4])
    opponent = {"algorithm": {"name": "Random"}, "seats": "seat_1"}
    spec["agent"] = [opponent, spec["agent"] | {"seats": ["seat_0", "seat_2"], "seat_ids": []}]
    session = session_of(spec, tmp_path / "run")
    summary = session.run()["sessions"][0]
    candidates, returns, _ = session.algorithms[1]._told[0]
    assert returns.ravel().tolist() == np.where(candidates.sum(1) > 0, 0, 3).tolist()
    assert summary["frames"] == 20
    assert [body["eval_return"] for body in summary["bodies"][1:]] == [2, 4]


def test_a_fault_names_the_generation():
    with pytest.raises(RunError, match=r"in generation 1, environment 0 .* the reward is nan"):
        told(climbing("Faulty", fault="reward:nan"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (blocks("PPO", max_generation=3), "env.max_generation: only TPG and NES"),
        (blocks("PPO", meta={"eval_generations": 3}), "meta.eval_generations: only TPG and NES"),
        (climbing(generations=None), "max_frame: this key is required"),
        (climbing(body={"num": 2}), "one body stands for"),
        (climbing() | {"agent": [climbing()["agent"], blocks("PPO")["agent"]]}, "no agent can learn beside it"),
        (climbing("CounterVector", num_envs=2, mode="NextStep"), "one individual at a time"),
    ],
)
def test_what_cannot_evolve_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        session_of(spec)
