"""A search's settings, as the trials of an Optuna study on disk."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState
from sqlalchemy import URL

from slm_lab.experiment.assembly.objective import Pruner
from slm_lab.experiment.runs.search.optuna_internals import id_of, suggest
from slm_lab.experiment.runs.search.sampler import Sampler
from slm_lab.experiment.runs.search.space import Parameter, grid_cell
from slm_lab.space.seeds import derive_seed, stream

_RANDOM_TRIALS = 10  # before the sampler starts to favour what has worked


class Study:
    """Draws trials with the tree-structured Parzen estimator, and keeps how each has ended."""

    def __init__(
        self, path: Path, name: str, parameters: list[Parameter], meta: Any, budget: int, direction: Any
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        if not path.exists():  # its tables are made one by one, and a database with only some would never open
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".study") as folder:
                _close(_open(Path(folder) / path.name))
                (Path(folder) / path.name).replace(path)
        self._storage = _open(path)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=name,
            direction=direction,
            pruner=_pruner(meta.pruner, budget),
            load_if_exists=True,
        )
        self._parameters, self._seed = parameters, meta.seed
        self._spaces = {parameter.name: parameter.distribution() for parameter in parameters}
        self._open: dict[int, optuna.Trial] = {}
        self._faulted: set[int] = set()
        stored = self._study.get_trials(deepcopy=False)
        # Those that have begun, by number. Asking the database each time would cost more than a short trial does.
        self.trials = {trial.number: trial for trial in stored if trial.state != TrialState.WAITING}
        self._enqueued = len(stored)  # more than have begun, if the search was killed in between

    def unfinished(self) -> list[int]:
        """Take up the trials that were running when the search stopped."""
        for trial in [trial for trial in self.trials.values() if trial.state == TrialState.RUNNING]:
            self._use_sampler(trial.number, {})
            self._draw(optuna.Trial(self._study, id_of(trial)))
        return list(self._open)

    def ask(self, values: Mapping[int, float]) -> int:
        """`values` are those of earlier trials, where they have changed since those ended."""
        number = len(self.trials)
        self._use_sampler(number, values)
        fixed = grid_cell(self._parameters, number)
        if number - len(self._open) < _RANDOM_TRIALS:  # until that many have ended, the sampler draws evenly
            rng = stream(self._seed, "normal", number)
            fixed |= {
                parameter.name: parameter.normal_draw(rng)
                for parameter in self._parameters
                if parameter.sampler == "normal"
            }
        if fixed and number >= self._enqueued:
            self._study.enqueue_trial(fixed)
        self._draw(self._study.ask())
        return number

    def values(self, number: int) -> dict[Parameter, Any]:
        return {
            parameter: parameter.value(self.trials[number].params[parameter.name]) for parameter in self._parameters
        }

    def should_stop(self, number: int, frame: int, value: float) -> bool:
        trial = self._open[number]
        with warnings.catch_warnings(action="ignore"):  # a resumed trial reports some frames again
            trial.report(value, frame)
        return trial.should_prune()

    def count_fault(self, number: int) -> int:
        """Count a fault of the machine against a trial, once in each run of the search. Returns its count."""
        trial = self._open[number]
        if number not in self._faulted:
            self._faulted.add(number)
            trial.set_user_attr("faults", trial.user_attrs.get("faults", 0) + 1)
        return trial.user_attrs["faults"]

    def finish(self, number: int, state: TrialState, value: float | None = None, error: str | None = None) -> None:
        trial = self._open.pop(number)
        if error:
            trial.set_user_attr("error", error)
        self._study.tell(trial, value, state)
        self.trials[number] = self._storage.get_trial(id_of(trial))

    def close(self) -> None:
        _close(self._storage)

    def _use_sampler(self, number: int, values: Mapping[int, float]) -> None:
        """Each trial has its own seed, so a resumed search does not draw its first trials again."""
        seed = derive_seed(self._seed, "trial", number)
        with warnings.catch_warnings(action="ignore"):
            self._study.sampler = Sampler(values, n_startup_trials=_RANDOM_TRIALS, seed=seed, constant_liar=True)

    def _draw(self, trial: optuna.Trial) -> None:
        for name, space in self._spaces.items():
            suggest(trial, name, space)
        self._open[trial.number], self.trials[trial.number] = trial, self._storage.get_trial(id_of(trial))


def _open(path: Path) -> optuna.storages.RDBStorage:
    return optuna.storages.RDBStorage(URL.create("sqlite", database=str(path.resolve())).render_as_string())


def _close(storage: optuna.storages.RDBStorage) -> None:
    storage.remove_session()
    storage.engine.dispose()


def _pruner(settings: Pruner | None, budget: int) -> optuna.pruners.BasePruner:
    if settings is None:
        return optuna.pruners.NopPruner()
    grace = budget // 5 if settings.grace_period is None else settings.grace_period
    if settings.name == "median":
        return optuna.pruners.MedianPruner(settings.startup_trials, grace)
    return optuna.pruners.SuccessiveHalvingPruner(max(grace, 1), settings.reduction_factor)
