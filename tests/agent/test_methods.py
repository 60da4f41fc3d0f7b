"""Rainbow, PQN, TQC, self-imitation and the RND bonus: losses worked out by hand, and tasks with known answers."""

from math import log, tanh

import gymnasium
import numpy as np
import pytest
import torch

from slm_lab import SpecError
from slm_lab.agent.quantiles import quantile_losses, shares_of_lowest
from slm_lab.spec.settings import with_defaults
from tests.agent.test_losses import (
    LOGITS,
    approx,
    build,
    columns,
    draw,
    draw_twins,
    log_density,
    mean_square,
    spec_of,
    transitions,
)
from tests.envs import NameTheSide
from tests.support import advance, algorithm_of, blocks, game, play, score, session_of

SETTLING = {"net": {"lr_scheduler_spec": {"name": "LinearToZero"}}}
PLAIN = {"distributional": False, "noisy": False, "double": False, "dueling": False}


def pinball(estimates, samples):
    """Dabney et al. 2018, equation 10, as a mean over the pairs."""
    total = 0
    for index, estimate in enumerate(estimates):
        for error in (sample - estimate for sample in samples):
            huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
            total += abs((index + 0.5) / len(estimates) - (float(error < 0))) * huber
    return total / len(estimates) / len(samples)


def test_the_quantile_loss_and_its_written_out_gradient():
    estimates, samples = torch.tensor([0.0, 2.0], requires_grad=True), torch.tensor([0.5, 4.0, -3.0])
    found = quantile_losses(estimates[:, None], samples[:, None])[0]
    assert found.item() == approx((0.25 * (0.125 + 3.5) + 0.75 * 2.5 + 0.25 * (1 + 4.5) + 0.75 * 1.5) / 6)
    torch.testing.assert_close(*(torch.autograd.grad(loss, estimates) for loss in (found, pinball(estimates, samples))))


def test_exactly_the_lowest_samples_are_kept_even_among_equals():
    shares = shares_of_lowest(torch.tensor([[3.0, 1.0], [1.0, 1.0], [2.0, 1.0]]), kept=2)
    assert shares.T.tolist() == [[0, 0.5, 0.5], [0.5, 0.5, 0]]


def test_tqc():
    tqc = build("TQC", "ContinuousCounter", alpha_init=0.5, num_quantiles=2, dropped_quantiles=1)
    draw(tqc.actor[1], [0.0, 0.0])
    draw_twins(tqc.critics, ([0.0, 1.0], [[0.0, 2.0]]), ([3.0, 4.0],))
    draw_twins(tqc.target.net, ([8.0, 9.0],), ([2.0, 5.0],))  # both that are dropped are the first critic's
    results = tqc.optimize(transitions([[0.5], [0.5]], normal=[[[0.3]] * 2, [[-0.4]] * 2]))
    samples = [1 + 0.5 * (kept - 0.5 * log_density(0.3)) for kept in (2, 5)]
    pairs = [(estimates, targets) for estimates in ([1, 2], [3, 4]) for targets in (samples, [1])]
    assert results["loss"] == approx(sum(pinball(*pair) for pair in pairs) / 4)
    assert results["actor_loss"] == approx(0.5 * log_density(-0.4) - (2 + tanh(-0.4)))


@pytest.mark.parametrize(("double", "next_quantiles"), [(True, [2, 4]), (False, [5, 7])])
def test_rainbow(double, next_quantiles):
    rainbow = build("Rainbow", num_quantiles=2, double=double)
    draw(rainbow.q.head, [1.0, 2.0, 0.0, 0.0, 2.0, 2.0])  # the state's quantiles, and then each action's advantages
    draw(rainbow.q.deviation, [0.0, 0.5, 0.0], [[0.0], [0.25], [0.0]])
    draw(rainbow.target.net.head, [3.5, 5.5, 3.0, 3.0, 0.0, 0.0])
    results = rainbow.optimize(transitions([[0], [0]], normal=[[4.0, 1.0, -9.0, 1.0]], weight=[0.5, 1.0]))
    noise = (0.25 * 2 + 0.5) * -3  # on the first advantage, of which centring leaves half
    estimates, samples = [noise / 2, 1 + noise / 2], [1 + 0.5 * value for value in next_quantiles]
    assert results["loss"] == approx((0.5 * pinball(estimates, samples) + pinball(estimates, [1])) / 2)
    assert results["error"].tolist() == approx([np.mean(samples) + 1, 2])


def test_rainbow_with_every_improvement_off_is_dqn():
    keys = {"algorithm": PLAIN | {"num_step_returns": 1}, "memory": {"name": "Replay"}}
    rainbow, dqn = (
        play(blocks(*case, "CartPole-v1", 200, agent=agent)).weights()
        for *case, agent in [("Rainbow", keys), ("DQN", {})]
    )
    assert rainbow.keys() == dqn.keys()
    for key, expected in dqn.items():
        np.testing.assert_allclose(rainbow[key], expected, atol=1e-5, err_msg=key)


