"""Agents with a learner for each task or for each body, a centralised critic, and frozen agents."""

import shutil

import numpy as np
import pytest
import torch

import slm_lab
from slm_lab.agent.composite.base import by_label
from slm_lab.agent.composite.batching import Batcher
from slm_lab.agent.training.trainer import Trainer
from slm_lab.cli.printing import inspect
from slm_lab.experiment.session.session import BaseSession
from slm_lab.spec.settings import with_defaults
from tests.support import LEARNERS, advance, algorithm_of, blocks, game, play, session_of

OWN = {"share_weights": False}
RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 8, "seq_len": 2}
CONV = {"type": "ConvNet", "precision": "float32", "conv_hid_layers": [[4, 4, 4, 0, 1]], "fc_hid_layers": [8]}


def returns(session, e=0):
    episodes = session.evaluators[e].run(1, 8)
    return [episodes["total_reward"][episodes["b"] == b].mean() for b in np.unique(episodes["b"])]


def in_two(name, first, second, frames, **keys):
    spec = blocks(name, frames=frames, num_envs=4, **keys)
    envs = [{**spec["env"], "name": f"tests.envs:{env}", **own} for env, own in (first, second)]
    return spec | {"env": envs}


@pytest.mark.parametrize("name", [*LEARNERS, "HydraDQN", "MultitaskDQN"])
def test_any_algorithm_learns_two_tasks_with_different_spaces_on_one_trunk(name):
    if name == "TD3":
        tasks, best = (("Bandit", {"actions": "box"}), ("ContinuousCounter", {})), [1, 3]
    else:  # two actions against three, and one of those masked
        tasks, best = (("NameTheSide", {}), ("MaskedBandit", {})), [1, 0]
    # TD3's actor must not outrun its critic, or it sticks at a bound.
    calm = {"net": {"optim_spec": {"lr": 5e-4}}, "critic_net": {"optim_spec": {"lr": 0.01}}} if name == "TD3" else {}
    session = play(in_two(name, *tasks, 800, agent=calm))
    assert [returns(session, e)[0] for e in range(2)] == pytest.approx(best, abs=0.15)
    assert session.spec.agent[0].net.type == "HydraMLPNet"
    first, second = (by_label(algorithm_of(session).weights())[f"task{index}"] for index in range(2))
    trunk = [key for key in first if ".trunk." in key and "target" not in key]
    start = by_label(algorithm_of(session_of(in_two(name, *tasks, 800))).weights())["task0"]
    assert trunk and not np.array_equal(first[trunk[0]], start[trunk[0]])
    for key in trunk:
        np.testing.assert_array_equal(first[key], second[key])


def test_equal_spaces_share_one_net_unless_heads_are_asked_for():
    tasks = ("Counter", {}), ("Constant", {})
    one = play(in_two("DQN", *tasks, 40))
    assert len(one.aeb_space.bodies[0].memory) == 80
    layers = {"net": {"hid_layers": [[[4, 8], [8]], [6], [[], [5]]]}}
    two = play(in_two("HydraDQN", *tasks, 40, agent=layers))
    assert [len(body.memory) for body in two.aeb_space.bodies] == [40, 40]
    assert [member.q.head.in_features for member in algorithm_of(two).members.values()] == [6, 5]
    with pytest.raises(slm_lab.SpecError, match=r"net\.hid_layers: has 2 heads, but the agent has 1 task"):
        session_of(blocks("HydraDQN", agent=layers))


def test_one_agent_takes_seats_with_different_spaces():
    session = play(game("MAPPO", "mpe/simple_speaker_listener-v4", 64, agent={"net": RNN}, normalize_obs=True))
    assert [(body.aeb, body.seat) for body in session.aeb_space.bodies] == [
        ((0, 0, 0), "speaker_0"),
        ((0, 0, 1), "listener_0"),
    ]
    assert [member.updates for member in algorithm_of(session).members.values()] == [16, 16]
    assert len(returns(session)) == 2


@pytest.mark.parametrize(("name", "values"), [("MAPPO", [0, 1]), ("PPO", [0.5, 0.5])])
def test_only_a_centralised_critic_knows_what_the_state_shows(name, values):
    agent = {"algorithm": {"time_horizon": 32}, "net": {"lr_scheduler_spec": {"name": "LinearToZero"}}, "seat_ids": []}
    critic = algorithm_of(play(game(name, "Hidden", 2000, num_envs=4, agent=agent))).critic
    with torch.no_grad():
        found = critic({"state": torch.ones(2, 1), "global_state": torch.tensor([[0.0], [1.0]])})
    assert found.tolist() == pytest.approx(values, abs=0.1)


@pytest.mark.parametrize("name", LEARNERS)
def test_bodies_with_their_own_weights_learn_opposite_answers(name):
    session = play(game(name, "Seats", 600, num_envs=2, agent=OWN, continuous=name == "TD3"))
    assert returns(session) == pytest.approx([1, 1], abs=0.1)
    first, second = session.aeb_space.bodies
    assert first.memory is not second.memory


