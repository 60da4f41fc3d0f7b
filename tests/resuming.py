"""Stopping runs, and comparing what they leave. As a script, it resumes the runs that it is given."""

import json
import signal
import sys

import pandas as pd
import pytest

import slm_lab
from slm_lab.experiment.runs.record import Record
from slm_lab.rollout.generations import Generations
from slm_lab.rollout.loop import Loop
from tests.support import session_of

TIMES = ["wall_t", "fps"]


def stop_at(tick, work, monkeypatch, error=None):
    """Run `work()` until this tick, and there press Ctrl-C, or with `error` crash without saving."""
    originals = {kind: kind.tick for kind in (Loop, Generations)}

    def counted(loop):
        originals[type(loop)](loop)
        purpose = loop.envs[0].purpose
        if loop.ticks == tick and not (purpose.evaluation or (purpose.scoring and type(loop) is Loop)):
            if error:
                raise error
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(type(error) if error else KeyboardInterrupt):
        for kind in originals:
            patch.setattr(kind, "tick", counted)
        work()


def outcome(run):
    """All that must be the same in a resumed run."""
    summary = json.loads((run / "summary.json").read_text())
    kept = ("seed", "frames", "updates", "weights_sha256", "bodies", "status")
    found = {"sessions": [{key: entry[key] for key in kept} for entry in summary["sessions"]]}
    for path in sorted(run.glob("t0/s*/*.csv")):
        rows = pd.read_csv(path, dtype=str, keep_default_na=False).drop(columns=TIMES, errors="ignore")
        found[str(path.relative_to(run))] = [list(rows), *rows.to_numpy().tolist()]
    return found


def finished(spec, run):
    session_of(spec, run).run()
    return outcome(run)


if __name__ == "__main__":
    Record._write_report = lambda _: None
    for run in sys.argv[1:]:
        slm_lab.Trial.resume(run).run()
