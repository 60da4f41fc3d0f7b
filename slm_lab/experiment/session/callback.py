"""What a user's callback is, and how a spec's `meta.callbacks` become objects."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

from slm_lab.env.arguments import check_arguments
from slm_lab.spec.credentials import with_variables
from slm_lab.spec.errors import SpecError, nearest, show, suggest, under
from slm_lab.spec.registry import import_object
from slm_lab.spec.settings import NamedCall

Row = dict[str, float]
_BUILT_IN = {
    "mlflow": "slm_lab.experiment.session.trackers:MLflow",
    "wandb": "slm_lab.experiment.session.trackers:WeightsAndBiases",
}
_METHODS = ("on_start", "on_episode", "on_log", "on_eval", "on_end")
_OF_OTHER_LIBRARIES = ("on_step", "on_training_start", "on_training_end", "on_rollout_start", "on_rollout_end")


@dataclass(frozen=True)
class Episode:
    """A training episode that has just ended. Its fields can be read by key too, as can its `info`."""

    a: int
    e: int
    b: int
    frame: int
    length: int
    total_reward: float
    terminated: bool
    info: dict[str, float]  # the values of `env.info_keys`, and any `is_success`

    def __getitem__(self, key: str) -> Any:
        return self.info[key] if key in self.info else vars(self)[key]


class Callback:
    """Every method is optional. Attributes are saved in checkpoints, but for those that `transient` names.

    The `session` has `frame`, `stop()`, `set_env_attr(name, value)` and `record(name, value)`.
    """

    transient: ClassVar[tuple[str, ...]] = ()

    def on_start(self, session: Any) -> None:
        """Before the first episode, and again on resuming. That second call may open things, but changes no state."""

    def on_episode(self, session: Any, episode: Episode) -> None:
        """After the tick on which a training episode has ended."""

    def on_log(self, session: Any, rows: list[Row]) -> None:
        """The new rows of train.csv, one for each body."""

    def on_eval(self, session: Any, rows: list[Row]) -> None:
        """The new rows of eval.csv, one for each body."""

    def on_end(self, session: Any) -> None:
        """After the last evaluation of a session that has finished."""


def find_callback(settings: NamedCall) -> type[Callback] | Callback:
    """The class that an entry names, or the instance that a program has given."""
    if settings.name not in _BUILT_IN and ":" not in settings.name:
        advice = f"{suggest(settings.name, _BUILT_IN)} For your own, write module:Class."
        raise SpecError(f"unknown callback {show(settings.name)}. {advice}")
    found = import_object(_BUILT_IN.get(settings.name, settings.name))
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Callback):
        raise SpecError(f"{settings.name} is not a subclass of slm_lab.Callback")
    for name in dir(kind):
        is_meant = name.lstrip("_") in _OF_OTHER_LIBRARIES or (name.startswith("on_") and nearest(name, _METHODS, 0.75))
        if is_meant and name not in _METHODS:
            raise SpecError(f"{kind.__name__}.{name} would never be called. {suggest(name, _METHODS)}")
    if found is kind:
        check_arguments(settings.name, kind, settings.kwargs)
    elif settings.kwargs:
        raise SpecError(f"{settings.name} is built already, and takes no arguments")
    return found


def build_callbacks(entries: list[NamedCall], is_only_session: bool) -> list[Callback]:
    """An instance serves a lone session itself. Among several, each has a copy."""
    callbacks = []
    for index, settings in enumerate(entries):
        with under("meta", "callbacks", index):
            found = find_callback(settings)
            if isinstance(found, type):
                callbacks.append(found(**copy.deepcopy(with_variables(settings.kwargs))))
            else:
                callbacks.append(found if is_only_session else copy.deepcopy(found))
    return callbacks
