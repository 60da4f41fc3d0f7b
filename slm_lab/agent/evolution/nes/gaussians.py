"""Search distributions. Each draws `mean + A z` from standard normal z, and follows the natural gradient.

Their matrix products go through torch, whose thread count is the session's, and not through numpy's BLAS.
"""

import math

import numpy as np
import torch

_TOLERANCE = 1e-8  # of `exp_times`, relative to each result's length
_MOST_LANCZOS_STEPS = 300  # enough for any matrix whose exponential is finite


class Gaussian:
    saved: tuple[str, ...] = ("mean",)

    def __init__(self, mean: np.ndarray) -> None:
        self.mean = mean

    @property
    def log_volume(self) -> float:
        """The logarithm of A's determinant."""
        raise NotImplementedError

    def steps(self, noise: np.ndarray) -> np.ndarray:
        """A z, for each row z of `noise`."""
        raise NotImplementedError

    def reshape(self, noise: np.ndarray, weights: np.ndarray) -> None:
        """Move log A by the sum of weight × z zᵀ. The weights sum to 0, so the gradient's -I drops out."""
        raise NotImplementedError

    def grow(self, at: int, count: int, sigma: float) -> None:
        """Insert independent parameters with mean 0, before the one with index `at`."""
        self.mean = np.insert(self.mean, at, np.zeros(count))


class Separable(Gaussian):
    """SNES (Schaul et al. 2011): A is diagonal."""

    saved = ("mean", "sigma")

    def __init__(self, mean: np.ndarray, sigma: float) -> None:
        super().__init__(mean)
        self.sigma = np.full(len(mean), sigma)

    @property
    def log_volume(self) -> float:
        return float(np.log(self.sigma).sum())

    def steps(self, noise: np.ndarray) -> np.ndarray:
        return noise * self.sigma

    def reshape(self, noise: np.ndarray, weights: np.ndarray) -> None:
        self.sigma = self.sigma * np.exp((weights[:, None] * noise**2).sum(0))

    def grow(self, at: int, count: int, sigma: float) -> None:
        super().grow(at, count, sigma)
        self.sigma = np.insert(self.sigma, at, np.full(count, sigma))


class Multiplicative(Gaussian):
    """XNES (Glasmachers et al. 2010): A ← A expm(G). G has the population's rank, so only that much is decomposed."""

    saved = ("mean", "factor", "log_determinant")

    def __init__(self, mean: np.ndarray, sigma: float) -> None:
        super().__init__(mean)
        self.factor, self.log_determinant = np.diag(np.full(len(mean), sigma)), len(mean) * math.log(sigma)

    @property
    def log_volume(self) -> float:
        return self.log_determinant

    def steps(self, noise: np.ndarray) -> np.ndarray:
        return (torch.tensor(noise) @ _aligned(self.factor).T).numpy()

    def reshape(self, noise: np.ndarray, weights: np.ndarray) -> None:
        basis, inside = torch.linalg.qr(torch.tensor(noise).T)
        values, vectors = torch.linalg.eigh(inside * torch.tensor(weights) @ inside.T)
        axes, factor = basis @ vectors, _aligned(self.factor)  # G = axes diag(values) axesᵀ
        self.factor = factor.addmm_(factor @ axes * values.expm1(), axes.T).numpy()
        self.log_determinant += float(values.sum())

    def grow(self, at: int, count: int, sigma: float) -> None:
        super().grow(at, count, sigma)
        self.factor = _with_diagonal(self.factor, at, count, sigma)
        self.log_determinant += count * math.log(sigma)


class Additive(Gaussian):
    """The XNES of Cuccu et al. (2019): A = expm(L), and L ← L + G. A itself is never formed."""

    saved = ("mean", "log_factor")

    def __init__(self, mean: np.ndarray, sigma: float) -> None:
        super().__init__(mean)
        self.log_factor = np.diag(np.full(len(mean), math.log(sigma)))

    @property
    def log_volume(self) -> float:
        return float(self.log_factor.trace())

    def steps(self, noise: np.ndarray) -> np.ndarray:
        return exp_times(_aligned(self.log_factor), torch.tensor(noise)).numpy()

    def reshape(self, noise: np.ndarray, weights: np.ndarray) -> None:
        z = torch.tensor(noise)
        self.log_factor = _aligned(self.log_factor).addmm_(z.T * torch.tensor(weights), z).numpy()

    def grow(self, at: int, count: int, sigma: float) -> None:
        super().grow(at, count, sigma)
        self.log_factor = _with_diagonal(self.log_factor, at, count, math.log(sigma))


def exp_times(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`rows @ expm(matrix)` for a symmetric matrix, by a Lanczos process for each row: one product a step for all."""
    lengths = rows.norm(dim=1, keepdim=True)
    basis = [rows / lengths]
    diagonal, beside = list[torch.Tensor](), list[torch.Tensor]()  # of each row's tridiagonal matrix
    for step in range(_MOST_LANCZOS_STEPS):
        ahead = basis[-1] @ matrix
        if step:
            ahead -= beside[-1] * basis[-2]
        diagonal.append((ahead * basis[-1]).sum(1, keepdim=True))
        ahead -= diagonal[-1] * basis[-1]
        beside.append(ahead.norm(dim=1, keepdim=True))
        lower = torch.cat(diagonal, 1).diag_embed() + torch.cat(beside, 1)[:, :-1].diag_embed(-1)
        values, vectors = torch.linalg.eigh(lower)
        shares = (vectors * (values.exp() * vectors[:, 0])[:, None]).sum(2)  # the first column of its exponential
        if not (beside[-1][:, 0] * shares[:, -1].abs() > _TOLERANCE * shares.norm(dim=1)).any():
            break
        basis.append(ahead / beside[-1].clamp(min=1e-300))
    return lengths * (torch.stack(basis[: len(diagonal)], 1) * shares[:, :, None]).sum(1)


def _aligned(matrix: np.ndarray) -> torch.Tensor:
    """BLAS may round differently at another alignment, and a restored array has any. Torch's own have 64 bytes."""
    return torch.tensor(matrix) if matrix.ctypes.data % 64 else torch.from_numpy(matrix)


def _with_diagonal(matrix: np.ndarray, at: int, count: int, value: float) -> np.ndarray:
    """With `count` more rows and columns from index `at`, which are 0 but for `value` on the diagonal."""
    grown = np.insert(np.insert(matrix, [at] * count, 0, axis=0), [at] * count, 0, axis=1)
    np.fill_diagonal(grown[at : at + count, at : at + count], value)
    return np.ascontiguousarray(grown)
