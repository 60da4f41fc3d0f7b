"""Whether an agent's nets go on a GPU."""

import logging
from typing import Any

import torch

from slm_lab.compute import device
from slm_lab.compute.optimizers import TorchOptim

log = logging.getLogger(__name__)


def choose_gpu(agent: Any, tasks: int) -> torch.device | None:
    """With `auto`, only for nets whose updates are bound by matrix products. Small ones are quicker on the CPU."""
    nets = [net for net in (agent.net, agent.critic_net) if net]
    if agent.net.gpu is False or (agent.net.gpu == "auto" and not any(map(agent.is_heavy, nets))):
        return None
    gpu = device.find_gpu()
    # All but the first read or change weights outside a step, or may.
    obstacles = {
        "torch finds no GPU": gpu is None,
        "it has several tasks, or weights for each body": tasks > 1 or not agent.share_weights,
        "its algorithm or net is not built in": not agent.is_built_in,
        "K-FAC decomposes its factors there": agent.algorithm.name == "ACKTR",
        "its optimiser is torch's own": any(isinstance(net.optim_spec, TorchOptim) for net in nets),
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    if obstacle and agent.net.gpu is True:
        log.warning("net.gpu is true, but %s runs on the CPU: %s.", agent.name, obstacle)
    elif not obstacle:
        log.info("%s runs on the GPU.", agent.name)
    return None if obstacle else gpu
