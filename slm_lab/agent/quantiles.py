"""Quantile regression, by which a net learns the distribution of the return (Dabney et al. 2018, arXiv:1710.10044)."""

import torch
from torch import Tensor


def quantile_losses(quantiles: Tensor, samples: Tensor, shares: Tensor | None = None) -> Tensor:
    """The quantile Huber loss [N] of M estimates [M, N] against K samples of the target [K, N].

    Estimate i is for the level (i + ½) / M. The loss is the mean over all pairs of an estimate and a sample. With
    `shares` [K, N], which sum to 1 over K, the samples are weighted. Several nets' estimates may have shape [·, M, N].
    """
    count = quantiles.shape[-2]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    error = samples.detach() - quantiles.detach().unsqueeze(-2)  # [·, M, K, N]
    clipped = error.clamp(-1, 1)
    pull = torch.where(error < 0, 1 - levels[:, None], levels[:, None]) * clipped
    pull = pull / len(samples) if shares is None else pull * shares
    # The gradient is written out, so that one pass over the pairs gives it with the loss, and no pair is stored.
    loss, gradient = (pull * (error - 0.5 * clipped)).sum(-2), -pull.sum(-2)
    return (loss + gradient * (quantiles - quantiles.detach())).mean(-2)


def shares_of_lowest(samples: Tensor, kept: int) -> Tensor:
    """Equal shares [K, N] for the `kept` lowest of each K samples [K, N], and none for the others.

    It ranks by comparing all pairs, which compiles to a faster loop than a sort. Of equal samples, the first is lower.
    """
    index = torch.arange(len(samples), device=samples.device)[:, None]
    is_lower = torch.where(index < index[:, None], samples <= samples[:, None], samples < samples[:, None])
    return (is_lower.float().sum(1) < kept) / kept
