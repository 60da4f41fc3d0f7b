"""Each algorithm's whole loss, against a value worked out by hand from its paper.

The nets have no hidden layers and no learning rate, so each is a line that the test draws.
"""

from functools import partial
from math import exp, log, pi, tanh

import numpy as np
import pytest
import torch

from slm_lab.spec.settings import with_defaults
from tests.support import advance, algorithm_of, blocks, play, record, session_of

approx = partial(pytest.approx, rel=1e-5)
LINES = {"net": {"hid_layers": [], "optim_spec": {"lr": 0}}}


def spec_of(name, env="Counter", agent=None, frames=100, **algorithm):
    agent = with_defaults(LINES | {"algorithm": {"gamma": 0.5} | algorithm}, agent or {})
    return blocks(name, env, frames, agent=agent)


def build(*arguments, **keys):
    return algorithm_of(session_of(spec_of(*arguments, **keys)))


def draw(layer, bias, weight=0.0):
    with torch.no_grad():
        layer.bias[:], layer.weight[:] = torch.tensor(bias), torch.tensor(weight)


def draw_twins(twins, first, second):
    for critic, line in zip(twins.critics, (first, second), strict=True):
        draw(critic.head, *line)


def columns(**values):
    return {name: np.array(column) for name, column in values.items()}


def transitions(action, **more):
    """From state 1 to state 2, for a reward of 1. The second ends its episode."""
    states = {"state": [[1.0], [1.0]], "next_state": [[2.0], [2.0]]}
    return columns(**states, action=action, reward=[1.0, 1.0], terminated=[False, True], **more)


def mean_square(*errors):
    return sum(error**2 for error in errors) / len(errors)


# The policy gives action 0 a chance of 1/4, and action 1 one of 3/4.
LOGITS, ENTROPY = [0.0, log(3)], -(0.25 * log(0.25) + 0.75 * log(0.75))
ON_POLICY = {"state": [[1.0], [1.0]], "action": [[0], [1]], "advantage": [-1.0, 2.0]}


@pytest.mark.parametrize(
    ("clip_vloss", "value_loss"),
    # The value is 1, and was 0.5. Clipped, it is 0.7, which is further from the target of 3, and nearer to that of 0.
    [(False, mean_square(1 - 3, 1 - 0)), (True, mean_square(0.7 - 3, 1 - 0))],
)
def test_ppo(clip_vloss, value_loss):
    ppo = build("PPO", clip_vloss=clip_vloss, normalize_advantages=False, entropy_coef_spec=0.1)
    draw(ppo.actor.head, LOGITS)
    draw(ppo.critic.head, [1.0])
    batch = columns(**ON_POLICY, log_prob=[log(0.5)] * 2, value=[0.5, 0.5], value_target=[3.0, 0.0])
    surrogate = (0.8 * -1 + 1.2 * 2) / 2  # the ratios, 0.5 and 1.5, are both clipped
    assert ppo.optimize(batch)["loss"] == approx(-surrogate + 0.5 * value_loss - 0.1 * ENTROPY)


@pytest.mark.parametrize("name", ["ActorCritic", "ACKTR", "Reinforce"])
def test_the_policy_gradient(name):
    algorithm = build(name, entropy_coef_spec=0.1)
    draw(algorithm.actor.head, LOGITS)
    expected = -(-1 * log(0.25) + 2 * log(0.75)) / 2 - 0.1 * ENTROPY
    if name != "Reinforce":
        draw(algorithm.critic.head, [1.0])
        expected += 0.5 * mean_square(1 - 3, 1 - 0)
    assert algorithm.optimize(columns(**ON_POLICY, value_target=[3.0, 0.0], weight=[1.0, 1.0]))["loss"] == approx(
        expected
    )


def test_sarsa():
    session = session_of(spec_of("SARSA", training_frequency=3))
    sarsa = algorithm_of(session)
    draw(sarsa.q.head, [0.0, 0.0], 1.0)  # Q is the step's index, whatever the action
    session.begin()
    advance(session, 3)
    assert sarsa.report()["loss"] == approx(mean_square(0 - (1 + 0.5 * 1), 1 - (1 + 0.5 * 2), 2 - 1))


