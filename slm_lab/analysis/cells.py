"""Results as a grid: a row for each setting, and a column for each environment."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from slm_lab.analysis.metrics import interquartile_mean, normalized
from slm_lab.analysis.run import Run, select
from slm_lab.spec.given import plain_name
from slm_lab.storage.saved_run import is_return

_BUDGET_KEYS = ("max_frame", "max_generation", "max_t", "wrappers")


@dataclass
class Source:
    """The sessions of one trial that have played one environment."""

    run: Run
    trial: int
    pair: tuple[int, ...]  # their agent and environment, or nothing for all their bodies
    scores: dict[int, float]  # by seed
    sessions: list[int]
    random_return: float
    env: dict[str, Any]  # what makes the environment what it is
    setting: str
    keys: dict[str, Any] = field(default_factory=dict)  # what a search has set
    env_name: str = ""

    def evaluations(self) -> pd.DataFrame:
        rows = self.run.evaluations
        rows = rows[(rows["trial"] == self.trial) & rows["session"].isin(self.sessions)]
        return (select(rows, *self.pair) if self.pair else rows).assign(session=lambda kept: kept["seed"])


class Grid:
    """`scores` has each cell's, by setting and then by environment. `settings` come best first."""

    def __init__(self, runs: Sequence[Run]) -> None:
        search = runs[0].search if runs[0].spans_environments else None
        self.objective = search["objective"] if search and not is_return(search["objective"]) else "total_reward"
        self.maximize = not search or search["direction"] == "maximize"
        comparable = runs if self.objective == "total_reward" else runs[:1]
        sources = [
            source for run in comparable for source in (_of_search(run) if run.spans_environments else _of_run(run))
        ]
        _name_envs(sources)
        _tell_settings_apart([source for source in sources if source.pair])
        self.sources: dict[str, dict[str, list[Source]]] = defaultdict(lambda: defaultdict(list))
        for source in sources:
            self.sources[source.setting][source.env_name].append(source)
        self.scores = {
            setting: {env: _pooled(of_cell) for env, of_cell in row.items()} for setting, row in self.sources.items()
        }
        self.envs = list(dict.fromkeys(source.env_name for source in sources))
        self.random_returns = {env: self._random_return(env) for env in self.envs}
        self._references = {
            env: np.concatenate([[self.random_returns[env]], *(row.get(env, []) for row in self.scores.values())])
            for env in self.envs
        }
        self.settings = sorted(self.scores, key=lambda setting: -np.nan_to_num(self.aggregate(setting), nan=-1))

    def normalized(self, setting: str) -> list[np.ndarray]:
        """Its scores in each environment, from 0 to 1. There are none unless it has played them all."""
        row = self.scores[setting]
        envs = self.envs if len(row) == len(self.envs) else []
        return [normalized(row[env], self._references[env], self.maximize) for env in envs]

    def aggregate(self, setting: str) -> float:
        return interquartile_mean(np.concatenate([[], *self.normalized(setting)]))

    def _random_return(self, env: str) -> float:
        found = [source.random_return for row in self.sources.values() for source in row.get(env, ())]
        known = [value for value in found if math.isfinite(value) and self.objective == "total_reward"]
        return float(np.mean(known)) if known else math.nan


def _pooled(sources: list[Source]) -> np.ndarray:
    """Runs with the same settings are further seeds. One that two of them have counts once."""
    return np.array(list({seed: score for source in sources for seed, score in source.scores.items()}.values()))


