import copy
from types import SimpleNamespace

import pytest
import torch
from pydantic import TypeAdapter
from torch import nn

from slm_lab.compute.kfac import KFAC
from slm_lab.compute.optimizers import SGD, Optimizer, OptimSpec


@pytest.mark.parametrize(
    ("name", "arguments", "written_out"),
    [
        ("Adam", {}, True),
        ("Adam", {"betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}, True),
        ("AdamW", {"weight_decay": 0.3}, True),
        ("AdamW", {}, True),
        ("RMSprop", {"alpha": 0.9, "eps": 1e-3}, True),
        ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1}, True),
        ("SGD", {}, True),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, True),
        ("Adam", {"amsgrad": True}, False),
        ("RAdam", {}, False),
    ],
)
def test_steps_are_those_of_torch(name, arguments, written_out):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
    twin, inputs = copy.deepcopy(net), torch.randn(8, 3)
    own = Optimizer(
        [net], TypeAdapter(OptimSpec).validate_python({"name": name, "lr": 0.01, **arguments}), max_norm=0.5
    )
    reference = getattr(torch.optim, name)(twin.parameters(), lr=0.01, **arguments)
    for _ in range(10):
        own.minimize((net(inputs) - 3).square().mean())
        reference.zero_grad()
        (twin(inputs) - 3).square().mean().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        reference.step()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    assert (own.torch_optimizer is None) == written_out


@pytest.mark.parametrize("convolutional", [False, True])
def test_kfac_inverts_the_kronecker_product_and_keeps_to_its_trust_region(convolutional):
    torch.manual_seed(0)
    layer = nn.Conv2d(2, 3, 2, stride=2) if convolutional else nn.Linear(8, 3)
    inputs = torch.randn(20, 2, 2, 4) if convolutional else torch.randn(20, 8)
    pull = torch.randn_like(layer(inputs))  # the gradient of the log-likelihood at the layer's output
    hyper = SimpleNamespace(stat_decay=torch.tensor(0.99), damping=torch.tensor(0.1), kl_clip=torch.tensor(1e-3))
    kfac = KFAC([layer], SGD(name="SGD", lr=0.25), None, hyper)
    kfac.measure(lambda: (layer(inputs) * pull).flatten(1).sum(1))
    kfac.decompose()

    uses = torch.cat([half.flatten(1) for half in inputs.chunk(2, 3)]) if convolutional else inputs
    pulls = torch.cat([half.flatten(1) for half in pull.chunk(2, 3)]) if convolutional else pull
    outputs = pulls.T @ pulls / 20
    fisher = torch.block_diag(torch.kron(outputs, uses.T @ uses / len(uses)), outputs) + 0.1 * torch.eye(27)
    gradient = torch.randn(27)
    torch.testing.assert_close(
        kfac.natural_gradient(gradient), torch.linalg.solve(fisher, gradient), atol=1e-4, rtol=1e-4
    )

    before = kfac.weights.flat.clone()
    kfac.descend(gradient)
    moved = kfac.weights.flat - before
    assert (moved @ fisher @ moved).item() == pytest.approx(1e-3, rel=1e-3)