@pytest.mark.parametrize(("name", "next_value"), [("DQN", 6), ("VanillaDQN", 4), ("DoubleDQN", 5)])
def test_q_learning(name, next_value):
    dqn = build(name)
    draw(dqn.q.head, [0.0, 0.0], [[1.0], [2.0]])
    if name != "VanillaDQN":
        draw(dqn.target.net.head, [6.0, 5.0])
    assert dqn.optimize(transitions([[0], [0]]))["loss"] == approx(mean_square(1 - (1 + 0.5 * next_value), 1 - 1))


def test_priorities_weigh_the_loss_and_get_the_errors():
    dqn = build("DQN")
    draw(dqn.q.head, [0.0, 0.0])
    draw(dqn.target.net.head, [6.0, 5.0])
    results = dqn.optimize(transitions([[0], [0]], weight=[0.5, 1.0]))
    assert results["loss"] == approx((0.5 * 4**2 + 1**2) / 2)
    assert results["error"].tolist() == [4, 1]


@pytest.mark.parametrize(("name", "next_value"), [("DQN", 2), ("DoubleDQN", 2), ("SoftActorCritic", 1.5 + log(2))])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_mask_goes_from_the_replay_to_the_target(name, next_value, steps):
    """Action 0 is worth 100, but never legal. Each episode is cut short after a step that pays 1."""
    keys = {"alpha_init": 1} if name == "SoftActorCritic" else {}
    spec = spec_of(name, "MaskedCounter", training_start_step=1000, num_step_returns=steps, **keys)
    algorithm = algorithm_of(play(spec, 8))
    if name == "SoftActorCritic":
        draw(algorithm.actor[1], [0.0] * 3)
        draw_twins(algorithm.critics, ([0.0] * 3,), ([0.0] * 3,))
        draw_twins(algorithm.target.net, ([100.0, 2.0, 7.0],), ([100.0, 3.0, 1.0],))
    else:
        draw(algorithm.q.head, [100.0, 0.0, 0.0])
        draw(algorithm.target.net.head, [100.0, 2.0, 1.0])
    batch = algorithm.sample() | {"normal": np.zeros((2, 32, 3))}
    assert algorithm.optimize(batch)["loss"] == approx((1 + 0.5 * next_value) ** 2)


def log_density(normal):
    """Of tanh(x), for a standard normal x. Haarnoja et al. 2018, equation 21."""
    return -(normal**2) / 2 - log(2 * pi) / 2 - log(1 - tanh(normal) ** 2)


def test_continuous_sac():
    sac = build("SoftActorCritic", "ContinuousCounter", alpha_init=0.5)
    draw(sac.actor[1], [0.0, 0.0])
    draw_twins(sac.critics, ([1.0], [[0.0, 2.0]]), ([3.0],))
    draw_twins(sac.target.net, ([9.0],), ([0.0], [[1.0, 1.0]]))
    results = sac.optimize(transitions([[0.5], [0.5]], normal=[[[0.3]] * 2, [[-0.4]] * 2]))
    target = 1 + 0.5 * (2 + tanh(0.3) - 0.5 * log_density(0.3))  # the second target critic is the lower
    assert results["loss"] == approx(mean_square(2 - target, 3 - target, 2 - 1, 3 - 1))
    assert results["actor_loss"] == approx(0.5 * log_density(-0.4) - (1 + 2 * tanh(-0.4)))  # and here the first
    assert results["entropy"] == approx(-log_density(-0.4))


def test_discrete_sac():
    sac = build("SoftActorCritic", alpha_init=0.5)
    draw(sac.actor[1], LOGITS)
    draw_twins(sac.critics, ([1.0, 4.0],), ([2.0, 3.0],))
    draw_twins(sac.target.net, ([8.0, 2.0],), ([4.0, 6.0],))
    results = sac.optimize(transitions([[0], [1]], normal=np.zeros((2, 2, 2))))
    target = 1 + 0.5 * (0.25 * 4 + 0.75 * 2 + 0.5 * ENTROPY)
    assert results["loss"] == approx(mean_square(1 - target, 2 - target, 4 - 1, 3 - 1))
    assert results["actor_loss"] == approx(-(0.25 * 1 + 0.75 * 3 + 0.5 * ENTROPY))


