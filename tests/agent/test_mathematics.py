import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as reference

from slm_lab.agent.algorithm.ppo import clipped_surrogate
from slm_lab.agent.distributions import action_distribution, gaussian, squashed_gaussian
from slm_lab.agent.exploration import choose
from slm_lab.agent.learning_rates import LinearToZero, LRScheduler
from slm_lab.agent.normalize import RewardScaler, RunningMoments
from slm_lab.agent.returns import generalized_advantage, n_step_advantage, td_target
from slm_lab.agent.schedules import Schedule

NUMBER = st.floats(-5, 5)
STEPS = st.lists(st.tuples(NUMBER, NUMBER, st.sampled_from(["on", "on", "cut", "terminated"])), min_size=1, max_size=30)


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_advantages_do_not_cross_a_truncation():
    zeros, terminated, cut = np.zeros(4), np.array([0, 0, 0, 1], bool), np.array([0, 1, 0, 1], bool)
    assert generalized_advantage(np.array([0, 0, 100, 100]), zeros, zeros, terminated, cut, 1, 1).tolist() == [
        0,
        0,
        200,
        100,
    ]


def test_gae_by_hand():
    no = np.zeros(2, bool)
    found = generalized_advantage(np.array([1, 2]), np.array([3, 4]), np.array([4, 10]), no, no, 0.5, 0.5)
    assert found.tolist() == [0 + 0.25 * 3, 3]


@given(STEPS, st.integers(1, 40))
def test_n_step_advantage_is_the_definition(steps, n):
    reward, value, end = map(np.array, zip(*steps, strict=True))
    cut, terminated = (end != "on") | (np.arange(len(end)) == len(end) - 1), end == "terminated"
    next_value = np.where(cut, 7.0, np.roll(value, -1))
    found = n_step_advantage(reward, value, next_value, terminated, cut, 0.9, n)
    for t in range(len(steps)):
        last = min(t + n - 1, t + cut[t:].argmax())
        total = sum(0.9 ** (k - t) * reward[k] for k in range(t, last + 1))
        assert found[t] == pytest.approx(
            total + 0.9 ** (last + 1 - t) * next_value[last] * ~terminated[last] - value[t], abs=1e-9
        )


def test_td_target_and_clipped_surrogate_by_hand():
    assert td_target(torch.ones(2), torch.tensor([4.0, 4.0]), torch.tensor([False, True]), 0.5).tolist() == [3, 1]
    ratio, advantage = torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    assert clipped_surrogate(ratio, advantage, torch.tensor(0.25)).tolist() == [1.25, -2, 0.5, -0.75]


def test_a_masked_hybrid_distribution_agrees_with_torch():
    outputs, log_std = (4 * uniform(1, 9) - 2).expand(40_000, -1), torch.tensor([-1.0, 0.5])
    mask = torch.tensor([1, 1, 1, 1, 1, 0, 1], dtype=torch.bool)
    policy = action_distribution(outputs, (2, 2, 3), log_std, mask)
    logits = outputs[0, :7].masked_fill(~mask, -torch.inf).split([2, 2, 3])
    parts = [reference.Categorical(logits=own) for own in logits]
    parts += [reference.Normal(mean, std) for mean, std in zip(outputs[0, 7:], log_std.exp(), strict=True)]
    action = policy.sample(uniform(40_000, 9))
    torch.testing.assert_close(
        policy.log_prob(action), sum(p.log_prob(a) for p, a in zip(parts, action.T, strict=True))
    )
    torch.testing.assert_close(policy.entropy()[0], sum(part.entropy() for part in parts))
    torch.testing.assert_close(action[:, 2].long().bincount() / 40_000, parts[2].probs, atol=0.01, rtol=0)
    torch.testing.assert_close(action[:, 3:].std(0), log_std.exp(), atol=0, rtol=0.02)
    assert not (action[:, 2] == 1).any()


def test_the_squashed_gaussian_agrees_with_torch():
    mean, log_std = uniform(50, 2) - 0.5, torch.full((50, 2), -0.7)
    action, log_prob = squashed_gaussian(mean, log_std, uniform(2, 50).T)
    expected = reference.TransformedDistribution(reference.Normal(mean, log_std.exp()), reference.TanhTransform())
    torch.testing.assert_close(log_prob, expected.log_prob(action).sum(1), atol=1e-4, rtol=0)


