"""Whether an agent's nets go on a GPU."""

import logging

import torch

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.blocks import AgentBlocks
from slm_lab.compute.gpu import find_gpu
from slm_lab.compute.optimizers import TorchOptim
from slm_lab.spec.registry import is_overridden, is_users

log = logging.getLogger(__name__)


def wants_gpu(agent: AgentBlocks) -> bool:
    """With `auto`, only for nets whose updates are bound by matrix products. Small ones are quicker on the CPU."""
    if agent.net is None or agent.net.gpu is False:
        return False
    return agent.net.gpu is True or any(map(agent.is_heavy, agent.nets.values()))


def gpu_for(agent: AgentBlocks, tasks: int) -> torch.device | None:
    """The GPU that an agent with this many tasks trains on here, if any."""
    return find_gpu() if wants_gpu(agent) and not _obstacle(agent, tasks) else None


def place(agent: AgentBlocks, tasks: int, learner: Learner | None) -> None:
    """Move an agent's only learner to the GPU, if it is to have one. Say why not, where the spec asks for it."""
    tools = [value for module in (learner.modules() if learner else ()) for value in vars(module).values()]
    obstacle = _obstacle(agent, tasks, any(isinstance(tool, torch.optim.Optimizer) for tool in tools))
    if learner and not obstacle and (gpu := gpu_for(agent, tasks)):
        log.info("%s runs on the GPU.", agent.name)
        mirrors = is_overridden(type(learner), "learn", "sample", "batches", "ready", "report")
        learner.trainer.steps.move_to(gpu, mirrors)
        learner.memory.device = None if mirrors or is_users(type(learner.memory)) else gpu
    elif agent.net and agent.net.gpu is True:
        reason = obstacle or "torch finds no GPU that works"
        log.warning("net.gpu is true, but %s runs on the CPU: %s.", agent.name, reason)


def _obstacle(agent: AgentBlocks, tasks: int, has_torch_optimizer: bool = False) -> str | None:
    """Each of these changes weights outside a step, or may."""
    kind = ALGORITHMS.find(agent.algorithm.name)
    has_torch_optimizer |= any(isinstance(net.optim_spec, TorchOptim) for net in agent.nets.values())
    obstacles = {
        "it has several tasks, or weights for each body": tasks > 1 or not agent.share_weights,
        f"{kind.__name__} does part of its work there": not kind.runs_on_gpu,
        "it has its own space_act or space_update": is_overridden(kind, "space_act", "space_update"),
        "its optimiser is torch's own": has_torch_optimizer,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
