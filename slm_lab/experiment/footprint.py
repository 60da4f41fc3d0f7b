"""How many sessions run at once, and whether their replays fit in memory together."""

from slm_lab.compute.memory import require_memory, usable_memory
from slm_lab.experiment.session import Session
from slm_lab.experiment.spec import Spec
from slm_lab.workers.process import usable_cores


def replay_bytes(session: Session) -> int:
    """Of each agent only the largest: several replays share its budget, so they may not all fill."""
    total = 0
    for agent in session.agents:
        memories = (agent.algorithm.learner_of(group)[1].memory for group in agent.groups)
        total += max((memory.full_bytes for memory in memories if memory is not None), default=0)
    return total


def sessions_at_once(spec: Spec, sessions: int, replays: int) -> int:
    """For a resolved spec, whose sessions each have `replays` bytes. On Ray it is a most, and they run elsewhere."""
    meta = spec.meta
    most = 1 if any(env.exclusive for env in spec.env) else min(sessions, meta.workers or sessions)
    if meta.executor == "ray":
        return most
    count = min(most, max(usable_cores() // (meta.threads or 1), 1))
    require_memory(replays, "their replays together", "agent")
    advice = f"set this to {usable_memory() // max(replays, 1)} at most"
    require_memory(count * replays, f"{advice}: the replays of {count} sessions at once", "meta", "workers")
    return count
