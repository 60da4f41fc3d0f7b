"""Finding out how a user's environment behaves, by playing a few copies at random.

The copies are built in two child processes, so a crash or a side effect of theirs never reaches the run.
"""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from slm_lab.env.base import ENV_KINDS, EnvSettings
from slm_lab.env.findings import Findings
from slm_lab.env.info import FOR_A_TEAM
from slm_lab.env.random_play import RandomPlay, as_trace, differing_channels
from slm_lab.env.registrations import WorkerRegistrations
from slm_lab.env.settings import SteppedSettings
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.storage.attributes.snapshots import Snapshot
from slm_lab.workers.process import Worker, WorkerError
from slm_lab.workers.watchdog import Call, Watchdog

_STEPS, _FEWEST_STEPS, _PLAY_SECONDS = 60, 4, 0.2  # of one play
_ROUNDS = 6  # in which a difference must show, where the environment has chance of its own
_PATIENCE_SECONDS = 20.0  # for a second copy to be built, at least
_CODES_BELOW = 32
_SEED, _RIVAL_SEED = 0, 1
_RIVAL_RESETS = 23  # steps between them


def settled(settings: EnvSettings) -> Any:
    """The settings with their findings, and with `isolation` and `scale_bytes` set where those call for it."""
    try:
        settings = _tried(settings)
    except SpecError as error:
        if FOR_A_TEAM not in str(error) or not (team := as_team(settings)):
            raise
        try:
            settings = _tried(team)
        except SpecError:
            raise error from None
    if not (held_out := settings.held_out):
        return settings
    with under("eval"):
        if settings.exclusive and held_out.name == settings.name:
            raise SpecError(f"only one copy of {settings.name} can exist, so evaluation cannot have one of its own")
        if isinstance(held_out, SteppedSettings) and (settings.isolation, held_out.isolation) == ("process", "auto"):
            held_out = held_out.replace(isolation="process")
        return settings.with_held_out(_tried(held_out))


def as_team(settings: EnvSettings) -> EnvSettings | None:
    """A Gymnasium environment's settings as those of a game, unless it has keys that only Gymnasium's have."""
    given = {key: getattr(settings, key) for key in settings.model_fields_set}
    if settings.kind != "gymnasium" or given.get("wrappers"):
        return None
    try:
        return ENV_KINDS.parse(given | {"kind": "pettingzoo"})
    except SpecError:
        return None


def _tried(settings: EnvSettings) -> Any:
    if not isinstance(settings, SteppedSettings) or settings.was_tried:
        return settings
    if settings.is_stock and settings.isolation in ("auto", "none"):
        return settings
    with ExitStack() as stack:
        return _Probe(settings, stack).settle()


class _LostError(Exception):
    """A copy could not be built, or its process died or hung."""


class _Host:
    """Holds numbered copies, in whichever process it is."""

    def __init__(self, settings: SteppedSettings, registrations: WorkerRegistrations) -> None:
        registrations.install()
        _ = settings.is_stock  # this imports the user's module, which both children then do at once
        self._settings = settings
        self._plays: dict[int, RandomPlay] = {}

    def call(self, number: int, method: str, *arguments: Any) -> Any:
        if method == "open":
            self._plays[number] = RandomPlay(self._settings, _SEED)
            return None
        return getattr(self._plays[number], method)(*arguments)

    def forget(self) -> None:
        """Leave the copies open."""
        self._plays = {}

    def close(self) -> None:
        for play in self._plays.values():
            with suppress(Exception):  # closing one may have closed what they shared
                play.close()


Copy = Callable[..., Any]  # calls a method of one RandomPlay, wherever that is


