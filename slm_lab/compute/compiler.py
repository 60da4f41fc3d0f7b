"""The disk cache of compiled steps."""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

import platformdirs
import torch
from torch import Tensor

from slm_lab.compute import build
from slm_lab.compute.background import BackgroundBuilder
from slm_lab.compute.functional import Functional
from slm_lab.compute.hardware import cpu_features
from slm_lab.compute.recording import UntraceableError, failure_of
from slm_lab.compute.torch_internals import load_library

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("SLM_LAB_CACHE") or platformdirs.user_cache_dir("slm_lab")) / "compiled"


class Compiler:
    """Hands out native code for a session's steps, and counts the time that it took to get it.

    With `traces`, a step that is not compiled runs from a trace. Compiled code rounds in another way, so a step changes
    over at a fixed frame, however soon its build is done: an update at `from_frame`, and an act at twice that.
    """

    def __init__(
        self,
        enabled: bool,
        traces: bool = False,
        from_frame: int = 0,
        now: Callable[[], int] = int,
        quiet: bool = False,
    ) -> None:
        self.enabled, self.traces, self.from_frame, self.now, self._quiet = enabled, traces, from_frame, now, quiet
        self.python_values: dict[str, dict[str, int]] = {}  # a checksum of each that a step has been recorded with
        self.changing: dict[str, str] = {}  # for each step that reads one which has changed, its name
        self._watched: WeakSet[Functional] = WeakSet()
        self._explained: set[str] = set()
        self.building = False
        self.seconds = 0.0
        self.compiled_steps: set[str] = set()
        self._background: BackgroundBuilder | None = None
        # Once it has freed a block this large, glibc keeps a step's scratch memory instead of unmapping it every time.
        torch.empty(30_000_000, dtype=torch.uint8)

    def without_builds(self) -> "Compiler":
        """For steps that run too little to repay one."""
        return Compiler(False, self.traces, quiet=True)

    def keep_watch(self, step: str, functional: Functional) -> None:
        """Raises UntraceableError if the step has been recorded before with other Python values."""
        if functional.python_values:
            now = functional.python_values.checksums()
            first = self.python_values.setdefault(step, now)
            differing = (name for name, checksum in now.items() if first.get(name, checksum) != checksum)
            if name := self.changing.get(step) or next(differing, None):
                self.refuse_changing(step, name)
            self._watched.add(functional)

    def refuse_changing(self, step: str, value: str) -> NoReturn:
        self.changing[step] = value
        advice = "To keep the step's speed, hold that in a tensor and change it in place"
        raise UntraceableError(f"it reads the Python value {value}, which changes. {advice}", is_located=True)

    def audit(self) -> None:
        """At the end of a run: raise RunError if a recorded step no longer does what its code would."""
        for functional in list(self._watched):
            functional.audit()

    def get_state(self) -> dict[str, object]:
        """So that a resumed run leaves eager just the steps that were, or that their next call would have made so."""
        for functional in list(self._watched):
            if functional.python_values and (name := functional.python_values.replaced()):
                self.changing.setdefault(functional.name, name)
        return {"python_values": self.python_values, "changing": self.changing}

    def set_state(self, state: dict[str, Any]) -> None:
        self.python_values, self.changing = state["python_values"], state["changing"]

    def explain(self, text: str) -> None:
        if not self._quiet and text not in self._explained:
            self._explained.add(text)
            log.warning("%s", text)

    def prepare(self, functional: Functional) -> None:
        """Start on a build that `load` will need later."""
        if not build.is_intact(path := _place_for(functional.digest)):
            self._background = self._background or BackgroundBuilder()
            self._background.request(functional.program, functional.arguments, path, _settings())

    def load(self, name: str, functional: Functional) -> Callable[[list[Tensor]], object]:
        """Native code for a function. It is built if the cache lacks it."""
        path = _place_for(functional.digest)
        self.building = True
        try:
            if not build.is_intact(path):
                if not self._background:
                    log.info("Compiling %s. This takes about 10 s, once.", name)
                build.ensure_built(functional.program, functional.arguments, path)
            library = load_library(path)
        except Exception as error:
            log.debug("Compiling failed", exc_info=True)
            raise failure_of("compiling", error) from error
        finally:
            self.building = False
        self.compiled_steps.add(name)
        return library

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
