"""What trying an environment has shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Findings:
    """The defaults describe an environment that keeps to Gymnasium's rules, and that has not been tried."""

    sample: Any = None  # its spaces and the like, in the form that its kind reads
    dependence: str = ""  # why its copies are not independent, if they are not
    portable: bool = True  # another process can build it
    repeatable: bool = True  # one seed gives one episode, in any process
    restorable: bool = False  # given the attributes of another copy in mid-episode, it goes on as that one does
    carries: bool = False  # some attribute outlives a seeded reset
    fingerprint: str = ""  # of its first steps from a fixed seed, which tells it from another with the same name
    copy_bytes: int = 0  # the memory that a further copy takes


def unrepeatable_text(name: str) -> str:
    return (
        f"One seed does not give one run: {name} played two different episodes from the same seed and actions, so it "
        "is not repeatable. Have it draw all that is random from the seed of its reset, as self.np_random does."
    )


@dataclass(frozen=True)
class Survey:
    """What random play has shown of a game with a fixed set of seats."""

    seats: Sequence[str] = ()
    rivals: Sequence[Sequence[str]] = ()  # its sides, if it is competitive
    alike: Sequence[tuple[str, str]] = ()  # pairs of seats that have had the same observation

    @property
    def sides(self) -> Sequence[Sequence[str]]:
        """Where it is not known to be competitive, each seat is a side."""
        return self.rivals or [[seat] for seat in self.seats]
