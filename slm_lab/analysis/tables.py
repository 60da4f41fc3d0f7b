"""The tables of evaluations that go beside the report."""

from collections import defaultdict
from functools import reduce

import numpy as np
import pandas as pd

from slm_lab.analysis.metrics import consistency, efficiency, stability
from slm_lab.analysis.run import BODY, Run
from slm_lab.spec.given import plain_name
from slm_lab.storage.files import as_text_cell

METRICS = ["strength", "max_strength", "final_strength", "sample_efficiency", "training_efficiency", "stability"]


def curves_table(run: Run) -> pd.DataFrame:
    """A row per trial, session, body and evaluation."""
    rows = run.evaluations.drop(columns=["confirmation", "opt_step"])
    return _described(run, rows.astype({"episodes": "Int64"}))


def metrics_table(run: Run) -> pd.DataFrame:
    """A row per trial, session and body that was evaluated. Without a baseline the metrics are NaN."""
    rows = run.evaluations.dropna(subset="total_reward").merge(run.baselines, how="left", on=["trial", *BODY])
    rows = rows.sort_values(["trial", "session", *BODY, "frame"], ignore_index=True)
    strengths = (rows["total_reward"] - rows["random_return"]).to_numpy()
    frames, steps = rows["frame"].to_numpy(), rows["opt_step"].to_numpy()

    table = rows.drop_duplicates(["trial", "session", *BODY], keep="last")
    ends = table.index.to_numpy() + 1
    curves = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    values = [_of_curve(strengths[curve], frames[curve], steps[curve]) for curve in curves]

    owners = list(table[["trial", "confirmation", *BODY]].itertuples(index=False, name=None))
    seeds = defaultdict(list)
    for owner, curve in zip(owners, curves, strict=True):
        seeds[owner].append(curve)
    agreement = {owner: _of_seeds(strengths, frames, of_seed) for owner, of_seed in seeds.items()}

    table = table[["trial", "session", "seed", "confirmation", *BODY, "frame", "total_reward", "random_return"]]
    table = table.rename(columns={"total_reward": "eval_return"}).reset_index(drop=True)
    table[METRICS] = np.reshape(values, (-1, len(METRICS)))
    return _described(run, table.assign(consistency=np.array([agreement[owner] for owner in owners], float)))


def _described(run: Run, rows: pd.DataFrame) -> pd.DataFrame:
    """With each row's `env` and `algorithm`, and its trial's value for each searched key."""
    owners = rows[["trial", "a", "e"]].drop_duplicates()
    places = owners.to_numpy().tolist()
    owners["env"] = [plain_name(run.block("env", e, trial)["name"]) for trial, _, e in places]
    owners["algorithm"] = [plain_name(run.block("agent", a, trial)["algorithm"]["name"]) for trial, a, _ in places]
    searched = (run.search or {}).get("parameters", [])
    for name in (name for name in searched if name in run.trials and name not in (*owners, *rows)):
        owners[name] = owners["trial"].map(run.trials.set_index("trial")[name])
    return (
        rows.merge(owners.map(as_text_cell), how="left", on=["trial", "a", "e"])
        if places
        else rows.assign(env="", algorithm="")
    )


def _of_curve(strengths: np.ndarray, frames: np.ndarray, steps: np.ndarray) -> tuple[float, ...]:
    levels = strengths.mean(), strengths.max(), strengths[-1]
    return *levels, efficiency(strengths, frames), efficiency(strengths, steps), stability(strengths)


def _of_seeds(strengths: np.ndarray, frames: np.ndarray, curves: list[slice]) -> float:
    """Consistency, over the frames at which every seed was evaluated."""
    shared = reduce(np.intersect1d, [frames[curve] for curve in curves])
    return consistency([strengths[curve][np.searchsorted(frames[curve], shared)] for curve in curves])
