"""How many sessions run at once, and whether they fit in memory together."""

from dataclasses import dataclass

from slm_lab.compute import hardware
from slm_lab.compute.device import REPLAY_SHARE
from slm_lab.compute.memory import require_memory, usable_memory
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.session.parts import SessionParts
from slm_lab.workers.process import usable_cores

_GPU_OVERHEAD = 2**31  # allowed to each process, for CUDA's context and for its steps' activations


@dataclass(frozen=True)
class Footprint:
    """The bytes that one session takes."""

    replays: int
    on_gpu: int

    @classmethod
    def of(cls, session: SessionParts) -> "Footprint":
        replays = on_gpu = 0
        for agent, copy in zip(session.agents, session.device_copies, strict=True):
            memories = (agent.algorithm.learner_of(group)[1].memory for group in agent.groups)
            # Several replays share the agent's budget, so they may not all fill. Only the largest counts.
            largest = max((memory.full_bytes for memory in memories if memory is not None), default=0)
            replays += largest
            if copy:
                fits = largest <= REPLAY_SHARE * hardware.gpu_memory(copy.device)[1]
                on_gpu += 2 * sum(tensor.nbytes for tensor in copy.state.values()) + fits * largest
        return cls(replays, on_gpu + _GPU_OVERHEAD if on_gpu else 0)


def sessions_at_once(spec: Spec, sessions: int, footprint: Footprint) -> int:
    """For a resolved spec. On Ray it is a most, and they run elsewhere."""
    meta, replays = spec.meta, footprint.replays
    most = 1 if any(env.exclusive for env in spec.env) else min(sessions, meta.workers or sessions)
    if meta.executor == "ray":
        return most
    count = min(most, max(usable_cores() // (meta.threads or 1), 1))
    if footprint.on_gpu and (gpus := hardware.cuda_devices()):
        # Sessions go round the GPUs in turn, so the smallest sets the limit for each.
        smallest = min(hardware.gpu_memory(gpu)[1] for gpu in gpus)
        count = min(count, len(gpus) * max(smallest // footprint.on_gpu, 1))
    require_memory(replays, "their replays together", "agent")
    advice = f"set this to {usable_memory() // max(replays, 1)} at most"
    require_memory(count * replays, f"{advice}: the replays of {count} sessions at once", "meta", "workers")
    return count
