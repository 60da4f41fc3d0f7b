"""Which bodies exist: the spec's `body` block, resolved to coordinates."""

from collections import Counter
from typing import Annotated, Any, Literal

from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Settings, Whole, either

AEB = tuple[int, int, int]
MAX_BODIES = 100_000

Num = Count | list[Count | None] | list[tuple[Whole, Whole, Whole]]


class BodySettings(Settings):
    """Where the agents have bodies."""

    product: Literal["outer", "inner", "custom"] = "outer"
    """`outer` puts every agent in every environment, `inner` agent i in environment i, `custom` as `num` lists."""
    num: Annotated[Num | None, either("a count of 1 or more, a list of counts or a list of [a, e, b]")] = None
    """Bodies per agent and environment, one such count per environment, or for `custom` the `[a, e, b]` triples.
    By default 1, or as many as the agent has seats. A null in a list of counts is that default too."""

    def counts(self, agents: int, envs: int) -> dict[tuple[int, int], int | None]:
        """The number of bodies for each (a, e) that has any, or None where the environment is to decide."""
        listed = isinstance(self.num, list) and any(isinstance(entry, tuple) for entry in self.num)
        if listed != (self.product == "custom"):
            raise SpecError('a list of [a, e, b] triples and "product": "custom" go together', "num")
        num: Any = self.num
        if listed:
            return dict(Counter((a, e) for a, e, _ in _checked(sorted(num), agents, envs)))
        counts = num if isinstance(num, list) else [num] * envs
        if len(counts) != envs:
            raise SpecError(f"has {len(counts)} counts for {envs} environments", "num")
        if self.product == "inner" and agents != envs:
            raise SpecError(f"inner needs as many agents as environments, got {agents} and {envs}", "product")
        pairs = [(a, e) for a in range(agents) for e in range(envs) if self.product == "outer" or a == e]
        if (total := sum(counts[e] or 1 for _, e in pairs)) > MAX_BODIES:
            raise SpecError(f"gives {total:,} bodies, over the limit of {MAX_BODIES:,}", "num")
        return {(a, e): counts[e] for a, e in pairs}


def _checked(bodies: list[AEB], agents: int, envs: int) -> list[AEB]:
    counts = Counter(bodies)
    for a, e, b in bodies:
        if a >= agents or e >= envs:
            missing = f"agent {a}" if a >= agents else f"environment {e}"
            raise SpecError(f"{[a, e, b]} names {missing}, which the spec lacks. Indices start at 0.", "num")
        if counts[a, e, b] > 1:
            raise SpecError(f"{[a, e, b]} is listed more than once", "num")
        if b and (a, e, b - 1) not in counts:
            raise SpecError(f"{[a, e, b]} skips {[a, e, b - 1]}", "num")
    for axis, (kind, size) in enumerate([("agent", agents), ("environment", envs)]):
        if idle := set(range(size)) - {body[axis] for body in bodies}:
            raise SpecError(f"{kind} {min(idle)} has no body", "num")
    return bodies
