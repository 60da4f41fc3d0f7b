"""The errors that the lab explains without a traceback."""

import difflib
import errno
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = str | int
_OUT_OF_MEMORY = ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough", "CUDA out of memory")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class SpecError(ValueError):
    """A mistake in a spec or in the arguments, found before any training.

    Each problem is a key path and what is wrong there. `source` names the file and spec, where known.
    """

    def __init__(self, message: str, *path: Key) -> None:
        super().__init__(message)
        self.problems: list[tuple[tuple[Key, ...], str]] = [(path, message)]
        self.source = ""

    def __str__(self) -> str:
        lines = [f"{'.'.join(map(str, path))}: {text}" if path else text for path, text in self.problems]
        return "\n  ".join([f"{self.source}:", *lines] if self.source else lines)


class RunError(RuntimeError):
    """A run cannot continue, as when the disk is full or an observation is NaN. The message gives the reason."""


class MachineError(RunError):
    """The machine has failed, and not the run: its disk or its memory is full, or it has lost a worker."""

    @staticmethod
    def behind(error: BaseException | None) -> "MachineError | None":
        """The fault of the machine that an exception comes from, if it comes from one."""
        while error is not None and not isinstance(error, MachineError):
            if isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY):
                return MachineError(f"the machine ran out of memory ({type(error).__name__}: {error})")
            if (isinstance(error, OSError) and error.errno in _DISK_ERRORS) or "database or disk is full" in str(error):
                return DiskError(str(error).partition("\n")[0])
            if isinstance(error, OSError) and error.errno in _EXHAUSTED:
                return MachineError(str(error))
            error = error.__cause__ or error.__context__
        return error


class DiskError(MachineError):
    """A file cannot be written."""


@contextmanager
def under(*path: Key) -> Iterator[None]:
    """Put `path` before the key paths of a SpecError raised inside."""
    try:
        yield
    except SpecError as error:
        error.problems = [((*path, *rest), text) for rest, text in error.problems]
        raise


@contextmanager
def from_source(source: str) -> Iterator[None]:
    """Name the file and spec that a SpecError raised inside is about."""
    try:
        yield
    except SpecError as error:
        error.source = error.source or source
        raise


def show(value: object) -> str:
    """A value as it would stand in a spec, cut to fit a line."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name most like `name`, whatever its letter case, if any is close."""
    folded = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or failing that all of them."""
    valid = sorted(valid)
    if match := nearest(name, valid):
        return f"Did you mean {show(match)}?"
    return f"Choose from: {', '.join(valid)}." if valid else "There are none."
