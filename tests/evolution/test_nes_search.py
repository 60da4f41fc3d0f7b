"""The strategies, against their formulas written out with dense matrices."""

import numpy as np
import pytest
import torch

from slm_lab.agent.evolution.nes.gaussians import exp_times
from slm_lab.agent.evolution.nes.search import Search, learning_rates, population_size, utilities
from slm_lab.agent.evolution.nes.settings import NESSettings
from slm_lab.spec.errors import RunError, SpecError

KINDS = [(strategy, variant) for strategy in ("xnes", "snes", "bdnes") for variant in ("standard", "paper")]


def settings(**keys):
    return NESSettings.parse({"name": "NES", **keys})


def search_of(layers=(7, 5), **keys):
    return Search(settings(**keys), layers, np.random.default_rng(0))


def expm(matrix):
    return torch.linalg.matrix_exp(torch.tensor(matrix)).numpy()


def factor(block):
    if hasattr(block, "log_factor"):
        return expm(block.log_factor)
    return np.diag(block.sigma) if hasattr(block, "sigma") else block.factor.copy()


def climb(search, generations):
    for _ in range(generations):
        search.tell(-((search.candidates.cumsum(1) - 1) ** 2).sum(1))
        search.draw()


@pytest.mark.parametrize(("size", "population", "rate"), [(48, 22, 0.0992), (342, 31, 0.0478), (3042, 42, 0.0200)])
def test_the_papers_population_and_rate(size, population, rate):
    own = settings(variant="paper", rescale_popsize=1.5, rescale_lrate=0.5)
    assert population_size(own, size) == population
    assert learning_rates(own, size) == pytest.approx((rate, rate), abs=5e-5)


def test_the_standard_population_and_rates():
    assert population_size(settings(), 10) == 10
    assert learning_rates(settings(), 10) == pytest.approx((1, 0.10061), abs=1e-5)
    assert learning_rates(settings(strategy="snes"), 10) == pytest.approx((1, 0.33536), abs=1e-5)


def test_utilities_follow_rank():
    fitness = np.array([3.0, 9, 1, 5, 0, 2, -1, -2])
    paper = np.log([1, 3, 1, 1.5, 1, 1, 1, 1])
    standard = np.log([5 / 3, 5, 1, 2.5, 1, 1.25, 1, 1])
    assert utilities(fitness, "paper") == pytest.approx(paper / paper.sum() - 1 / 8)
    assert utilities(fitness, "standard") == pytest.approx(standard / standard.sum() - 1 / 8)


def test_ties_share_their_utilities_and_nan_ranks_last():
    first, second, third, last = utilities(np.array([4.0, 3, 2, 1]), "standard")
    shared = (first + second) / 2
    assert utilities(np.array([np.nan, 7, -5, 7]), "standard") == pytest.approx([last, shared, third, shared])
    assert utilities(np.full(9, 500.0), "paper") == pytest.approx(np.zeros(9), abs=1e-15)


@pytest.mark.parametrize(("strategy", "variant"), KINDS)
@pytest.mark.parametrize("layers", [(30, 8), (2, 1)])  # more parameters than candidates, and fewer
def test_a_generation_is_the_dense_update(strategy, variant, layers):
    search = search_of(layers, strategy=strategy, variant=variant, mu_init=0.5, sigma_init=0.7)
    climb(search, 3)
    fitness = np.random.default_rng(1).normal(size=len(search.candidates))
    weights, expected = utilities(fitness, variant), []
    for block, noise, steps in zip(search.blocks, search.noise, search.steps, strict=True):
        (mean_rate, rate), before = learning_rates(search.settings, len(block.mean)), factor(block)
        assert steps == pytest.approx(noise @ before.T, abs=1e-6)
        gradient = sum(u * (np.outer(z, z) - np.eye(len(z))) for u, z in zip(weights, noise, strict=True)) * rate / 2
        if strategy == "snes":
            after = before * np.exp(gradient.diagonal())
        else:
            after = expm(block.log_factor + gradient) if variant == "paper" else before @ expm(gradient)
        expected.append((block.mean + mean_rate * before @ (weights @ noise), after))
    search.tell(fitness)
    for block, (mean, after) in zip(search.blocks, expected, strict=True):
        assert block.mean == pytest.approx(mean, abs=1e-6)
        assert factor(block) == pytest.approx(after, abs=1e-9)
        assert block.log_volume == pytest.approx(np.linalg.slogdet(after)[1])


