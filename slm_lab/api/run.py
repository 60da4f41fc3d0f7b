"""The object that `train` and `open_run` give."""

import base64
import html
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pydash

from slm_lab.analysis.metrics import interquartile_mean
from slm_lab.api.naming import Naming, maker_of
from slm_lab.cli.progress import Display
from slm_lab.env.base import EnvSettings
from slm_lab.env.held_out import WHOLE
from slm_lab.experiment.assembly.spec import load_playback_spec
from slm_lab.experiment.runs.matches import Match, rate
from slm_lab.experiment.runs.playback import playback_of
from slm_lab.experiment.runs.trial import Trial
from slm_lab.rollout.policy import Policy, load_policy
from slm_lab.spec.errors import SpecError
from slm_lab.spec.files import read_spec_file
from slm_lab.spec.given import GIVEN, giving
from slm_lab.spec.values import Encoder
from slm_lab.storage.saved_run import SavedRun

if TYPE_CHECKING:
    import pandas as pd


class TrainedRun:
    """What `train` and `open_run` return: the run folder `out`, with any Python objects that its spec cannot record.

    `score` is the score of the last policy, as in the report. `policy`, `evaluate` and `export` use the best policy.
    """

    def __init__(self, out: Path, objects: Mapping[str, Any], arguments: Mapping[str, Any], trust: bool) -> None:
        """`objects` maps the spec's references to Python objects. `arguments` overrides its unrecorded values."""
        self.out = out.absolute()
        self._objects, self._arguments, self._trust = dict(objects), dict(arguments), trust

    @property
    def summary(self) -> dict[str, Any]:
        """What `summary.json` holds."""
        return self._saved.summary

    @property
    def score(self) -> float:
        """The last evaluation's return, as the interquartile mean across seeds. A search gives its winner's."""
        if len(self._saved.best_trials) > 1:
            return float(self.summary["search"].get("best_value", "nan"))
        return interquartile_mean([entry["score"] for entry in self._saved.headline() if entry["score"] is not None])

    @property
    def best_score(self) -> float:
        """The evaluation return of `policy`. As the highest of several evaluations, it may be a little too high."""
        entry = self._saved.best_session()
        return float(pydash.get(entry, "best.score", entry["score"]))

    @property
    def curves(self) -> "pd.DataFrame":
        """A row for each evaluation of each body and seed, as in `curves.csv`."""
        from slm_lab.analysis.run import Run
        from slm_lab.analysis.tables import curves_table

        return curves_table(Run(self.out))

    @cached_property
    def policy(self) -> Policy:
        """The best policy of the best seed."""
        return self.load_policy()

    def load_policy(self, **picks: Any) -> Policy:
        """Load another policy of the run. It takes the keywords of `slm_lab.load_policy`, such as `session=1`."""
        with giving(self._objects):
            return load_policy(self.out, trust=self._trust, **picks)

    def evaluate(
        self,
        env: Any = None,
        episodes: int = 100,
        *,
        seed: int | None = None,
        sample: bool | None = None,
        checkpoint: str | None = None,
        trial: int | None = None,
        session: int | None = None,
    ) -> "pd.DataFrame":
        """Play `policy` on fresh episodes, and return a row for each episode of each body.

        Args:
            env: The environment, in any form that `train` takes. By default it is the one that the run evaluates on.
            episodes: How many episodes each body plays.
            seed: The seed of the episodes.
            sample: Whether to draw actions from the policy. By default it acts as in the run's evaluations.
            checkpoint: `"best"` or `"last"`.
            trial: The trial of a search. By default it is the winner.
            session: The number of the seed. By default it is the best.
        """
        import pandas as pd

        if episodes < 1:
            raise SpecError(f"episodes should be 1 or more, got {episodes}")
        naming, saved = Naming(self._objects), self._saved
        changes: dict[str, Any] = {} if sample is None else {"meta.eval_policy": "sample" if sample else "greedy"}
        if env is not None:
            changes["env.eval"] = held_out_keys(naming.env_block(env, "eval_env"))
        entry = saved.best_session(trial, session)
        with giving(naming.objects):
            spec = load_playback_spec(saved, entry["trial"], changes, lacking=self._arguments)
            playback = playback_of(saved, spec, [entry], checkpoint)
            playback.evaluate(episodes, seed)
        table = pd.concat([pd.DataFrame(block) for block in playback.episodes] or [pd.DataFrame()], ignore_index=True)
        return table.drop(columns=["a", "e", "b"]) if len(entry["bodies"]) == 1 else table

    def rate(self, *others: Any, episodes: int | None = None, seed: int | None = None) -> "pd.DataFrame":
        """For a game: play every pair of players, write the cross-play table, and return a rating for each player.

        The players are Random, the run's policies, some of its league, and the `others`. Each of those is another run
        or a function. A pair plays `episodes` games on each side.
        """
        import pandas as pd

        naming, saved = Naming(self._objects), self._saved
        names = [naming.reference(other, "opponent") if callable(other) else os.fspath(other) for other in others]
        entry = saved.best_session()
        with giving(naming.objects):
            spec = load_playback_spec(saved, entry["trial"], lacking=self._arguments)
            return pd.DataFrame(rate(Match(saved, entry, spec, seed), names, episodes, None)["ratings"])

    def resume(self, frames: float | None = None, *, overrides: Mapping[str, Any] | None = None) -> Self:
        """Continue training from the latest checkpoint, up to the run's budget or to a new total of `frames`."""
        naming, kind = Naming(self._objects), experiment_class() if self._saved.is_search else Trial
        changes = self._arguments | ({} if frames is None else {"env.max_frame": frames}) | naming.overrides(overrides)
        self._objects = naming.objects
        vars(self).pop("policy", None)
        with giving(self._objects), Display() as display:
            carry_out(kind.resume(self.out, changes, trust=self._trust), display)
        return self

    def export(self, out: str | Path | None = None) -> list[Path]:
        """Write `policy` as ONNX, by default into the run's `export` folder, and return the files' paths."""
        from slm_lab.experiment.runs.exporting import export

        with giving(self._objects):
            written = export(self._saved, self._saved.best_session(), None, None, Path(out) if out else None)
        return list(map(Path, written["files"]))

    def __fspath__(self) -> str:
        return str(self.out)

    def __repr__(self) -> str:
        return f"<{self._headline()}>"

    def _repr_html_(self) -> str:
        pictures = (self.out / "graph" / f"{name}.png" for name in ("environments", "learning_curve"))
        sources = [base64.b64encode(path.read_bytes()).decode() for path in pictures if path.exists()]
        images = "".join(f'<img alt="Learning curve" src="data:image/png;base64,{source}">' for source in sources[:1])
        return f"<p>{html.escape(self._headline())}</p>{images}"

    @property
    def _saved(self) -> SavedRun:
        return SavedRun(self.out, self._trust)

    def _headline(self) -> str:
        summary = self.summary
        text = f"Run {self.out.name}, {summary.get('status', 'not started')}"
        if any(entry["score"] is not None for entry in summary["sessions"]):
            text += f": score {self.score:,.6g}"
            if len(self._saved.best_trials) == 1 and self.best_score != self.score:
                text += f", and {self.best_score:,.6g} for its best policy"
        return text


