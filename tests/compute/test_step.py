from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from slm_lab.compute import build
from slm_lab.compute.compiler import Compiler, cache_folder
from slm_lab.compute.recording import StepRecording
from slm_lab.compute.step import Step
from tests.search.support import wait_for

EXAMPLE = {"x": np.arange(6.0).reshape(2, 3)}


class Accumulator(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.scale = scale
        self.register_buffer("total", torch.zeros(3))

    def add(self, batch):
        return {"total": self.total.add_(self.scale * batch["x"][0]).clone()}


def make(owner, function=None):
    compiler = Compiler(enabled=True)
    return Step("add", owner, function or owner.add, EXAMPLE, compiler), compiler


def forbid_builds(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no build was expected")

    monkeypatch.setattr(build, "build_package", refuse)


def test_a_compiled_step_its_cache_and_its_guards(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SLM_LAB_CACHE", str(tmp_path))
    owner = Accumulator()
    step, compiler = make(owner)
    assert compiler.compiled_steps == {"add"}
    assert owner.total.tolist() == [0, 0, 0], "building must not change the state"
    transposed = np.arange(6.0).reshape(3, 2).T
    assert step({"x": transposed})["total"].tolist() == owner.total.tolist() == [0, 4, 8]

    owner.scale = 3.0
    assert step(EXAMPLE)["total"].tolist() == [0, 7, 14]
    assert "reads the Python value scale (test_step.py, line 2" in caplog.text

    forbid_builds(monkeypatch)
    assert make(Accumulator())[1].compiled_steps == {"add"}
    edited, compiler = make(Accumulator(scale=3.0))
    assert not compiler.compiled_steps, "edited code must not come from the cache"
    assert edited(EXAMPLE)["total"].tolist() == [0, 3, 6]
    assert "runs eagerly, because compiling it failed" in caplog.text

    [package] = cache_folder().glob("*.so")
    (cut := tmp_path / "cut").write_bytes(package.read_bytes()[:1000])
    cut.replace(package)
    assert make(Accumulator())[0](EXAMPLE)["total"].tolist() == [0, 2, 4]


def test_the_fingerprint_follows_the_arithmetic_and_nothing_else():
    def digest(function, size=3):
        return StepRecording(function, [torch.rand(size), torch.rand(size)]).digest

    assert digest(lambda a, b: a.exp() - 2 * b) == digest(lambda x, y: torch.exp(x).sub(y.mul(2)))
    variants = [
        digest(lambda a, b: a.exp() - 2 * b),
        digest(lambda a, b: a.exp() - 2 * b, size=4),
        digest(lambda a, b: a.exp() - 3 * b),
        digest(lambda a, b: a.exp() - 2 * a),
        digest(lambda a, b: a.sin() - 2 * b),
        digest(lambda a, b: a - torch.tensor([1.0, 2.0, 3.0])),
        digest(lambda a, b: a - torch.tensor([1.0, 2.0, 4.0])),
    ]
    assert len(set(variants)) == len(variants)


def _branch(owner, batch):
    return owner.add(batch) if batch["x"].sum() > 0 else {}


def _foreign(owner, batch, outside=torch.ones(())):  # noqa: B008
    return owner.add({"x": batch["x"] * outside})


def _assign(owner, batch):
    owner.total = owner.total + 2 * batch["x"][0]
    return {"total": owner.total}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_branch, "depends on a tensor's value"),
        (_foreign, "neither a parameter"),
        (_assign, "assigns to the tensor total"),
    ],
)
def test_what_would_compile_wrongly_runs_eagerly_and_says_why(function, reason, monkeypatch, caplog):
    forbid_builds(monkeypatch)
    owner = Accumulator()
    step, _ = make(owner, lambda batch: function(owner, batch))
    step(EXAMPLE)
    assert step(EXAMPLE)["total"].tolist() == [0, 4, 8]
    assert reason in caplog.text


def test_the_compiled_tanh_is_close_everywhere_and_keeps_nan():
    x = torch.cat([torch.linspace(-12, 12, 200_001), torch.tensor([0.0, 1e-30, 1e30, -torch.inf])])
    assert (build._tanh(x) - x.double().tanh()).abs().max() < 4e-7
    assert build._tanh(x).abs().max() <= 1
    assert build._tanh(torch.tensor(torch.nan)).isnan()


def test_a_step_is_built_in_the_background_and_changes_over_at_its_frame(monkeypatch, tmp_path):
    monkeypatch.setenv("SLM_LAB_CACHE", str(tmp_path))
    forbid_builds(monkeypatch)  # in this process
    owner, frame = Accumulator(), [0]
    with closing(Compiler(enabled=True, now=lambda: frame[0])) as compiler:
        step = Step("add", owner, owner.add, EXAMPLE, compiler, compiled_from=5)
        wait_for(lambda: list(cache_folder().glob("*.sha256")))
        for frame[0] in range(1, 7):
            assert step(EXAMPLE)["total"].tolist() == [0, 2 * frame[0], 4 * frame[0]]
            assert step.is_traced == (frame[0] >= 5)
