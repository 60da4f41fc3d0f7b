"""A natural evolution strategy: candidates out, fitnesses in. It knows nothing of nets."""

import math
from collections.abc import Sequence

import numpy as np

from slm_lab.agent.evolution.nes.gaussians import Additive, Gaussian, Multiplicative, Separable
from slm_lab.agent.evolution.nes.settings import NESSettings
from slm_lab.spec.errors import RunError, SpecError


def population_size(settings: NESSettings, size: int) -> int:
    usual = 4 + math.floor(3 * math.log(size))
    return settings.population or (
        math.floor(settings.rescale_popsize * max(5, usual)) if settings.variant == "paper" else usual
    )


def learning_rates(settings: NESSettings, size: int) -> tuple[float, float]:
    """Of the mean and of the covariance, for a block of this many parameters."""
    rate = (3 + math.log(size)) / (5 * math.sqrt(size))
    if settings.variant == "paper":
        return settings.rescale_lrate * rate, settings.rescale_lrate * rate
    return 1.0, rate if settings.strategy == "snes" else 3 * rate / size


def utilities(fitness: np.ndarray, variant: str) -> np.ndarray:
    """A weight for each candidate, by its rank. They sum to 0. Ties share theirs, and NaN ranks last."""
    count = len(fitness)
    cutoff = count / 2 + (-1 if variant == "paper" else 1)
    by_rank = np.maximum(0, np.log(cutoff / np.arange(1, count + 1)))
    _, level, tied = np.unique(-fitness, return_inverse=True, return_counts=True)
    return (np.add.reduceat(by_rank, tied.cumsum() - tied) / tied)[level] / by_rank.sum() - 1 / count


def block_sizes(settings: NESSettings, layers: Sequence[int]) -> list[int]:
    """The parameters in each independent block, from those in each layer."""
    return list(layers) if settings.strategy == "bdnes" else [sum(layers)]


class Search:
    """Maximises. After `tell` and any `grow`, `draw` the next candidates."""

    saved = ("blocks", "rng", "noise", "steps")

    def __init__(
        self, settings: NESSettings, layers: Sequence[int], rng: np.random.Generator, mean: np.ndarray | None = None
    ) -> None:
        self.settings, self.rng = settings, rng
        full = Additive if settings.variant == "paper" else Multiplicative
        kind = Separable if settings.strategy == "snes" else full
        mean = rng.uniform(-settings.mu_init, settings.mu_init, sum(layers)) if mean is None else mean
        means = np.split(mean, np.cumsum(block_sizes(settings, layers))[:-1])
        self.blocks: list[Gaussian] = [kind(own.copy(), settings.sigma_init) for own in means]
        if settings.variant == "paper" and self.population < 5:
            key = "population" if settings.population else "rescale_popsize"
            raise SpecError(f"the paper's utilities need 5 candidates or more, not {self.population}. Raise it.", key)
        self.draw()

    @property
    def population(self) -> int:
        return population_size(self.settings, max(len(block.mean) for block in self.blocks))

    @property
    def mean(self) -> np.ndarray:
        return np.concatenate([block.mean for block in self.blocks])

    @property
    def candidates(self) -> np.ndarray:
        """[candidate, parameter]"""
        return self.mean + np.concatenate(self.steps, axis=1)

    def draw(self) -> None:
        self.noise = [self.rng.standard_normal((self.population, len(block.mean))) for block in self.blocks]
        self.steps = [block.steps(noise) for block, noise in zip(self.blocks, self.noise, strict=True)]
        if not all(np.isfinite(steps).all() for steps in self.steps):
            raise RunError("the search distribution has grown without bound. Lower sigma_init or rescale_lrate.")

    def tell(self, fitness: np.ndarray) -> None:
        weights = utilities(fitness, self.settings.variant)
        for block, noise, steps in zip(self.blocks, self.noise, self.steps, strict=True):
            mean_rate, rate = learning_rates(self.settings, len(block.mean))
            block.mean = block.mean + mean_rate * (weights[:, None] * steps).sum(0)
            block.reshape(noise, rate / 2 * weights)

    def grow(self, at: int, count: int) -> None:
        """Insert parameters into the first block."""
        self.blocks[0].grow(at, count, self.settings.sigma_new)

    def statistics(self) -> dict[str, float]:
        mean = self.mean
        return {
            "search_mean": math.sqrt(np.mean(mean**2)),
            "search_spread": math.sqrt(np.mean(np.concatenate(self.steps, axis=1) ** 2)),
            "convergence": math.exp(sum(block.log_volume for block in self.blocks) / len(mean)),
        }