@pytest.mark.parametrize(("seat_ids", "total"), [([], 1), ("auto", 2)])
def test_bodies_that_share_weights_can_only_if_they_are_told_their_seats(seat_ids, total):
    assert sum(returns(play(game("PPO", "Seats", 600, num_envs=2, agent={"seat_ids": seat_ids})))) == total


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_body_learns_from_its_own_experience_alone(name):
    keys = {"count": 3, "agent": OWN, "normalize_obs": True, "normalize_reward": True}
    calm, wild = (algorithm_of(play(game(name, "Seats", 200, pays=[1, pay, 1], **keys))).weights() for pay in (1, -9))
    for b in range(3):
        same = [np.array_equal(own, by_label(wild)[f"e0b{b}"][key]) for key, own in by_label(calm)[f"e0b{b}"].items()]
        assert all(same) == (b != 1)


CASES = {
    "PPO": {"env": "Recall", "hybrid": True, "agent": {"net": RNN}},
    "ACKTR": {"env": "NameTheSide", "observations": "image", "agent": {"net": CONV}},
    "Reinforce": {"env": "CartPole-v1", "agent": {"algorithm": {"training_frequency": 1}}},
    "DoubleDQN": {
        "env": "CartPole-v1",
        "agent": {"algorithm": {"num_step_returns": 2}, "memory": {"name": "PrioritizedReplay"}},
    },
    "CrossQ": {"env": "Pendulum-v1"},
    "ActorCritic": {"env": "CartPole-v1", "meta": {"compile": True}},
}


@pytest.mark.parametrize("name", CASES)
def test_the_batched_step_gives_what_each_learner_would_alone(name, monkeypatch, caplog):
    calm = {} if name == "ACKTR" else {"net": {"optim_spec": {"eps": 1e-3, "lr": 0.003}}}
    spec = blocks(name, frames=240, num_envs=2, body={"num": 3}, **with_defaults({"agent": OWN | calm}, CASES[name]))
    together = play(spec)
    assert "body by body" not in caplog.text and "eagerly" not in caplog.text
    monkeypatch.setattr(Batcher, "_new_step", lambda *_: None)
    monkeypatch.setattr(Trainer, "largest_block", lambda _: 1)
    alone = play(with_defaults(spec, {"meta": {"compile": False}}))
    assert algorithm_of(alone).updates == algorithm_of(together).updates >= 6
    for key, expected in alone.weights().items():
        np.testing.assert_allclose(together.weights()[key], expected, atol=2e-5, rtol=1e-4, err_msg=key)


def test_bodies_that_fall_out_of_step_still_train_together_on_all_that_they_saw(monkeypatch):
    """CartPole's vector entry point spends a tick on each reset, so no two bodies keep the same count."""
    widths, run = [], Batcher._run
    monkeypatch.setattr(
        Batcher, "_run", lambda self, chunk, width: (widths.append(len(chunk)), run(self, chunk, width))
    )
    session = play(blocks("PPO", "CartPole-v1", 3200, body={"num": 8}, agent=OWN | {"algorithm": {"time_horizon": 32}}))
    assert set(widths) == {8}
    [cohort] = algorithm_of(session)._cohorts.values()
    taken = sum(member.progress.transitions for member in cohort.members)
    assert taken + cohort.pending.count.sum() == session.clocks[0].frame


def test_each_new_life_starts_with_new_weights_and_no_experience():
    session = play(game("PPO", "Mayflies", 30, agent=OWN | {"algorithm": {"time_horizon": 1}}), 10)
    population = algorithm_of(session)
    before = population.weights()
    advance(session, 30)
    assert len(population.members) == len(session.aeb_space.bodies) == 8
    assert {member.progress.transitions for member in population.members.values()} <= {1, 2}
    assert population.updates == 4 * 118  # four epochs on every transition, each life's last included
    assert not any(
        np.allclose(own, before[key], atol=0.1) for key, own in population.weights().items() if "layers.0.weight" in key
    )


