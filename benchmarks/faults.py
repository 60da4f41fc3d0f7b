"""Fill the disk, and kill the process, at random moments of `train`, `search` and `extract`, and look for lost work.

python benchmarks/faults.py [MODE ...] [--moments 50]

A training run or a search is resumed after each fault. What it had finished must still be there, and it must end as a
run does that met no fault. An extraction starts afresh each time, and Minari must open all that it had counted.
The disk is a small tmpfs in a mount namespace of this script's own, so it needs Linux.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import minari
import numpy as np
from kills import checkpoints, finish, launch, outcome
from lab import print_table

META = {"seed": 0, "compile": False, "trace": True, "eval_episodes": 1, "eval_max_t": 50}
AGENT = {"algorithm": {"name": "PPO", "time_horizon": 128, "training_epoch": 2}}


def spec_for(mode: str, moments: int) -> dict[str, Any]:
    """Long enough to outlast its faults."""
    frames = 40_000 * moments if mode == "train" else 16_000
    agent = {"algorithm": {"name": "Random"}} if mode == "extract" else AGENT
    spec = {"agent": agent, "env": {"name": "CartPole-v1", "num_envs": 8, "max_frame": frames}}
    meta = META | {"checkpoint_frequency": 4000, "workers": 2 if mode == "search" else 1}
    if mode != "search":
        return spec | {"meta": meta}
    rates = np.geomspace(1e-5, 1e-2, 3 * moments).tolist()
    return spec | {"meta": meta | {"leaders": 1}, "search": {"agent.net.optim_spec.lr__grid_search": rates}}


def strike(fault: str, process: "subprocess.Popen[str]", disk: Path) -> str:
    """End the process by this fault. Returns what was wrong with the way that it ended, if anything."""
    if fault == "kill":
        process.kill()
        process.communicate()
        return ""
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        while process.poll() is None:  # the run may free some room, which is taken too
            with contextlib.suppress(OSError):
                while ballast.write(bytes(2**16)):
                    pass
            time.sleep(0.005)
    (disk / "ballast").unlink()
    errors = process.communicate()[1]
    return "" if process.returncode == 1 and "Traceback" not in errors else f"status {process.returncode}: {errors}"


def wait_until(condition: Callable[[], bool], process: "subprocess.Popen[str]") -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run ended before its next fault: {process.communicate()[1]}")
        time.sleep(0.005)


def finished_work(run: Path) -> dict[Any, Any]:
    """The hash of each finished session."""
    from slm_lab.storage.saved_run import read_summary

    entries = [entry for entry in read_summary(run)["sessions"] if entry["status"] == "finished"]
    return {(entry["trial"], entry["session"]): entry["weights_sha256"] for entry in entries}


def result_of(mode: str, run: Path) -> Any:
    if mode == "train":
        return outcome(run)
    with (run / "trials.csv").open(newline="") as file:
        return finished_work(run), [(row["trial"], row["state"], row["value"]) for row in csv.DictReader(file)]


def resume_often(mode: str, fault: str, moments: int, spec: Path, disk: Path) -> list[str]:
    whole, run, rng, problems = spec.with_name("whole"), disk / fault, random.Random(mode + fault), []
    if not whole.exists():
        finish(launch(spec, "run", mode, "--out", whole))

    def progress() -> int:
        return checkpoints(run) if mode == "train" else len(list(run.glob("t*/s*/checkpoint/last.safetensors")))

    process = launch(spec, "run", mode, "--out", run)
    for _ in range(moments):
        reached = max(progress(), 0)
        wait_until(lambda reached=reached: progress() > reached, process)
        time.sleep(rng.uniform(0, 0.1))
        before, reached = finished_work(run), progress()
        problems.append(strike(fault, process, disk))
        if not before.items() <= finished_work(run).items() or progress() < reached:
            problems.append("finished work is gone")
        process = launch(f"{mode}@{run}")
    finish(process)
    problems.append("" if result_of(mode, run) == result_of(mode, whole) else "it ends unlike a run with no fault")
    shutil.rmtree(run)
    return problems


def episodes_in(out: Path) -> list[bytes]:
    episodes = minari.MinariDataset(out / "run-v0" / "data").iterate_episodes()
    return [episode.observations.tobytes() + episode.actions.tobytes() for episode in episodes]


def extract_often(mode: str, fault: str, moments: int, spec: Path, disk: Path) -> list[str]:
    out, rng, problems, longest = disk / fault, random.Random(mode + fault), [], []
    metadata = out / "run-v0" / "data" / "metadata.json"
    for _ in range(moments):
        process = launch(spec, "run", "extract", "--episodes", 10**6, "--out", out)
        wait_until(metadata.exists, process)
        time.sleep(rng.uniform(0, 1))
        counted = json.loads(metadata.read_bytes())["total_episodes"]
        problems.append(strike(fault, process, disk))
        episodes = episodes_in(out)
        if len(episodes) < counted or any(own != other for own, other in zip(episodes, longest, strict=False)):
            problems.append("episodes are gone, or differ from those of the same seed")
        longest = max(longest, episodes, key=len)
        shutil.rmtree(out)
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="*", metavar="MODE", default=["train", "search", "extract"])
    parser.add_argument("--moments", type=int, default=50)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments, rows = parser.parse_args(), []
    if not arguments.in_namespace:
        own = [sys.executable, *sys.argv, "--in-namespace"]
        os.execvp("unshare", ["unshare", "--user", "--map-root-user", "--mount", *own])
    for mode in arguments.modes:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            spec, disk = Path(folder) / "spec.json", Path(folder) / "disk"
            spec.write_text(json.dumps({"run": spec_for(mode, arguments.moments)}))
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=192m", "none", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
            for fault in ("full disk", "kill"):
                often = extract_often if mode == "extract" else resume_often
                problems = list(filter(None, often(mode, fault, arguments.moments, spec, disk)))
                rows.append({"Mode": mode, "Fault": fault, "Moments": arguments.moments, "Problems": len(problems)})
                print(*rows[-1].values(), *problems, sep="\n" if problems else " ", file=sys.stderr)
    print_table([{key: str(value) for key, value in row.items()} for row in rows])
    sys.exit(any(row["Problems"] for row in rows))


if __name__ == "__main__":
    main()
