"""Whether an agent's nets go on a GPU."""

import logging
from typing import Any

import torch

from slm_lab.compute.gpu import find_gpu
from slm_lab.compute.optimizers import TorchOptim

log = logging.getLogger(__name__)


def wants_gpu(agent: Any) -> bool:
    """With `auto`, only for nets whose updates are bound by matrix products. Small ones are quicker on the CPU."""
    if agent.net is None or agent.net.gpu is False:
        return False
    return agent.net.gpu is True or any(map(agent.is_heavy, (agent.net, agent.critic_net)))


def gpu_for(agent: Any, tasks: int) -> torch.device | None:
    """The GPU that an agent with this many tasks trains on here, if any."""
    return find_gpu() if wants_gpu(agent) and not _obstacle(agent, tasks) else None


def announce_placement(agent: Any, tasks: int, gpu: torch.device | None) -> None:
    if gpu:
        log.info("%s runs on the GPU.", agent.name)
    elif wants_gpu(agent) and agent.net.gpu is True:
        reason = _obstacle(agent, tasks) or "torch finds no GPU that works"
        log.warning("net.gpu is true, but %s runs on the CPU: %s.", agent.name, reason)


def _obstacle(agent: Any, tasks: int) -> str | None:
    """Each of these reads or changes weights outside a step, or may."""
    nets = [net for net in (agent.net, agent.critic_net) if net]
    obstacles = {
        "it has several tasks, or weights for each body": tasks > 1 or not agent.share_weights,
        "its algorithm or net is not built in": not agent.is_built_in,
        "K-FAC decomposes its factors there": agent.algorithm.name == "ACKTR",
        "its optimiser is torch's own": any(isinstance(net.optim_spec, TorchOptim) for net in nets),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
