"""Refusing what cannot fit in memory, before the system ends the run for it."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from slm_lab.spec.errors import Key, SpecError

_OWN_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@cache
def usable_memory() -> int:
    """The machine's bytes, or a container's or a job's if fewer. Not those free now, so that a verdict always holds."""
    limits = [file.read_text().strip() for file in _limit_files() if os.access(file, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of all above it. Each holds a count of bytes, or "max"."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # version 2
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"


def require_memory(size: int, what: str, *path: Key) -> None:
    """Refuse `size` bytes if they cannot fit. `what` is a plural, such as "1,000 transitions"."""
    if size > (total := usable_memory()):
        raise SpecError(f"{what} need {size / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f} GB", *path)


def require_trainable(parameters: int, *path: Key) -> None:
    """Each takes four float32: itself, its gradient and Adam's two moments."""
    require_memory(16 * parameters, f"to be trained, {parameters:,} parameters", *path)
