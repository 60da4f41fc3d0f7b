"""Time seeds in parallel against in sequence, and a search beside RL Zoo's. Run it on an idle machine.

python benchmarks/search.py [seeds] [search]
"""

import argparse
import json
import os
import sys
import tempfile
from typing import Any

from lab import ROOT, peers_python, print_table, run_lab, timed
from speed import HERE

FILE, NAME = "spec/search.json", "ppo_cartpole_search"
SEEDS, EVALUATIONS = 4, 5


def budget(frames: int) -> dict[str, Any]:
    return {
        "meta.seed": 0,
        "meta.defaults": "classic",
        "env.max_frame": frames,
        "meta.eval_frequency": frames // EVALUATIONS,
    }


def run_own(mode: str, settings: dict[str, Any], cache: str) -> float:
    seconds = run_lab(FILE, NAME, mode, settings, cache)[1]
    print(f"  lab, {mode}, {settings}: {seconds:.1f} s", file=sys.stderr)
    return seconds


def time_seeds(frames: int, cache: str) -> None:
    settings = budget(frames) | {"meta.max_session": SEEDS}
    run_own("train", budget(2048) | {"meta.max_session": 1, "meta.compile": True}, cache)  # fills the cache
    parallel, sequence = (run_own("train", settings | own, cache) for own in ({}, {"meta.workers": 1}))
    print(f"{SEEDS} seeds of {frames:,} frames, the whole process, with a warm cache:\n")
    row = {"Default workers": f"{parallel:.1f} s", "One worker": f"{sequence:.1f} s"}
    print_table([row | {"Ratio": f"**{parallel / sequence:.2f}**"}])


def time_search(frames: int, trials: int, cache: str) -> None:
    settings = budget(frames) | {"meta.max_session": 1, "meta.max_trial": trials}
    task = {
        "spec": run_lab(FILE, NAME, "check", settings)[0]["spec"],
        "search": json.loads((ROOT / FILE).read_text())[NAME]["search"],
        "processes": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }
    result, zoo = timed([peers_python(), str(HERE / "search_zoo.py")], input=json.dumps(task))
    print(f"  RL Zoo, {result}: {zoo:.1f} s", file=sys.stderr)
    if result["trials"] != trials:
        sys.exit(f"RL Zoo completed {result['trials']} trials, and not {trials}. Run this again.")
    rows = []
    with tempfile.TemporaryDirectory() as second:
        for leaders, own, folder in (("without", {"meta.leaders": 0}, cache), ("with", {}, second)):
            times = {title: run_own("search", settings | own, folder) for title in ("Empty cache", "Warm cache")}
            cells = {title: f"{seconds:.1f} s (**{zoo / seconds:.1f}×**)" for title, seconds in times.items()}
            rows.append({"Leaders' re-runs": leaders, **cells, "RL Zoo": f"{zoo:.1f} s"})
    print(f"{trials} trials of {frames:,} frames, the whole process:\n")
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="seeds, search")
    parser.add_argument("--trials", type=int, default=20)
    # RL Zoo's own budget for CartPole, in whole rollouts.
    parser.add_argument("--trial-frames", type=int, default=102_400)
    parser.add_argument("--seed-frames", type=int, default=1_024_000)
    arguments = parser.parse_args()
    parts = set(arguments.parts or ("seeds", "search"))
    if unknown := parts - {"seeds", "search"}:
        parser.error(f"there is no part named {unknown.pop()}")
    with tempfile.TemporaryDirectory() as cache:
        if "search" in parts:
            time_search(arguments.trial_frames, arguments.trials, cache)
        if "seeds" in parts:
            time_seeds(arguments.seed_frames, cache)


if __name__ == "__main__":
    main()