class Lottery(gymnasium.Wrapper):
    """One step, which pays 0 or 40 by chance."""

    def __init__(self):
        super().__init__(NameTheSide("multi_binary"))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 40.0 * self.np_random.integers(2), *rest


def test_rainbow_learns_a_distribution_with_no_range_given():
    agent = {"algorithm": {"num_quantiles": 2, "noisy": False}, "memory": {"name": "Replay"}}
    agent["net"] = SETTLING["net"] | {"optim_spec": {"lr": 0.05}}
    rainbow = algorithm_of(play(blocks("Rainbow", f"{__name__}:Lottery", 1600, num_envs=4, agent=agent)))
    assert rainbow.q({"state": torch.ones(1, 2)}).mean(1)[0].tolist() == pytest.approx([0, 40], abs=2)


def test_rainbows_noise_explores_and_its_greedy_play_has_none():
    rainbow, batch = build("Rainbow", explore_var_spec=0), {"state": torch.ones(200, 1)}
    draw(rainbow.q.head, [0.0])
    noise = torch.rand(200, rainbow.noise_size, generator=torch.Generator().manual_seed(0))
    assert 70 < rainbow.act(batch, noise)["action"].sum() < 130
    assert not rainbow.act(batch, None)["action"].any()


def test_pqn():
    session = session_of(spec_of("PQN", time_horizon=3, minibatch_size=3, training_epoch=1, lam=0.25))
    pqn = algorithm_of(session)
    draw(pqn.q.head, [0.0, -1.0], 1.0)  # the best Q is the step's index, and the other action is worth 1 less
    session.begin()
    taken = []
    for t in range(3):
        advance(session, t + 1)
        taken.append(t - session.aeb_space.groups[0].rows.action.item())
    second = 1 + 0.5 * (0.75 * 2 + 0.25 * 1)
    targets = [1 + 0.5 * (0.75 * 1 + 0.25 * second), second, 1]
    assert taken != [0, 1, 2]  # so some action was not the best, and that does not cut the trace
    assert pqn.report()["loss"] == approx(mean_square(*np.subtract(taken, targets)))


@pytest.mark.parametrize("name", ["SIL", "PPOSIL"])
def test_self_imitation_learns_only_from_what_did_better_than_expected(name):
    sil = build(name, sil_policy_loss_coef=0.3, sil_val_loss_coef=0.1)
    draw(sil.actor.head, LOGITS)
    draw(sil.critic.head, [1.0])
    batch = columns(state=[[1.0], [1.0]], action=[[0], [1]], value_target=[3.0, 0.0], unit=[5.0, 5.0])
    assert sil.optimize(batch, sil.imitate)["sil_loss"] == approx((0.3 * -2 * 5 * log(0.25) + 0.1 * 2**2 / 2) / 2)


@pytest.mark.parametrize(("truncate", "last"), [(False, 1), (True, 1 + 0.5 * 8)])
def test_a_past_return_spans_rollouts_and_bootstraps_at_a_time_limit(truncate, last):
    spec = spec_of("SIL", training_frequency=2, sil_max_size=15)
    session = session_of(with_defaults(spec, {"env": {"length": 5, "truncate": truncate, "num_envs": 2}}))
    sil = algorithm_of(session)
    draw(sil.critic.head, [8.0])
    session.begin()
    advance(session, 24)  # two steps into each copy's third episode
    [batch] = sil.past.batches(1, 200, sil.rng)
    expected = {(t, 2 - 0.5 ** (3 - t) + 0.5 ** (4 - t) * last) for t in range(5)}
    assert set(zip(batch["state"][:, 0], batch["return"].round(6), strict=True)) == expected


def test_self_imitation_alone_solves_a_bandit_from_slm_labs_keys():
    memory = {"name": "OnPolicyReplay", "sil_replay_name": "Replay", "batch_size": 32, "max_size": 99, "use_cer": True}
    agent = {"algorithm": {"policy_loss_coef": 0, "val_loss_coef": 0}, "memory": memory}
    session = play(blocks("SIL", "NameTheSide", 120, agent=agent))
    assert (score(session), len(algorithm_of(session).past)) == (1, 99)


@pytest.mark.parametrize("name", ["Rainbow", "PQN", "PPOSIL"])
def test_an_illegal_action_is_never_taken(name):
    assert score(play(blocks(name, "MaskedBandit", 600, num_envs=4))) == 0  # the environment asserts


