"""Building steps in another process, while training goes on."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from slm_lab.compute import build
from slm_lab.compute.program import Program
from slm_lab.compute.threads import torch_settings
from slm_lab.compute.torch_internals import import_inductor
from slm_lab.workers.process import Worker


class BackgroundBuilder:
    """It takes the latest request first: an update is asked for after the act, and gains more from being compiled.

    A build that fails is left for whoever needs it to try again, and to explain.
    """

    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="slm_lab_")
        self._worker = Worker("the compiler", partial(_Builder, self._scratch, dict(build.OPTIONS)), quiet=True)
        self._requests: list[tuple[Any, ...]] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def request(self, program: Program, inputs: Sequence[Tensor], path: Path, settings: tuple[int, bool]) -> None:
        """`settings` are the arguments of `torch_settings`."""
        with self._changed:
            self._requests.append((program, [tensor.clone() for tensor in inputs], path, settings))
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.close(patience=0)
        self._thread.join()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _serve(self) -> None:
        with contextlib.suppress(Exception):  # the worker is gone
            self._worker.send("prepare")
            self._worker.receive()
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._requests or self._closed)
                    if self._closed:
                        return
                    request = self._requests.pop()
                self._worker.send("build", *request)
                self._worker.receive()


class _Builder:
    def __init__(self, scratch: str, options: dict[str, Any]) -> None:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch  # which the parent removes, however this process ends
        build.OPTIONS.update(options)

    def prepare(self) -> None:
        import_inductor()

    def build(self, program: Program, inputs: Sequence[Tensor], path: Path, settings: tuple[int, bool]) -> None:
        with contextlib.suppress(Exception), torch_settings(*settings):
            build.ensure_built(program, inputs, path)

    def close(self) -> None:
        pass