class _Probe:
    def __init__(self, settings: SteppedSettings, stack: ExitStack) -> None:
        self._given, self._stack = settings, stack
        self._settings = settings.replace(isolation="none", stepping="auto")
        self._make_host = partial(_Host, self._settings, WorkerRegistrations(settings.model_dump()))
        self._workers: list[Worker] = []
        self._local: _Host | None = None
        self._findings, self._isolation = Findings(), settings.isolation
        self._steps, self._build_seconds = _STEPS, 0.0

    def settle(self) -> SteppedSettings:
        first, twin = self._open_first()
        sample, can_leave_process = first("describe")
        self._note(sample=sample)
        peak = None
        with suppress(_LostError):  # it dies or hangs even alone, and training will say where
            if self._isolation != "none" or first("small_grid_peak") is not None:
                trace = self._first_play(first)
            peak = first("small_grid_peak")
            if self._isolation == "auto":
                self._compare(first, twin, trace)
        if self._isolation == "process" and not (can_leave_process and self._findings.portable):
            self._isolation = "machine"
        changes: dict[str, Any] = {"isolation": self._isolation}
        if self._given.scale_bytes == "auto" and peak is not None:
            changes["scale_bytes"] = "none" if 0 < peak < _CODES_BELOW else "images"
        return self._given.with_findings(self._findings, **changes)

    def _open_first(self) -> tuple[Copy, Copy | None]:
        """The first copy, and the place for its twin in another process.

        One that a child cannot build is built here: that shows its fault, or else it exists only in this process.
        """
        if self._isolation != "none":
            try:
                for _ in range(2 if self._isolation == "auto" else 1):
                    self._start_worker()
                first, started = self._in_worker(0, 0), time.monotonic()
                first("open")
                self._build_seconds = time.monotonic() - started
                first("describe")
                return first, self._in_worker(1, 0)
            except Exception:
                self._stack.close()
                self._note(portable=False)
        self._local = self._stack.enter_context(closing(self._make_host()))
        self._local.call(0, "open")
        return partial(self._call_here, 0), None

    def _compare(self, first: Copy, twin: Copy | None, trace: np.ndarray) -> None:
        if twin:
            try:
                twin("open")
                repeatable = not differing_channels(trace, self._play(twin)).any()
            except _LostError as error:
                self._depends("machine", f"a second one in another process {error}")
                return
            self._note(repeatable=repeatable)
        rival = self._in_worker(0, 1) if twin else partial(self._call_here, 1)
        try:
            before = first("memory")
            rival("open")
            rival("reset", _RIVAL_SEED)
            self._note(copy_bytes=max(first("memory") - before, 0))
            if rival("identity") == first("identity"):
                self._depends("process", "every copy is the same object")
                if self._local:
                    self._local.forget()  # training needs it
            elif self._is_disturbed(first, rival, twin):
                self._depends("process", "stepping one copy changes another")
        except _LostError as error:
            self._depends("process", f"a second one in the same process {error}")
        if self._isolation == "auto":
            self._try_attributes(first, twin or rival)
        elif twin:
            self._try_apart(twin)

    def _try_apart(self, twin: Copy) -> None:
        """Copies that disturb each other from two processes drive something outside both."""
        self._workers[0].close(patience=10)
        self._start_worker()
        rival = self._in_worker(2, 0)
        try:
            rival("open")
            if self._is_disturbed(twin, rival, None):
                self._depends("machine", "stepping one copy changes another, even from another process")
        except _LostError as error:
            self._depends("machine", f"a second one in another process {error}")

    def _is_disturbed(self, subject: Copy, rival: Copy, twin: Copy | None) -> bool:
        """Whether a channel that is steady in plays alone changes, every time, while a rival is played in between.

        A `twin` has had the subject's own history, so a curriculum does not tell the two apart.
        """
        control, suspects = twin or subject, np.array(True)
        for _ in range(1 if twin and self._findings.repeatable else _ROUNDS):
            suspects = suspects & differing_channels(self._play(control), self._play(subject, rival))
            if suspects.any() and not (twin and self._findings.repeatable):
                suspects &= ~differing_channels(self._play(control), self._play(subject))
            if not suspects.any():
                return False
        return True

    def _try_attributes(self, first: Copy, other: Copy) -> None:
        after_resets = []
        for steps in (self._steps // 2, self._steps // 2):
            first("reset", _SEED)
            after_resets.append(first("carried"))
            for _ in range(steps):
                first("step")
        if after_resets[0]:
            before, after = (Snapshot.of(carried["now"]).without_generators() for carried in after_resets)
            self._note(carries=bool(after.differences(before)))
        other("reset", _RIVAL_SEED)
        if (position := first("position")) and other("take_position", position):
            rests = [as_trace([copy("step") for _ in range(self._steps // 2)]) for copy in (first, other)]
            self._note(restorable=not differing_channels(*rests).any())

    def _first_play(self, copy: Copy) -> np.ndarray:
        """It sets the length of all plays, so that a slow environment is tried briefly."""
        rows, started = [copy("reset", _SEED)], time.monotonic()
        while len(rows) <= _STEPS and (len(rows) <= _FEWEST_STEPS or time.monotonic() - started < _PLAY_SECONDS):
            if rows[-1] is None:
                break
            rows.append(copy("step"))
        self._steps = len(rows) - 1
        self._note(fingerprint=f"{zlib.crc32(as_trace(rows[: _FEWEST_STEPS + 1]).tobytes()):08x}")
        return as_trace(rows)

    def _play(self, copy: Copy, rival: Copy | None = None) -> np.ndarray:
        """A rival steps and resets at uneven times. In a steady rhythm, its episodes could hide between the copy's."""
        rows, rng = [copy("reset", _SEED)], np.random.default_rng(_RIVAL_SEED)
        for step in range(self._steps):
            if rival and step % _RIVAL_RESETS == 0:
                rival("reset", _RIVAL_SEED + step)
            for _ in range(rng.integers(3) if step else 1):
                if rival:
                    rival("step")
            rows.append(copy("step"))
        return as_trace(rows)

    def _depends(self, isolation: Any, reason: str) -> None:
        self._isolation = isolation
        self._note(dependence=reason)

    def _note(self, **found: Any) -> None:
        self._findings = replace(self._findings, **found)

    def _start_worker(self) -> None:
        self._workers.append(Worker("its process", self._make_host, quiet=True))
        self._stack.callback(self._workers[-1].close, patience=10)
        self._workers[-1].send("forget")  # any call has it start on its imports

    def _in_worker(self, index: int, number: int) -> Copy:
        return partial(self._call_worker, index, number)

    def _call_worker(self, index: int, number: int, method: str, *arguments: Any) -> Any:
        worker, limit = self._workers[index], self._given.timeout
        if method == "open":  # a first copy may take any time, and a second may wait for ever for what the first holds
            limit = max(_PATIENCE_SECONDS, 5 * self._build_seconds) if index or number else None
        with _losing(method):
            if worker.awaited:
                worker.receive()
            worker.send("call", number, method, *arguments)
            if not worker.connection.poll(limit):
                worker.close(patience=0)
                raise _LostError(f"did not answer in {limit:g} s")
            return worker.receive()

    def _call_here(self, number: int, method: str, *arguments: Any) -> Any:
        assert self._local
        limit = np.inf if method == "open" else self._given.timeout or np.inf
        with _losing(method), Watchdog(lambda: Call(0, limit, f"{self._given.name}, in a trial step")):
            return self._local.call(number, method, *arguments)


@contextmanager
def _losing(method: str) -> Iterator[None]:
    """Make any failure of a copy a _LostError. A step that breaks Gymnasium's rules stays a mistake in the spec."""
    try:
        with under("name"):
            yield
    except _LostError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SpecError) and method != "open":
            raise
        said = str(error).strip().splitlines()[-1] if isinstance(error, WorkerError | RunError) else repr(error)
        raise _LostError(f"failed with {said}") from None