@pytest.mark.parametrize("name", ["Rainbow", "PQN", "TQC"])
def test_a_chain_gets_its_discounted_values(name):
    env, agent = "ContinuousCounter" if name == "TQC" else "Counter", SETTLING | {"algorithm": {"gamma": 0.5}}
    algorithm = algorithm_of(play(blocks(name, env, 1600, num_envs=4, agent=agent)))
    with torch.no_grad():
        values = algorithm.state_value({"state": torch.arange(3.0)[:, None]})
    assert values.tolist() == pytest.approx([1.75, 1.5, 1], abs=0.1)


@pytest.mark.parametrize("name", ["Rainbow", "PQN", "TQC", "PPOSIL"])
def test_bodies_with_their_own_weights_and_bonuses_learn_opposite_answers(name, caplog):
    agent = {"share_weights": False, "bonus": "RND" if name in ("Rainbow", "PPOSIL") else None}
    session = play(game(name, "Seats", 300, num_envs=2, agent=agent, continuous=name == "TQC"))
    returns = session.evaluators[0].run(1, 4)["total_reward"]
    assert returns.tolist() == pytest.approx([1] * len(returns), abs=0.1)
    assert "body by body" not in caplog.text


def test_the_bonus_is_the_standardised_error_of_the_predictor():
    dqn = build("DQN", agent={"bonus": {"hid_layers": [], "features": 1, "coef_spec": 0.1}})
    rnd = dqn.exploration_bonus
    draw(rnd.random_net[0], [1.0], 2.0)
    draw(rnd.predictor[2], [0.0])
    results = dqn.optimize(columns(state=[[10.0], [30.0]]), rnd.distill)  # standardised, they are −1 and 1
    assert (results["novelty"].tolist(), results["rnd_loss"]) == (approx([1, 9]), approx(5))
    assert rnd.bonus(results["novelty"], 0).tolist() == pytest.approx([-0.1, 0.1], rel=0.01)


@pytest.mark.parametrize(("bonus", "expected"), [("RND", 1), (None, 0)])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_only_curiosity_finds_the_end_of_a_corridor_and_scores_stay_the_environments(name, bonus, expected):
    spec = blocks(name, "tests.goals:Corridor", 8000, length=11, num_envs=8, meta={"defaults": "tuned"})
    session = play(spec | {"agent": {"algorithm": {"name": name, "gamma": 0.9}, "bonus": bonus}})
    assert score(session, 1) == expected
    assert set(session.aeb_space.groups[0].assembler.take_episodes()["total_reward"]) == {0, expected}


def test_weights_move_between_agents_with_and_without_a_bonus():
    curious, plain = (build("DQN", agent={"bonus": bonus}) for bonus in ("RND", None))
    for source, other, bias in ((curious, plain, 3.0), (plain, curious, 4.0)):
        draw(source.q.head, [bias])
        other.load_weights(source.weights())
        assert other.q.head.bias.tolist() == [bias] * 2


@pytest.mark.parametrize(
    ("name", "env", "agent", "problem"),
    [
        ("TQC", "Counter", {}, "TQC needs a Box"),
        ("TQC", "ContinuousCounter", {"algorithm": {"dropped_quantiles": 25}}, "would leave none"),
        ("Rainbow", "ContinuousCounter", {}, "Rainbow needs a Discrete"),
        ("PQN", "Counter", {"memory": {"name": "Replay"}}, "cannot learn from Replay"),
        ("IQL", "Counter", {"bonus": "RND"}, "does not explore"),
        ("PPO", "Counter", {"bonus": "ICM"}, "RND"),
    ],
)
def test_what_cannot_work_is_refused(name, env, agent, problem):
    with pytest.raises(SpecError, match=problem):
        session_of(blocks(name, env, agent=agent))


@pytest.mark.parametrize(("name", "net"), [("PQN", "ConvNet"), ("Rainbow", "ConvNet"), ("DQN", "MLPNet")])
def test_a_small_grid_gets_a_small_convolution(name, net):
    spec = blocks(name, "NameTheSide", observations="image", meta={"defaults": "tuned"})
    assert session_of(spec | {"agent": {"algorithm": {"name": name}}}).spec.agent[0].net.type == net


def test_quantiles_and_noise_compile_to_what_runs_eagerly(caplog):
    agent = {"net": {"optim_spec": {"eps": 1e-3, "lr": 0.003}}}
    eager, compiled = (
        play(blocks("Rainbow", "CartPole-v1", 128, num_envs=4, agent=agent, meta={"compile": compiles}))
        for compiles in (False, True)
    )
    assert len(compiled.compiler.compiled_steps) == 2 and "eagerly" not in caplog.text
    for key, expected in eager.weights().items():
        np.testing.assert_allclose(compiled.weights()[key], expected, atol=1e-5, rtol=1e-5, err_msg=key)