def test_each_body_has_its_own_rows_in_the_logs(tmp_path):
    session = session_of(game("PPO", "Seats", 64, pays=[1, 100], agent=OWN), tmp_path)
    session.run()
    first, second = (body.train_df.iloc[-1] for body in session.aeb_space.bodies)
    assert first.opt_step == second.opt_step == 16
    assert second.value_loss > 100 * first.value_loss


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It answers right only if its observations are normalised as they were in training."""
    run = tmp_path_factory.mktemp("trained")
    session = session_of(blocks("DQN", "NameTheSide", 800, observations="far", normalize_obs=True), run)
    assert session.run()["sessions"][0]["bodies"][0]["eval_return"] == 1
    return run, session.weights()


def test_a_frozen_agent_plays_its_saved_policy_and_resumes_without_the_other_run(trained, tmp_path):
    source = shutil.copytree(trained[0], tmp_path / "source")
    spec = blocks("PPO", "NameTheSide", 200, observations="far")
    session = session_of(
        spec | {"agent": [{"init_from": str(source), "frozen": True}, spec["agent"]]}, tmp_path / "run"
    )
    session.run()
    np.testing.assert_equal({key: own for key, own in session.weights().items() if key[0] == "0"}, trained[1])
    shutil.rmtree(source)
    slm_lab.Trial.resume(tmp_path / "run", {"env.max_frame": 300}).run()
    assert slm_lab.load_run(tmp_path / "run", "episodes")[0, 0, 0].total_reward.tolist() == [1] * 150


def test_a_body_starts_from_the_weights_of_its_own_seat(tmp_path, no_report):
    session_of(game("PPO", "Seats", 600, num_envs=2, agent=OWN), tmp_path).run()

    def scores(seats, **picked):
        spec, frozen = game("Random", "Seats"), {"init_from": {"run": str(tmp_path), **picked}, "frozen": True}
        others = [spec["agent"] | {"seats": ["seat_0"]}] if seats == ["seat_1"] else []
        episodes = (
            session_of(spec | {"agent": [frozen | {"seats": seats, "share_weights": False}, *others]})
            .evaluators[0]
            .run(0, 1)
        )
        return episodes["total_reward"][episodes["a"] == 0].tolist()

    assert (scores(["seat_1"]), scores(["*"]), scores(["*"], body="seat_1")) == ([1], [1, 1], [0, 1])
    with pytest.raises(slm_lab.SpecError, match=r"not clear whose are for body \(0, 0, 1\)"):
        session_of(game("PPO", "Seats", agent={"init_from": str(tmp_path), "share_weights": True}))


def test_the_best_session_and_policy_are_judged_by_the_learners_in_every_environment(tmp_path, no_report):
    spec = blocks("PPO", "Bandit", 2000, meta={"stop_return": 1, "eval_frequency": 200})
    spec |= {
        "agent": [spec["agent"], {"algorithm": {"name": "Random"}}],
        "env": [spec["env"], spec["env"] | {"max_frame": 20}],
    }
    [entry] = session_of(spec, tmp_path).run()["sessions"]
    assert entry["frames"] < 2000  # though the second environment is spent before its first evaluation
    assert entry["score"] == 1 > entry["bodies"][-1]["eval_return"]


def test_the_shipped_frozen_opponent_takes_its_whole_block_from_the_run(tmp_path, no_report):
    short = {"env.max_frame": 64, "meta.eval_frequency": None, "meta.compile": False}
    first = slm_lab.Session(slm_lab.load_spec("multi.json", "ppo_tictactoe", short), tmp_path)
    first.run()
    second = slm_lab.Session(slm_lab.load_spec("multi.json", "ppo_against_frozen", short, {"opponent": str(tmp_path)}))
    np.testing.assert_equal(second.algorithms[1].weights(), first.algorithms[0].weights())


def test_a_new_run_starts_from_anothers_weights_if_they_fit(trained):
    run, weights = trained

    def start(normalize_obs=True, observations="far", **agent):
        spec = blocks("DQN", "NameTheSide", observations=observations, normalize_obs=normalize_obs, body={"num": 2})
        return session_of(spec | {"agent": {"init_from": str(run), **agent}})

    np.testing.assert_equal(start(algorithm={"name": "DoubleDQN"}).weights(), weights)
    assert returns(start(**OWN)) == [1, 1]
    for keys, problem in [
        ({"normalize_obs": False}, "that run had normalize_obs true"),
        ({"net": {"hid_layers_activation": "tanh"}}, 'has net.hid_layers_activation "relu", but this agent "tanh"'),
        ({"observations": "box"}, r"init_from: the saved weights do not fit: .* shape \[32, 1\], and the agent shape"),
        ({"algorithm": {"name": "PPO"}}, "the saved weights do not fit"),
        ({"init_from": "nowhere"}, "nowhere is not a run folder"),
    ]:
        with pytest.raises(slm_lab.SpecError, match=problem):
            start(**keys)


def test_a_sketch_builds_one_learner_for_a_group_and_describes_the_whole():
    spec = slm_lab.Spec.parse(blocks("PPO", agent={"share_weights": False}, body={"num": 5}))
    sketch, whole = (BaseSession(spec, is_sketch=is_sketch) for is_sketch in (True, False))
    assert (len(algorithm_of(sketch).members), len(algorithm_of(whole).members)) == (1, 5)
    assert inspect(sketch) == inspect(whole)
    assert inspect(sketch)["agents"][0]["parameters"] == sum(
        tensor.numel() for tensor in algorithm_of(whole).parameters()
    )