def _of_search(run: Run) -> Iterator[Source]:
    assert run.search
    entries = defaultdict(list)
    for entry in run.sessions:
        if entry.get("status") == "finished" and not entry.get("confirmation") and entry.get("value") is not None:
            entries[entry["trial"]].append(entry)
    chosen = [name for name in run.search["parameters"] if name not in run.search["env_parameters"]]
    values = run.trials.set_index("trial")[chosen].to_dict("index") if chosen and len(run.trials) else {}
    baselines = run.baselines.groupby("trial")["random_return"].mean()
    for trial, of_trial in sorted(entries.items()):
        keys = {str(name): value for name, value in values.get(trial, {}).items()}
        yield Source(
            run,
            trial,
            (),
            {entry["seed"]: entry["value"] for entry in of_trial},
            [entry["session"] for entry in of_trial],
            baselines.get(trial, math.nan),
            _identity(run.evaluated_env(0, trial), []),
            _spelled(keys) or run.agent_name(0, trial),
            keys,
            run.search["environments"][trial % len(run.search["environments"])],
        )


def _of_run(run: Run) -> Iterator[Source]:
    seeds = {entry["session"]: entry["seed"] for entry in run.headline}
    for a, e in run.pairs:
        by_session = select(run.headline_scores, a, e).groupby("session")["eval_return"].mean().dropna().to_dict()
        if by_session:
            scores = {seeds[session]: score for session, score in by_session.items()}
            env = _identity(run.evaluated_env(e), run.seats(a, e))
            yield Source(run, run.trial, (a, e), scores, list(seeds), run.random_return(a, e), env, run.agent_name(a))


def _identity(env: dict[str, Any], seats: list[str]) -> dict[str, Any]:
    return {"name": env["name"], **(env.get("kwargs") or {}), **({"seats": seats} if seats else {})}


def _name_envs(sources: list[Source]) -> None:
    """Environments with one name are told apart by the arguments in which they differ."""
    known = {json.dumps(source.env, sort_keys=True): source.env_name for source in sources if source.env_name}
    variants = defaultdict(list)
    for source in sources:
        variants[source.env["name"]].append(source.env)
    for source in (source for source in sources if not source.env_name):
        differing = {key: source.env.get(key) for key in _differing(variants[source.env["name"]])}
        name = plain_name(source.env["name"]) + f" ({_spelled(differing)})" * bool(differing)
        source.env_name = known.get(json.dumps(source.env, sort_keys=True), name)


def _tell_settings_apart(sources: list[Source]) -> None:
    """Runs of one agent in one environment are told apart by their specs' names, or else by their differing keys."""
    cells = defaultdict(list)
    for source in sources:
        cells[source.setting, source.env_name].append(source)
    keys, by_name = defaultdict[str, set[str]](set), defaultdict[str, bool](lambda: True)
    for (setting, _), rivals in cells.items():
        if differing := _differing([_settings_of(source) for source in rivals]):
            keys[setting].update(differing)
            by_name[setting] &= len({source.run.name for source in rivals}) == len(rivals)
    names = defaultdict(set)
    for source in sources:
        names[source.setting, source.run.name].add(source.env_name)
    for source in (source for source in sources if keys[source.setting]):
        settings = _settings_of(source)
        if by_name[source.setting] and len(names[source.setting, source.run.name]) > 1:
            source.setting = source.run.name
        else:
            source.setting += f" ({_spelled({key: settings.get(key) for key in sorted(keys[source.setting])})})"


def _settings_of(source: Source) -> dict[str, Any]:
    agent, env = source.run.block("agent", source.pair[0]), source.run.block("env", source.pair[1])
    return _flattened(agent) | {key: env.get(key) for key in _BUDGET_KEYS}


def _flattened(block: dict[str, Any]) -> dict[str, Any]:
    return pd.json_normalize(block).iloc[0].to_dict()  # type: ignore[return-value]


def _differing(blocks: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for block in blocks for key in block)
    return [key for key in keys if len({repr(block.get(key)) for block in blocks}) > 1]


def _spelled(keys: dict[str, Any]) -> str:
    """An algorithm goes by its name alone, and any other key by the end of its path, where that tells enough."""
    ends = [key.rpartition(".")[2] for key in keys]
    return ", ".join(
        f"{value}" if key.endswith("algorithm.name") else f"{end if ends.count(end) == 1 else key}={value}"
        for end, (key, value) in zip(ends, keys.items(), strict=True)
    )
