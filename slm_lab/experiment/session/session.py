"""A session: one seed of one spec."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from slm_lab.env.base import EnvSettings
from slm_lab.env.changes import encode_attribute
from slm_lab.env.settings import SteppedSettings
from slm_lab.experiment.assembly.resolve import announce
from slm_lab.experiment.assembly.spec import Spec, require_spec
from slm_lab.experiment.session.callback import find_callback
from slm_lab.experiment.session.drivers.generations import GenerationDriver
from slm_lab.experiment.session.drivers.ticks import Driver
from slm_lab.experiment.session.drivers.world import WorldDriver
from slm_lab.experiment.session.parts import SessionParts, Starts, with_seed
from slm_lab.rollout.saved_agent import weights_sha256
from slm_lab.space.body import Body
from slm_lab.space.logs import AGAINST, SUCCESS, check_column_name
from slm_lab.spec.errors import RunError, show, under
from slm_lab.spec.given import plain_name
from slm_lab.storage.files import printable
from slm_lab.workers.warned import show_warnings_once

_FOR_DEV = {"compile": False, "trace": False, "max_session": 1, "executor": "local"}


def driver_for(spec: Spec) -> type[Driver]:
    return next(kind for kind in (WorldDriver, GenerationDriver, Driver) if kind.suits(spec))


class BaseSession(SessionParts):
    """Builds the environments and agents at once, so that a mistake shows before anything is written.

    `index` is its number within a trial. A `dev` session runs eagerly and shows what it does. `processes` is the most
    that may step its environments. `starts` stands in for reading the runs that `init_from` names.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        index: int = 0,
        dev: bool = False,
        processes: int | None = None,
        starts: Starts | None = None,
        in_search: bool = False,
        is_sketch: bool = False,
    ) -> None:
        require_spec(spec)
        show_warnings_once()
        self.has_run = self.is_stopped = self._is_held = False
        self.has_met_goal = False  # whether `meta.stop_return` is what has stopped it
        self.in_search = in_search
        self.folder = Path()  # once it trains
        self.recorded: dict[str, float] = {}  # for the next rows of train.csv
        kind = driver_for(spec)
        with spec.explaining(), ExitStack() as on_failure:
            spec = kind.prepare(with_seed(spec.replace(meta=spec.meta.replace(**_FOR_DEV if dev else {}))))
            super().__init__(spec, index, dev, processes, starts, kind.plays_elsewhere, is_sketch)
            on_failure.callback(self.close)
            self.driver = kind(self)
            for place, callback in enumerate(self.meta.callbacks):
                with under("meta", "callbacks", place):
                    find_callback(callback)
            on_failure.pop_all()
        if not self.is_handed_out:  # and so not again for each of a trial's sessions
            announce(self.spec, self.aeb_space.groups, kind.idle_keys(self.spec))

    def stop(self) -> None:
        """End the session after this tick, as finished."""
        if not self._is_held:
            self.is_stopped = self.driver.is_paused = True

    def set_env_attr(self, name: str, value: Any, env: int | None = None) -> None:
        """Set an attribute of every training copy, wherever it runs. `env` picks one of several environments."""
        encoded = encode_attribute(name, value)
        for e in () if self._is_held else range(len(self.envs)) if env is None else [env]:
            self.loop.set_env_attr(e, name, encoded)

    def record(self, name: str, value: float) -> None:
        """Put a number in a column of train.csv, at the next log point. Of several, the last counts."""
        try:
            check_column_name(name, [column for env in self.spec.env for column in env.info_columns])
            number = float(value)
        except (TypeError, ValueError) as error:
            raise RunError(f"cannot record {show(name)}: {error}") from None
        if not self._is_held:
            self.recorded[printable(name)] = number

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A context in which the three methods above do nothing."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def summarize(self) -> dict[str, Any]:
        """This session's entry in `summary.json`."""
        bodies: list[dict[str, Any]] = [
            {
                "aeb": list(body.aeb),
                "episodes": body.latest("eval", "episodes") or 0,
                "eval_return": body.latest("eval", "total_reward"),
            }
            | ({"seat": body.seat} if body.seat else {})
            | _metrics_of(body)
            for body in self.aeb_space.bodies
        ]
        figures = self.driver.summarize(bodies)
        return {
            "session": self.index,
            "seed": self.seed,
            "frames": self.frame,
            "updates": sum(algorithm.updates for algorithm in self.algorithms),
            "train_seconds": round(self.watch.training, 4),
            "compile_seconds": round(self.compiler.seconds, 2),
            "compiled": sorted(self.compiler.compiled_steps),
            "threads": self.meta.threads,
            "device": self.device,
            "weights_sha256": weights_sha256([algorithm.weights() for algorithm in self.algorithms]),
            **figures,
            **({"best": self.best} if self.best else {}),
            **({"against": self.meta.eval_against} if self.meta.eval_against else {}),
            **({"fingerprints": marks} if any(marks := [_fingerprint(env) for env in self.spec.env]) else {}),
            "caveats": dict(self.caveats.texts),
            "diagnoses": self.driver.diagnoses.texts,
            "bodies": bodies,
        }


def _fingerprint(env: EnvSettings) -> str:
    """For an environment whose name means something only inside one program."""
    scored = env.for_evaluation()
    if not isinstance(scored, SteppedSettings) or plain_name(scored.name) == scored.name:
        return ""
    return scored.findings.fingerprint if scored.findings.repeatable else ""


def _metrics_of(body: Body) -> dict[str, Any]:
    """The user's own numbers in its latest evaluation."""
    metrics = {name: body.latest("eval", name) for name in body.group.info_keys}
    metrics |= {
        name: body.latest("eval", name) for name in body.eval_columns if name == SUCCESS or name.startswith(AGAINST)
    }
    return {"metrics": metrics} if metrics else {}
