"""A session: one seed of one spec."""

from contextlib import ExitStack
from typing import Any

from slm_lab.experiment.assembly.resolve import announce
from slm_lab.experiment.assembly.spec import Spec, require_spec
from slm_lab.experiment.session.drivers.generations import GenerationDriver
from slm_lab.experiment.session.drivers.ticks import Driver
from slm_lab.experiment.session.drivers.world import WorldDriver
from slm_lab.experiment.session.parts import SessionParts, Starts, with_seed
from slm_lab.rollout.saved_agent import weights_sha256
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
    ) -> None:
        require_spec(spec)
        show_warnings_once()
        self.has_run = self.is_stopped = False
        kind = driver_for(spec)
        with spec.explaining(), ExitStack() as on_failure:
            spec = kind.prepare(with_seed(spec.replace(meta=spec.meta.replace(**_FOR_DEV if dev else {}))))
            super().__init__(spec, index, dev, processes, starts, kind.plays_elsewhere)
            on_failure.callback(self.close)
            self.driver = kind(self)
            on_failure.pop_all()
        if not self.is_handed_out:  # and so not again for each of a trial's sessions
            announce(self.spec, self.aeb_space.groups, kind.idle_keys(self.spec))

    def stop(self) -> None:
        """End the run at the next pause, as finished."""
        self.is_stopped = True

    def summarize(self) -> dict[str, Any]:
        """This session's entry in `summary.json`."""
        bodies: list[dict[str, Any]] = [
            {
                "aeb": list(body.aeb),
                "episodes": body.latest("eval", "episodes") or 0,
                "eval_return": body.latest("eval", "total_reward"),
            }
            | ({"seat": body.seat} if body.seat else {})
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
            "caveats": dict(self.caveats.texts),
            "diagnoses": self.driver.diagnoses.texts,
            "bodies": bodies,
        }
