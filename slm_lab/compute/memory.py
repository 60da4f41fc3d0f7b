"""Refusing what cannot fit in memory, before the system ends the run for it."""

from pathlib import Path

import psutil

from slm_lab.spec.errors import Key, SpecError

# Where a container sees its own limit, under cgroups 2 and 1. Each holds a count of bytes, or "max".
_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def usable_memory() -> int:
    """The machine's bytes, or a container's if they are fewer. Not those free now, so that a verdict always holds."""
    limits = [file.read_text().strip() for file in _LIMIT_FILES if file.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def require_memory(size: int, what: str, *path: Key) -> None:
    """Refuse `size` bytes if they cannot fit. `what` is a plural, such as "1,000 transitions"."""
    if size > (total := usable_memory()):
        raise SpecError(f"{what} need {size / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f} GB", *path)


def require_trainable(parameters: int, *path: Key) -> None:
    """Each takes four float32: itself, its gradient and Adam's two moments."""
    require_memory(16 * parameters, f"to be trained, {parameters:,} parameters", *path)
