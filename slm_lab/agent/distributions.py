"""Distributions over actions. They draw nothing themselves: uniform noise comes in as a tensor."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

# Finite, so that an illegal action has probability 0 and p log p is 0 too.
ILLEGAL = -1e9
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def only_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Logits or Q-values, with those of illegal actions below all others."""
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)


def gaussian(uniform: Tensor) -> Tensor:
    """Standard normal noise from float32 noise in [0, 1). The small offset keeps 0 from giving infinity."""
    return math.sqrt(2) * torch.erfinv(2 * uniform - (1 - 2**-24))


def pick(logits: Tensor, uniform: Tensor) -> Tensor:
    """A draw from softmax(logits) along the last axis, by the Gumbel-max trick."""
    return (logits - (-uniform.clamp(min=1e-20).log()).log()).argmax(-1)


class Categorical:
    """`k` independent choices among `n` each. Logits have shape [N, k, n], and actions [N, k]."""

    def __init__(self, logits: Tensor) -> None:
        self.log_p = logits.log_softmax(-1)
        self.columns, self.noise_columns = logits.shape[1], logits.shape[1] * logits.shape[2]

    def sample(self, noise: Tensor | None) -> Tensor:
        return self.log_p.argmax(-1) if noise is None else pick(self.log_p, noise.reshape(self.log_p.shape))

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_p.gather(-1, action.long().unsqueeze(-1)).sum((1, 2))

    def entropy(self) -> Tensor:
        return -(self.log_p.exp() * self.log_p).sum((1, 2))


class Gaussian:
    """Independent normals. The mean has shape [N, d], and `log_std` broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std
        self.columns = self.noise_columns = mean.shape[1]

    def sample(self, noise: Tensor | None) -> Tensor:
        return self.mean if noise is None else self.mean + self.log_std.exp() * gaussian(noise)

    def log_prob(self, action: Tensor) -> Tensor:
        score = (action - self.mean) * (-self.log_std).exp()
        return (-0.5 * score * score - self.log_std - _LOG_SQRT_2PI).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _LOG_SQRT_2PI).sum(-1).expand(len(self.mean))


def draw_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal noise for a batch. In a compiled step, `gaussian` would run entry by entry, many times."""
    return gaussian(torch.from_numpy(rng.random(shape, np.float32))).numpy()


def squashed_gaussian(mean: Tensor, log_std: Tensor, normal: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tanh of a draw, with shape [N, d], and its log-density [N]. Gradients flow through the draw."""
    score = torch.zeros_like(mean) if normal is None else normal
    raw = mean + log_std.exp() * score
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))  # log(1 - tanh²), without overflow
    return raw.tanh(), (-0.5 * score * score - log_std - _LOG_SQRT_2PI - log_slope).sum(1)


class Joint:
    """Independent distributions side by side, in the order of an action's columns."""

    def __init__(self, parts: Sequence[Categorical | Gaussian]) -> None:
        self.parts = parts

    def sample(self, noise: Tensor | None) -> Tensor:
        noises = [None] * len(self.parts) if noise is None else noise.split([p.noise_columns for p in self.parts], 1)
        return torch.cat([part.sample(columns) for part, columns in zip(self.parts, noises, strict=True)], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        actions = action.split([part.columns for part in self.parts], 1)
        return torch.stack([part.log_prob(columns) for part, columns in zip(self.parts, actions, strict=True)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


Distribution = Categorical | Gaussian | Joint


def action_distribution(
    outputs: Tensor, branches: Sequence[int], log_std: Tensor | None, mask: Tensor | None = None
) -> Distribution:
    """The distribution given by a net's outputs: the logits of each branch in turn, then the continuous means.

    Each has `sample(noise)`, with a column of noise for each output or None for the likeliest action, and
    `log_prob(action)` and `entropy()` of shape [N].
    """
    parts: list[Categorical | Gaussian] = []
    choices, start = sum(branches), 0
    logits = only_legal(outputs if log_std is None else outputs[:, :choices], mask)
    for size, run in groupby(branches):
        width = size * len(list(run))
        parts.append(
            Categorical((logits if width == choices else logits[:, start : start + width]).unflatten(1, (-1, size)))
        )
        start += width
    if log_std is not None:
        parts.append(Gaussian(outputs[:, choices:] if choices else outputs, log_std))
    return parts[0] if len(parts) == 1 else Joint(parts)


def choice_probabilities(policy: Distribution) -> list[Tensor]:
    """For each discrete choice in turn, the chance of each action, with shape [N, n]."""
    parts = policy.parts if isinstance(policy, Joint) else [policy]
    return [choice for part in parts if isinstance(part, Categorical) for choice in part.log_p.exp().unbind(1)]


def decide(policy: Distribution, noise: Tensor | None) -> dict[str, Tensor]:
    """For `act`: the "action", and if it is one discrete choice, the "log_policy" that it was drawn from."""
    shown = {"log_policy": policy.log_p[:, 0]} if isinstance(policy, Categorical) and policy.columns == 1 else {}
    return {"action": policy.sample(noise)} | shown
