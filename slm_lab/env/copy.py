"""One live copy of an environment, and how it is brought back to where a checkpoint left it."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slm_lab.env.base import Resumption
from slm_lab.env.changes import AttributeChanges
from slm_lab.env.findings import Findings
from slm_lab.space.seeds import GlobalGenerators
from slm_lab.storage.attributes.digests import Digests
from slm_lab.storage.attributes.members import Path
from slm_lab.storage.attributes.snapshots import Attributes, Snapshot, attribute_names

log = logging.getLogger(__name__)

_SNAPSHOT_SHARE = 0.005  # of the time, at most, goes into the snapshots of all copies


class Copy:
    """`env` is what `build` gives, unless one is `given`. If that is only `lent`, it stays open and is not saved here.

    The attributes are followed if it is `tracked`. A subclass knows the environment's API, and resets it in `begin`.
    """

    _attributes: Attributes | None
    _marked: Snapshot | None  # the attributes at the latest mark
    _marked_at: float
    _cost: float  # of that mark, in seconds

    def __init__(self, build: Callable[[], Any], seed: int, tracked: bool, given: Any, lent: bool) -> None:
        self._build, self._build_seed, self._lent = build, seed, lent and given is not None
        self._tracked = tracked and not self._lent
        self.changes = AttributeChanges()
        self._open(given)

    def begin(self, seed: int) -> Any:
        raise NotImplementedError

    @property
    def root(self) -> object:
        """The object that holds all of its state."""
        return self.env

    def begin_tracked(self, seed: int, digests: Digests) -> Any:
        """A seeded reset. From the first one on, changes to the attributes are followed."""
        result = self.begin(seed)
        if self._tracked and self._attributes is None:
            self._attributes, self._first_seed = Attributes(self.root, digests), seed
        return result

    def mark(self, digests: Digests, sharing: int = 0) -> bool:
        """Before a seeded reset: keep the attributes, so that a replay can start there. Returns whether it can.

        Given how many copies are `sharing` the time, it declines if the last snapshot is too recent for its cost.
        """
        if sharing and time.perf_counter() < self._marked_at + self._cost * sharing / _SNAPSHOT_SHARE:
            return False
        self.changes.move_start()
        if self._attributes is None:
            return True
        started = time.perf_counter()
        self._marked = self._attributes.snapshot(digests)
        self._marked_at = time.perf_counter()
        self._cost = self._marked_at - started
        return True

    def carried(self, digests: Digests) -> dict[str, Any] | None:
        """Its attributes as they are now, for `take_carried`."""
        if self._attributes is None:
            return None
        return {"first_seed": self._first_seed, "now": self._attributes.snapshot(digests).get_state()}

    def take_carried(self, carried: dict[str, Any] | None, digests: Digests, moment: str = "now") -> list[Path]:
        """Returns the paths of the attributes that could not be set."""
        if carried is None or not (self._tracked and carried[moment]):
            return []
        if self._attributes is None:
            self.begin_tracked(carried["first_seed"], digests)
        assert self._attributes
        return self._attributes.load(Snapshot.of(carried[moment]))

    def track(self, digests: Digests) -> dict[str, Any]:
        """Its attributes now and at the latest mark, for `bring_back`."""
        carried = self.carried(digests)
        marked = {"marked": self._marked and self._marked.get_state()}
        return {"carried": carried and carried | marked, "changes": self.changes.get_state()}

    def bring_back(self, track: dict[str, Any], replay: Callable[[], bool] | None, findings: Findings) -> Resumption:
        """Go back to a `track`. `replay` plays all since the mark, and says whether it went as before.

        A replay is tried first, because it checks itself. It is None where too much has happened since the mark.
        """
        carried, generators = track["carried"], GlobalGenerators()
        before, self.changes = generators.get_state(), AttributeChanges(track["changes"])
        self.changes.repeat_earlier(self.env)
        replayed = self._attempt(replay, carried) if replay else False
        marked = Snapshot.of(carried["marked"]) if carried and carried["marked"] else None
        if replayed:
            self._marked = marked
            missed = self._attributes.load(self._behind(carried)) if self._attributes and carried else []
            return Resumption(True, self._unrestored(carried, missed))
        if replayed is None and marked:  # a restored attribute may be what made it raise
            self._reopen()
            if self._attempt(replay, None):
                return Resumption(True, self._unrestored(carried, list(self._behind(carried).entries)))
        # Only a change in its code or its data explains a failed replay of one that depends on its seed alone.
        explained = replay is None or not findings.repeatable or not generators.is_at(before)
        if not carried:
            self.changes.repeat_all(self.env)
        else:
            self._reopen()
            missed, self._marked = self.take_carried(carried, {}), marked
            if explained and findings.restorable and carried["now"]["whole"] and not missed:
                return Resumption(True, self._unrestored(carried, []))
        return Resumption(False, "it did not repeat itself in a replay" if replay else "its episode is too long")

    def close(self) -> None:
        if not self._lent:
            self.env.close()

    def _open(self, given: Any = None) -> None:
        GlobalGenerators.seed(self._build_seed)  # so that a copy is the same in any process
        self.env = self._build() if given is None else given
        self._attributes = self._marked = None
        self._first_seed, self._marked_at, self._cost = 0, 0.0, 0.0

    def _reopen(self) -> None:
        with suppress(Exception):  # the replay may have left it in any state
            self.close()
        self._open()
        self.changes.repeat_earlier(self.env)

    def _attempt(self, replay: Any, carried: dict[str, Any] | None) -> bool | None:
        """None if it raised. The same actions may be illegal in an episode that went another way."""
        try:
            self.take_carried(carried, {}, "marked")
            return replay()
        except Exception:
            log.debug("A replay failed", exc_info=True)
            return None

    def _behind(self, carried: dict[str, Any]) -> Snapshot:
        """The attributes that a replay has not brought to their saved values."""
        assert self._attributes
        saved = Snapshot.of(carried["now"])
        return saved.only(saved.differences(self._attributes.snapshot({})))

    def _unrestored(self, carried: dict[str, Any] | None, missed: list[Path]) -> str:
        """Names those that were `missed`, those that were never saved, and any number that is not as it was saved."""
        if not (carried and self._attributes):
            return ""
        behind = self._behind(carried)
        missed += [path for path, entry in behind.entries.items() if isinstance(entry.get("value"), int | float | str)]
        names = ", ".join(filter(None, [attribute_names(missed), *behind.lost]))
        return names and f"these attributes could not be restored: {names}"
