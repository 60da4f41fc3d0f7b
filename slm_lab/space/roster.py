"""Slots for occupants that come and go."""


class Roster:
    """Gives each name a slot while it is present. Its size follows the most that were ever present at once.

    A name that comes back gets its old slot, unless a newcomer has needed it. A name may be present several times,
    once in each copy of an environment.
    """

    saved = ("size", "present", "resting", "used")

    def __init__(self) -> None:
        self.size = 0  # slots that exist
        self.used = 0  # slots that have had an occupant
        self.present: dict[str, list[int]] = {}  # each name's slot, and how many times it is present
        self.resting: dict[str, int] = {}  # the slots of names that have left, earliest first

    def enter(self, name: str) -> tuple[int, bool]:
        """The name's slot, and whether it is a newcomer there. If that slot is `size`, the caller adds slots."""
        known = name in self.present or name in self.resting
        if name in self.resting:
            self.present[name] = [self.resting.pop(name), 0]
        elif not known and self.used == self.size and self.resting:
            self.present[name] = [self.resting.pop(next(iter(self.resting))), 0]
        elif not known:
            self.present[name] = [self.used, 0]
            self.used += 1
        self.present[name][1] += 1
        return self.present[name][0], not known

    def leave(self, name: str) -> None:
        self.present[name][1] -= 1
        if not self.present[name][1]:
            self.resting[name] = self.present.pop(name)[0]

    def forget(self) -> None:
        """Empty every slot."""
        self.used, self.present, self.resting = 0, {}, {}
