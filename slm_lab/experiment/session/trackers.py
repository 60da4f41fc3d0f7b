"""The callbacks that send a session's rows to Weights & Biases and to MLflow."""

import math
import re
import time
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from typing import Any

from slm_lab.experiment.session.callback import Callback, Row
from slm_lab.experiment.session.session import BaseSession
from slm_lab.spec.credentials import find_credentials, masked
from slm_lab.spec.errors import SpecError

_MOST_BODIES = 16  # of each agent and environment; every body and metric is a chart
_LONGEST_PARAMETER = 6000  # that MLflow takes


class _Tracker(Callback):
    """One run of the service for each session. A resumed session goes on in the same one."""

    package: str
    run_id: str | None = None

    def __init__(self) -> None:
        if not find_spec(self.package):
            raise SpecError(f'needs an extra: pip install ".[{self.package}]"')

    def on_log(self, session: BaseSession, rows: list[Row]) -> None:
        self._send(session.frame, dict(_metrics(session, "train", rows)))

    def on_eval(self, session: BaseSession, rows: list[Row]) -> None:
        self._send(session.frame, dict(_metrics(session, "eval", rows)))

    def _send(self, frame: int, metrics: dict[str, float]) -> None:
        raise NotImplementedError


class WeightsAndBiases(_Tracker):
    """Its arguments are those of `wandb.init`."""

    package, transient = "wandb", ("_run", "_arguments")

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._arguments = arguments

    def on_start(self, session: BaseSession) -> None:
        import wandb

        usual = {"project": "slm-lab", "group": session.spec.name, "name": _title(session), "dir": session.folder}
        arguments: dict[str, Any] = usual | {"config": _settings(session), "id": self.run_id}
        arguments |= {"resume": "allow", "reinit": "create_new"} | self._arguments
        self._run = wandb.init(**arguments)
        self.run_id, self._status = self._run.id, 1
        self._run.define_metric("*", step_metric="frame")
        session.resources.callback(lambda: self._run.finish(self._status))

    def on_end(self, session: BaseSession) -> None:
        self._status = 0

    def _send(self, frame: int, metrics: dict[str, float]) -> None:
        self._run.log({"frame": frame, **metrics})


class MLflow(_Tracker):
    """Without a `tracking_uri` it goes by MLflow's own default, which `MLFLOW_TRACKING_URI` sets."""

    package, transient = "mlflow", ("_client", "_place", "_tags")

    def __init__(
        self, tracking_uri: str | None = None, experiment: str | None = None, tags: dict[str, str] | None = None
    ) -> None:
        super().__init__()
        self._place, self._tags = (tracking_uri, experiment), tags

    def on_start(self, session: BaseSession) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(self._place[0])
        if self.run_id is None:
            experiment = self._experiment(self._place[1] or session.spec.name)
            self.run_id = client.create_run(experiment, tags=self._tags, run_name=_title(session)).info.run_id
            settings = _flattened(_settings(session))
            client.log_batch(self.run_id, params=[Param(_as_key(key), text) for key, text in settings])
        client.update_run(self.run_id, "RUNNING")
        self._status = "KILLED"
        session.resources.callback(lambda: client.set_terminated(str(self.run_id), self._status))

    def on_end(self, session: BaseSession) -> None:
        self._status = "FINISHED"

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if (found := self._client.get_experiment_by_name(name)) is None:
                raise
            return found.experiment_id

    def _send(self, frame: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(
            str(self.run_id), [Metric(_as_key(key), value, now, frame) for key, value in metrics.items()]
        )


def _title(session: BaseSession) -> str:
    return f"{session.spec.name} {'/'.join(session.folder.parts[-2:])}"


def _settings(session: BaseSession) -> dict[str, Any]:
    blocks = session.spec.to_json()
    return masked(blocks, find_credentials(blocks)) | {"seed": session.seed}


def _metrics(session: BaseSession, table: str, rows: list[Row]) -> Iterator[tuple[str, float]]:
    """They are named `train/loss`, or where there are several bodies `train/loss/a0_e0_b0`."""
    for row in (row for row in rows if row["b"] < _MOST_BODIES):
        body = f"/a{row['a']}_e{row['e']}_b{row['b']}" if len(session.aeb_space.bodies) > 1 else ""
        for name, value in row.items():
            if name not in ("a", "e", "b", "frame") and math.isfinite(value):
                yield f"{table}/{name}{body}", value


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        yield from chain.from_iterable(_flattened(item, f"{path}.{key}".lstrip(".")) for key, item in value.items())
    else:
        yield path, str(value)[:_LONGEST_PARAMETER]


def _as_key(name: str) -> str:
    """MLflow refuses other characters."""
    return re.sub(r"[^\w./ -]", "_", name)