def test_the_ends_of_the_uniform_range_give_finite_noise():
    low, high = gaussian(torch.tensor([0, 1 - 2**-24]))
    assert -6 < low == -high < -5


def test_exploration_has_the_stated_chances_and_is_always_legal():
    q, mask = torch.tensor([0.0, 100.0, math.log(9)]).expand(20_000, 3), torch.tensor([True, False, True])

    def shares(policy, explore_var):
        return (choose(q, mask, policy, torch.tensor(explore_var), uniform(20_000, 4)).bincount() / 20_000).tolist()

    for policy, explore_var, worst in [
        ("epsilon_greedy", 1.0, 0.5),
        ("epsilon_greedy", 0.2, 0.1),
        ("boltzmann", 2.0, 0.25),
        ("boltzmann", 0.0, 0),
    ]:
        found = shares(policy, explore_var)
        assert found[1] == 0
        assert found[0] == pytest.approx(worst, abs=0.01)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (0.3, [0.3] * 4),
        ({"name": "no_decay", "start_val": 1, "end_val": 0}, [1] * 4),
        ({"name": "linear_decay", "start_val": 1, "end_val": 0, "start_step": 100, "end_step": 300}, [1, 1, 0.5, 0]),
        ({"start_val": 0, "end_val": 4}, [0, 1, 2, 4]),
        ({"name": "rate_decay", "start_val": 1, "end_val": 0.4}, [1, 0.9**5, 0.4, 0.4]),
    ],
)
def test_schedules(block, expected):
    schedule = Schedule.parse(block).resolved(max_frame=400)
    assert [schedule.at(frame) for frame in (0, 100, 200, 999)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", {"step_size": 7, "gamma": 0.5}),
        ("MultiStepLR", {"milestones": [3, 20], "gamma": 0.1}),
        ("ExponentialLR", {"gamma": 0.9}),
        ("CosineAnnealingLR", {"T_max": 40}),
        ("CosineAnnealingWarmRestarts", {"T_0": 8}),
        ("LinearLR", {"total_iters": 25}),
        ("ConstantLR", {"total_iters": 15}),
        ("PolynomialLR", {"total_iters": 40, "power": 2}),
        ("OneCycleLR", {"max_lr": 2.0, "total_steps": 50, "cycle_momentum": False}),
        ("CyclicLR", {"base_lr": 0.1, "max_lr": 2.0, "step_size_up": 8, "cycle_momentum": False}),
    ],
)
def test_a_torch_scheduler_acts_as_if_stepped_on_every_frame(name, arguments):
    rate = LRScheduler(name=name, **arguments).rate(0.5)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments)
    for frame in range(1, 34):
        optimizer.step()
        scheduler.step()
        if frame % 11 == 0:
            assert rate(frame) == pytest.approx(scheduler.get_last_lr()[0])


def test_linear_to_zero_stays_at_zero():
    rate = LinearToZero(name="LinearToZero").resolved(100).rate(2.0)
    assert [rate(frame) for frame in (0, 25, 100, 150)] == [2, 1.5, 0, 0]


@given(st.lists(st.lists(st.floats(999, 1001), min_size=1, max_size=9), min_size=1, max_size=6))
def test_running_moments_are_those_of_the_whole_stream(pieces):
    moments = RunningMoments(())
    for piece in pieces:
        moments.add(np.array(piece))
        moments.fold()
    whole = np.concatenate(pieces)
    assert (moments.mean, moments.variance) == pytest.approx((whole.mean(), whole.var()), abs=1e-9)


def test_each_environments_rewards_are_scaled_on_their_own():
    scaler = RewardScaler(gamma=0.5)
    scaler.add_rows(1, 0, SimpleNamespace(reward_scale=10.0, normalize_reward=True))
    scaler.add_rows(1, 1, SimpleNamespace(reward_scale="sign", normalize_reward=False))
    for ended in (False, True, False):
        step = {"reward": np.array([-2.0]), "terminated": np.array([False]), "truncated": np.array([ended])}
        arrived = [scaler.on_arrival(row, step | {"row": np.array([row])})["reward"][0] for row in range(2)]
    scaler.refresh()
    assert arrived == [-20, -1]
    learned = scaler.normalized({"row": np.array([0, 0, 1]), "reward": np.array([-20, 1e6, 1e6])})["reward"]
    assert learned.tolist() == pytest.approx([-20 / np.std([-20, -30, -20]), 10, 1e6])