def test_crossq_normalises_states_and_next_states_together_and_then_holds_its_statistics():
    crossq = build("CrossQ", "ContinuousCounter", alpha_init=0.5)
    draw(crossq.actor[1], [0.0, 0.0])
    draw_twins(crossq.critics, ([0.0], [[1.0, 0.0]]), ([5.0],))
    results = crossq.optimize(transitions([[0.0], [0.0]], normal=np.zeros((2, 2, 1))))
    spread = 0.5 / (0.25 + 1e-3) ** 0.5  # states 1 and 2 have a mean of 1.5, and a variance of 0.25
    target = 1 + 0.5 * (spread - 0.5 * log_density(0))
    assert results["loss"] == approx(mean_square(-spread - target, 5 - target, -spread - 1, 5 - 1))
    assert results["actor_loss"] == approx(0.5 * log_density(0) + spread)


@pytest.mark.parametrize(("normal", "jitter"), [(1.0, 0.2), (-9.0, -0.5), (9.0, 1 - tanh(0.7))])
def test_td3(normal, jitter):
    """The noise on the target's action is scaled, then clipped, and then kept within the action's bounds."""
    td3 = build("TD3", "ContinuousCounter")
    draw(td3.actor[1], [0.2])
    draw(td3.target_actor.net[1], [0.7])
    draw_twins(td3.critics, ([3.0], [[0.0, 2.0]]), ([1.0],))
    draw_twins(td3.target_critics.net, ([9.0],), ([0.0], [[1.0, 1.0]]))
    results = td3.optimize(transitions([[0.5], [0.5]], normal=[[normal]] * 2))
    target = 1 + 0.5 * (2 + tanh(0.7) + jitter)
    assert results["loss"] == approx(mean_square(4 - target, 1 - target, 4 - 1, 1 - 1))
    assert results["actor_loss"] == approx(-(3 + 2 * tanh(0.2)))  # by the first critic, though it is the higher


@pytest.mark.parametrize(("name", "delay"), [("TD3", 2), ("TD3", 3), ("CrossQ", 3), ("SoftActorCritic", 1)])
def test_the_actor_updates_once_in_policy_delay(name, delay):
    algorithm = algorithm_of(play(spec_of(name, "ContinuousCounter", frames=64 + 4 * 12, policy_delay=delay)))
    assert (algorithm.critic_optimizer.count, algorithm.actor_optimizer.count) == (12, 12 / delay)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return {"memory": {"dataset": record(tmp_path_factory.mktemp("dataset"), "Counter", episodes=1)}}


def test_behaviour_cloning(dataset):
    cloning = build("BehaviorCloning", agent=dataset)
    draw(cloning.actor.head, LOGITS)
    assert cloning.optimize(transitions([[0], [1]]))["loss"] == approx(-(log(0.25) + log(0.75)) / 2)


def test_iql(dataset):
    iql = build("IQL", agent=dataset, expectile=0.7, beta=2, max_weight=10)
    draw(iql.actor.head, LOGITS)
    draw(iql.value.head, [1.0], 1.0)
    draw_twins(iql.critics, ([1.0, 4.0],), ([2.0, 3.0],))
    draw_twins(iql.target.net, ([1.0, 9.0],), ([6.0, 4.0],))
    results = iql.optimize(transitions([[0], [1]]))
    # V is 2 now and 3 next, so the advantages are 1 - 2 and 4 - 2. The second's weight, exp(4), is capped.
    assert results["value_loss"] == approx((0.3 * 1**2 + 0.7 * 2**2) / 2)
    assert results["actor_loss"] == approx(-(exp(-2) * log(0.25) + 10 * log(0.75)) / 2)
    assert results["loss"] == approx(mean_square(1 - 2.5, 2 - 2.5, 4 - 1, 3 - 1))
