"""A trace computes what its function would."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import slm_lab
from slm_lab.compute import trace
from tests.support import algorithm_of, blocks, play, session_of

pytestmark = pytest.mark.usefixtures("no_report")

FUNCTIONS = {
    "a literal that is changed": lambda x: torch.tensor([1.0, 2.0, 3.0]).mul_(x[0]),
    "zeros that are changed": lambda x: x.new_zeros(3).add_(x[1]) + torch.ones(3).mul_(x[0]),
    "a shape that changes in place": lambda x: (2 * x[:1]).squeeze_(0).sum(0).unsqueeze_(0),
    "a reshape that copies": lambda x: x.T.reshape(-1) - x.T.contiguous().view(-1).exp(),
    "several results": lambda x: sum(part.float() for part in x.max(1)),
    "a normalisation": lambda x: torch.nn.functional.layer_norm(x, (3,)),
    "numbers beside each type": lambda x: (x > 0) * 0.1 + x.long() / 3 + (x.double() / 3).float() + (1 - x.relu()),
    "rounded division": lambda x: torch.div(9 * x, 2, rounding_mode="floor").add_(x, alpha=3).sub(0.3, alpha=2),
    "a scalar beside a narrower type": lambda x: (x.sum().double() * 0.1 * x.bfloat16() * 0.3).float(),
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_()[:, 1:].sigmoid().std(), x)[0],
    "a loss with scratch space": lambda x: torch.nn.functional.binary_cross_entropy(x.sigmoid(), x.tanh().abs()),
    "a mean loss": lambda x: torch.nn.functional.smooth_l1_loss(x, x.sin()),
    "a given output": lambda x: torch.div(x, x.exp(), out=torch.zeros(2, 3)),
    "its input changed": lambda x: x.mul_(3).clone(),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_trace_repeats_its_function_on_new_values(function):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, generator=generator)
    first, result = x.clone(), torch.zeros_like(function(x.clone()))
    traced = trace.Trace(lambda given, out: out.copy_(function(given.detach())), [x, result])
    assert torch.equal(x, first) and not result.any()
    for _ in range(3):
        expected = x.copy_(3 * torch.randn(2, 3, generator=generator)).clone()
        traced.run()
        assert torch.equal(result, function(expected))
        assert torch.equal(x, expected)


def test_random_draws_are_made_anew():
    result, seen, before = torch.zeros(3), set(), torch.get_rng_state()
    traced = trace.Trace(lambda out: out.copy_(torch.rand_like(out) + torch.rand(3)), [result])
    assert torch.equal(torch.get_rng_state(), before)
    for _ in range(3):
        traced.run()
        seen.add(tuple(result.tolist()))
    assert len(seen) == 3


def traced_steps(session):
    return [step.is_traced for step in algorithm_of(session).trainer.steps.updates.values()]


@pytest.mark.parametrize(
    ("meta", "traces"), [({"compile": "auto"}, True), ({}, False), ({"compile": "auto", "trace": False}, False)]
)
def test_it_is_the_default_but_for_compile_false(meta, traces):
    spec = blocks("PPO", "CartPole-v1", 32, meta={"trace": None} | meta)
    session = play(spec)
    assert traced_steps(session) == [traces]
    assert session_of(session.spec.to_json()).meta.trace == traces
    assert not slm_lab.Session(slm_lab.Spec.parse(spec), dev=True).meta.trace


def test_a_large_step_is_not_traced(monkeypatch):
    monkeypatch.setattr(trace, "MOST_BYTES", 10_000)
    session = play(blocks("PPO", "CartPole-v1", 32, meta={"trace": True}))
    assert traced_steps(session) == [False]
    assert algorithm_of(session).updates


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    session_of(blocks("PPO", "Pendulum-v1", 32, max_t=5), out := tmp_path_factory.mktemp("run")).run()
    return out


OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (12, 3))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu")])
@pytest.mark.parametrize("inside", [range(4), range(4, 12), range(12)])
def test_a_saved_policy_acts_alike_in_any_mode_of_torch(run, mode, inside):
    plain, actions = slm_lab.load_policy(run), []
    with mode():
        policy = slm_lab.load_policy(run)
    for index, observation in enumerate(OBSERVATIONS):
        with mode() if index in inside else nullcontext():
            actions.append(policy.act(observation).item())
    assert actions == [plain.act(own).item() for own in OBSERVATIONS]
    assert len(set(actions)) == len(actions)


def test_acting_never_rewinds_the_generator_that_other_threads_draw_from(run, monkeypatch):
    policy, rewinds = slm_lab.load_policy(run), []
    monkeypatch.setattr(torch, "set_rng_state", rewinds.append)
    for observation in OBSERVATIONS:
        policy.act(observation)
    assert not rewinds
