"""Who sits where in one environment."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from slm_lab.spec.errors import SpecError, show, suggest


def matches(seat: str, pattern: str) -> bool:
    """A seat's own name always matches it, even one with a `?` or a `[` in it."""
    return seat == pattern or fnmatchcase(seat, pattern)


@dataclass(frozen=True)
class Seating:
    """The agents in one environment. Each has a count of bodies and `seats` patterns, or None where none is given."""

    counts: Mapping[int, int | None]
    patterns: Mapping[int, Sequence[str] | None]
    seat_ids: Mapping[int, Sequence[str]] = field(default_factory=dict)  # the seats that each agent is told apart

    def bodies(self) -> dict[int, int]:
        """Each agent's number of bodies, in an environment without seats."""
        return {a: count or 1 for a, count in self.counts.items()}

    def one_body(self) -> "Seating":
        a = next(iter(self.counts))
        return Seating({a: 1}, {a: None})

    def assign(self, seats: Sequence[str]) -> list[int]:
        """The agent in each of these seats."""
        agents = list(self.counts)
        if len(agents) == len(seats) and not any(self.patterns.values()):
            owners = agents
        else:
            owners = [self.owner(seat, seats) for seat in seats]
        taken = Counter(owners)
        for a, count in self.counts.items():
            if not taken[a]:
                wanted = self.patterns[a] or [""]
                raise SpecError(f"no seat matches agent {a}'s seats, {show(wanted)}. {suggest(wanted[0], seats)}")
            if count is not None and count != taken[a]:
                raise SpecError(
                    f"body.num gives agent {a} {count} bodies here, but it has {taken[a]} of the seats {show(seats)}. "
                    "Leave body.num out, and the seats decide."
                )
        return owners

    def owner(self, seat: str, among: Sequence[str] = ()) -> int:
        """The agent in one seat. `among` is for the message."""
        unseated = [a for a, patterns in self.patterns.items() if not patterns]
        if unseated and len(self.counts) == 1:
            return unseated[0]
        if unseated:
            raise SpecError(
                f"{len(self.counts)} agents share the seats {show(among or [seat])}, so each must say which are its "
                f'own. Give agent {unseated[0]} a list such as "seats": {show([seat])}.'
            )
        owners = [
            a for a, patterns in self.patterns.items() if any(matches(seat, pattern) for pattern in patterns or ())
        ]
        if not owners:
            raise SpecError(f"the seat {show(seat)} is empty. Add it to an agent's seats.")
        if len(owners) > 1:
            raise SpecError(f"the seat {show(seat)} is filled twice: by agent {owners[0]} and by agent {owners[1]}")
        return owners[0]