def open_run(
    folder: str | Path,
    env: Any = None,
    *,
    eval_env: Any = None,
    algorithm: Any = None,
    callbacks: Any = (),
    trust: bool = False,
) -> TrainedRun:
    """Open the run in a folder, or with `"latest"` the run that trained last.

    A run cannot record a lambda, an instance or a DataFrame. If you passed one to `train` as `env`, `eval_env`,
    `algorithm` or `callbacks`, pass it again here. `policy` needs no environment, and `resume` needs everything.

    With `trust`, someone else's run may call the code that its spec names.
    """
    path = SavedRun(folder).path
    blocks: dict[str, Any] = next(iter(read_spec_file(path / "spec.json", recorded=True).values()), {})
    recorded = pydash.get(blocks, "env.0") if isinstance(blocks.get("env"), list) else blocks.get("env")
    objects: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    for place, given in (("", env), ("eval.", eval_env)):
        maker, name = given.get("name") if isinstance(given, Mapping) else given, pydash.get(recorded, f"{place}name")
        if isinstance(given, Mapping):
            arguments |= {f"env.{place}{key}": value for key, value in given.items() if key != "name"}
        if maker is not None and not isinstance(maker, str) and ":" in str(name):
            objects[name] = maker_of(maker)
        elif maker is not None:
            naming = Naming(objects)
            arguments[f"env.{place}name"], objects = naming.env_block(maker)["name"], naming.objects
    if algorithm is not None and not isinstance(algorithm, str | Mapping):
        objects[pydash.get(blocks, "agent.algorithm.name")] = algorithm
    names = [pydash.get(entry, "name", entry) for entry in pydash.get(blocks, "meta.callbacks", ())]
    for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        label = getattr(callback, "__name__", type(callback).__name__)
        fitting = (name for name in names if name.rpartition(":")[2].rstrip("_") == label and name not in objects)
        if not isinstance(callback, str | Mapping):
            objects[next(fitting, f"{GIVEN}:{label}")] = callback
    return TrainedRun(path, objects, arguments, trust)


def experiment_class() -> Any:
    """Import `Experiment` on demand, as Optuna is slow to load, and hide Optuna's warning about notebook widgets."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from slm_lab.experiment.runs.search.experiment import Experiment
    return Experiment


def carry_out(work: Any, display: Display) -> Path:
    """Run a trial or a search, and return its folder."""
    try:
        work.run(display.watch)
    except KeyboardInterrupt as stop:
        if work.record:
            stop.add_note(f"To go on: slm_lab.open_run({str(work.out)!r}).resume()")
        raise
    return Path(work.out)


def held_out_keys(block: dict[str, Any]) -> dict[str, Any]:
    """An `env` block as `env.eval`. If it names an environment, that takes none of training's arguments."""
    keys = {key: value for key, value in block.items() if key not in ("kind", "max_frame")}
    return keys | ({WHOLE: True} if "name" in block else {})


def unrecorded_arguments(envs: Sequence[EnvSettings]) -> dict[str, Any]:
    """Overrides that give again the environments' arguments that `spec.json` cannot record, such as a DataFrame."""
    overrides = {}
    for e, env in enumerate(envs):
        wrappers = [{"name": wrapper.name, "kwargs": wrapper.kwargs} for wrapper in getattr(env, "wrappers", ())]
        for key, value in {"kwargs": env.kwargs, "wrappers": wrappers, "eval": env.eval}.items():
            (encoder := Encoder())(value)
            if encoder.unrecorded:
                overrides[f"env.{e}.{key}" if len(envs) > 1 else f"env.{key}"] = value
    return overrides