@pytest.mark.parametrize("scale", [0, 1e-9, 0.1, 1])
@pytest.mark.parametrize("size", [1, 3, 80])
def test_the_action_of_an_exponential(size, scale):
    rng = np.random.default_rng(0)
    half, rows = rng.normal(size=(size, size)) * scale / 2, rng.normal(size=(4, size))
    for matrix in (half + half.T, half + half.T + np.diag(np.where(np.arange(size) % 2, 0, -9.2))):
        exact = rows @ expm(matrix)
        assert abs(exp_times(torch.tensor(matrix), torch.tensor(rows)).numpy() - exact).max() < 1e-6 * abs(exact).max()


@pytest.mark.parametrize(("strategy", "variant"), KINDS)
def test_growth_keeps_the_mean_and_the_covariance(strategy, variant):
    search = search_of(strategy=strategy, variant=variant, mu_init=0.5, sigma_new=0.01)
    climb(search, 10)
    block, old = search.blocks[0], np.r_[0:2, 42 : 40 + len(search.blocks[0].mean)]
    mean, state, before = search.mean, {name: getattr(block, name) for name in block.saved}, factor(block)
    assert strategy == "snes" or abs(np.triu(before, 1)).max() > 0.01
    search.grow(2, 40)
    assert np.array_equal(search.mean, np.insert(mean, 2, np.zeros(40)))
    for name, array in state.items():
        if np.ndim(array):
            assert np.array_equal(getattr(block, name)[np.ix_(*[old] * array.ndim)], array)
    expected = 1e-4 * np.eye(len(block.mean))
    expected[np.ix_(old, old)] = before @ before.T
    assert factor(block) @ factor(block).T == pytest.approx(expected, abs=1e-12)
    assert block.log_volume == pytest.approx(np.linalg.slogdet(expected)[1] / 2)
    search.draw()
    assert {len(noise) for noise in search.noise} == {15}  # every block follows the one that grew
    search.tell(np.zeros(15))
    assert factor(block) @ factor(block).T == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("strategy", "variant"), KINDS)
def test_it_converges(strategy, variant):
    search = search_of((3, 2), strategy=strategy, variant=variant)
    for _ in range(250):
        search.tell(-((search.candidates - 2) ** 2).sum(1))
        search.draw()
    assert search.mean == pytest.approx(np.full(5, 2), abs=1e-2)
    assert search.statistics() == pytest.approx({"search_mean": 2, "search_spread": 0, "convergence": 0}, abs=1e-2)


@pytest.mark.parametrize("variant", ["standard", "paper"])
def test_one_block_is_xnes(variant):
    searches = [search_of([9], strategy=strategy, variant=variant) for strategy in ("xnes", "bdnes")]
    for search in searches:
        climb(search, 5)
    assert np.array_equal(searches[0].candidates, searches[1].candidates)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rescale_lrate": 0.5}, "rescale_lrate: this factor belongs to the paper"),
        ({"variant": "paper", "rescale_popsize": 2, "population": 9}, "rescale_popsize: .* Remove one"),
        ({"variant": "paper", "population": 4}, "population: .* need 5 candidates"),
        ({"variant": "paper", "rescale_popsize": 0.1}, "rescale_popsize: .* need 5 candidates"),
        ({"compressor": {"novelty": 0}}, "compressor.novelty"),
    ],
)
def test_settings_that_cannot_work(keys, message):
    with pytest.raises(SpecError, match=message):
        search_of(**keys)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("strategy", ["xnes", "snes"])
def test_divergence_stops_the_run(strategy):
    with pytest.raises(RunError, match="without bound"):
        climb(search_of(strategy=strategy, variant="paper", rescale_lrate=1e4), 5)
