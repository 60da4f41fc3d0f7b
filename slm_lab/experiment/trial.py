"""A trial: `max_session` seeds of one spec."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from slm_lab.experiment.record import Record
from slm_lab.experiment.session import Session
from slm_lab.experiment.spec import Spec


class Trial:
    """Runs its sessions one after another, into one run folder. Only the current `session` is kept in memory."""

    def __init__(self, spec: Spec, out: str | Path | None = None, *, dev: bool = False) -> None:
        self.out = out
        self.session = Session(spec, dev=dev)
        self.spec = self.session.spec
        self.record: Record | None = None

    def run(self, on_session: Callable[[Session], None] | None = None) -> dict[str, Any]:
        """Train, and return the summary. `on_session` is told of each session as it starts."""
        with closing(self.session):
            self.record = Record(self.spec, self.out, "dev" if self.session.dev else "train")
            self.out = self.record.path
            with self.record.finishing():
                for index in range(self.spec.meta.max_session):
                    if index:
                        self.session = Session(self.spec, index=index)
                    if on_session:
                        on_session(self.session)
                    self.session.run(self.record)
        return self.record.summary
