"""Running small searches, and reading what they leave."""

import csv
import json
import subprocess
import time
from contextlib import contextmanager
from unittest import mock

import optuna

import slm_lab
from slm_lab.experiment.runs.record import Record
from slm_lab.experiment.runs.runner import Runner
from slm_lab.workers.executor import InProcess
from tests.support import ROOT, blocks, command


def paying(search, env="Paying", frames=20, meta=None, **keys):
    meta = {"eval_episodes": 2, "leaders": 0} | (meta or {})
    return blocks(env=f"tests.search.envs:{env}", frames=frames, meta=meta, num_envs=1, **keys) | {"search": search}


def without_report():
    return mock.patch.object(Record, "_write_report")


@contextmanager
def quickly():
    """Searches run in this process and draw no report: a worker and a report each take longer than they do."""
    with (
        mock.patch("slm_lab.experiment.runs.search.experiment.make_executor", lambda *_, **__: InProcess(Runner)),
        without_report(),
    ):
        yield


def search(spec, out):
    with quickly():
        return slm_lab.Experiment(slm_lab.Spec.parse(spec), out).run()


def table(run):
    with (run / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def by_trial(run):
    return sorted(table(run), key=lambda row: int(row["trial"]))


def stored_trials(run):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{run / 'study.db'}").trials


def read_json(path):
    return json.loads(path.read_text())


def trial_spec(run, number):
    return next(iter(read_json(run / f"t{number}" / "spec.json").values()))


def hashes(summary):
    return [entry["weights_sha256"] for entry in summary["sessions"]]


def rows(run, session=0, trial=0):
    """A session's tables, without the columns that hold times or process ids."""
    tables = [slm_lab.load_run(run, name, trial, session)[0, 0, 0] for name in ("train", "eval", "episodes")]
    return [own.drop(columns=["wall_t", "fps", "pid"], errors="ignore").to_csv() for own in tables]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


@contextmanager
def started(*arguments, cwd=ROOT):
    """The command line, in a process group of its own."""
    with subprocess.Popen(command(*arguments), cwd=cwd, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()
