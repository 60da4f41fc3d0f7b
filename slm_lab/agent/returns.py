"""Returns, advantages and targets, as pure functions.

Sequences are flat: one row's transitions in order, then the next row's. `cut[t]` is true where t + 1 does not follow
on from t, because the episode ended there (either way) or the row's transitions did.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from torch import Tensor

Column = TypeVar("Column", Tensor, np.ndarray)


def next_columns(batch: Mapping[str, Column]) -> dict[str, Column]:
    """What came after each transition, under the names that nets read: `next_state` as `state`, and so on."""
    return {name.removeprefix("next_"): column for name, column in batch.items() if name.startswith("next_")}


def discounted_sum(values: np.ndarray, discount: np.ndarray) -> np.ndarray:
    """y[t] = values[t] + discount[t] * y[t + 1], with nothing after the end. All have shape [N].

    Each pass doubles the distance covered, so a sequence of T steps takes log2(T) passes.
    """
    total, weight = values.astype(np.float64), discount.astype(np.float64)
    weight[-1:] = 0
    shift = 1
    while weight.any():
        total[:-shift] += weight[:-shift] * total[shift:]
        weight[:-shift] *= weight[shift:]
        shift *= 2
    return total


def generalized_advantage(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    cut: np.ndarray,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """GAE (Schulman et al. 2016, arXiv:1506.02438). All arrays have shape [N].

    `next_value` is that of the true next state, so a truncation bootstraps. The sum stops at every cut.
    """
    error = reward + gamma * np.where(terminated, 0, next_value) - value
    return discounted_sum(error, np.where(cut, 0, gamma * lam))


def n_step_advantage(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    cut: np.ndarray,
    gamma: float,
    steps: int,
) -> np.ndarray:
    """The return over `steps` rewards, or up to the next cut, less the value. Arguments are as for GAE.

    It is the advantage over the whole sequence, less the discounted part of it that lies beyond `steps`.
    """
    whole = generalized_advantage(reward, value, next_value, terminated, cut, gamma, 1.0)
    sequence = np.cumsum(cut) - cut
    beyond = np.where(sequence[steps:] == sequence[:-steps], gamma**steps * whole[steps:], 0)
    return whole - np.pad(beyond, (0, len(whole) - len(beyond)))


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float) -> Tensor:
    """r + γ V(s'), with no V after a termination. All have shape [N]."""
    return reward + discount * next_value.masked_fill(terminated, 0)


def td_losses(
    q: Tensor, target: Tensor, weight: Tensor | None, loss: Callable[[Tensor, Tensor], Tensor]
) -> dict[str, Tensor]:
    """The "loss" of estimates [N], or [2, N], against a target [N], and their mean as "q".

    With a prioritised replay's `weight`, each transition's "error" too.
    """
    losses = loss(q, target.detach().expand_as(q))
    if weight is None:
        return {"loss": losses.mean(), "q": q.mean()}
    error = (q - target).abs().reshape(-1, len(target)).mean(0)
    return {"loss": (weight * losses).mean(), "q": q.mean(), "error": error}
