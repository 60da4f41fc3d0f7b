"""The disk cache of compiled steps."""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
import torch

from slm_lab.compute import build
from slm_lab.compute.background import BackgroundBuilder
from slm_lab.compute.functional import Functional
from slm_lab.compute.hardware import cpu_features

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("SLM_LAB_CACHE") or platformdirs.user_cache_dir("slm_lab")) / "compiled"


class Compiler:
    """Hands out native code for a session's steps, and counts the time that it took to get it.

    With `traces`, a step that is not compiled runs from a trace. Compiled code rounds in another way, so a step changes
    over at a fixed frame, however soon its build is done: an update at `from_frame`, and an act at twice that.
    """

    def __init__(self, enabled: bool, traces: bool = False, from_frame: int = 0, now: Callable[[], int] = int) -> None:
        self.enabled, self.traces, self.from_frame, self.now = enabled, traces, from_frame, now
        self.building = False
        self.seconds = 0.0
        self.compiled_steps: set[str] = set()
        self._background: BackgroundBuilder | None = None
        # Once it has freed a block this large, glibc keeps a step's scratch memory instead of unmapping it every time.
        torch.empty(30_000_000, dtype=torch.uint8)

    def without_builds(self) -> "Compiler":
        """For steps that run too little to repay one."""
        return Compiler(False, self.traces)

    def prepare(self, functional: Functional) -> None:
        """Start on a build that `load` will need later."""
        if not build.is_intact(path := _place_for(functional.digest)):
            self._background = self._background or BackgroundBuilder()
            self._background.request(functional.program, functional.arguments, path, _settings())

    def load(self, name: str, functional: Functional) -> Any:
        """A runner for a function. It is built if the cache lacks it."""
        path = _place_for(functional.digest)
        self.building = True
        try:
            if not build.is_intact(path):
                if not self._background:
                    log.info("Compiling %s. This takes about 10 s, once.", name)
                build.ensure_built(functional.program, functional.arguments, path)
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)
        finally:
            self.building = False
        self.compiled_steps.add(name)
        return runner

    def close(self) -> None:
        if self._background:
            self._background.close()
        self._background = None


def _settings() -> tuple[int, bool]:
    return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


def _place_for(digest: str) -> Path:
    """It is named by the fingerprint, with all else that shapes the machine code."""
    machine = (platform.machine(), platform.libc_ver(), cpu_features(), torch.backends.cpu.get_cpu_capability())
    versions = (torch.__version__, sys.implementation.cache_tag, Path(build.__file__).read_bytes())
    key = hashlib.sha256(repr((digest, machine, versions, _settings())).encode()).hexdigest()[:32]
    return cache_folder() / f"{key}.so"
