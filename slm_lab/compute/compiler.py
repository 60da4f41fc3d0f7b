"""The disk cache of compiled steps."""

import hashlib
import logging
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch
from torch import Tensor

from slm_lab.compute import build
from slm_lab.compute.hardware import cpu_features

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("SLM_LAB_CACHE") or platformdirs.user_cache_dir("slm_lab")) / "compiled"


class Compiler:
    """Hands out native code for a session's steps, and counts the time that it took to get it.

    With `traces`, a step that is not compiled runs from a trace.
    """

    def __init__(self, enabled: bool, traces: bool = False) -> None:
        self.enabled, self.traces = enabled, traces
        self.building = False
        self.seconds = 0.0
        self.compiled_steps: set[str] = set()
        # Once it has freed a block this large, glibc keeps a step's scratch memory instead of unmapping it every time.
        torch.empty(30_000_000, dtype=torch.uint8)

    def without_builds(self) -> "Compiler":
        """For steps that run too little to repay one."""
        return Compiler(False, self.traces)

    def load(self, name: str, digest: str, function: Callable[..., object], inputs: Sequence[Tensor]) -> Any:
        """A runner for `function`, whose fingerprint is `digest`. It is built if the cache lacks it."""
        path = cache_folder() / f"{_cache_key(digest)}.so"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.building = True
        try:
            # Processes that want the same step wait for one build.
            with filelock.FileLock(path.with_suffix(".lock")):
                if not build.is_intact(path):
                    log.info("Compiling %s. This takes about 10 s, once.", name)
                    started = time.perf_counter()
                    build.build_package(function, inputs, path)
                    log.debug("Compiled %s in %.1f s", name, time.perf_counter() - started)
                runner = _open(path)
        finally:
            self.building = False
        self.compiled_steps.add(name)
        return runner


def _open(path: Path) -> Any:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)


def _cache_key(digest: str) -> str:
    """The fingerprint, with all else that shapes the machine code."""
    machine = (platform.machine(), platform.libc_ver(), cpu_features(), torch.backends.cpu.get_cpu_capability())
    versions = (torch.__version__, sys.implementation.cache_tag, Path(build.__file__).read_bytes())
    return hashlib.sha256(
        repr(
            (digest, machine, versions, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
        ).encode()
    ).hexdigest()[:32]
