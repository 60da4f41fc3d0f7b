"""Train, resume and evaluate briefly on environments of other packages, with default settings.

python benchmarks/packages.py [PACKAGE ...]

The packages go into a venv of their own, which also sees this one's. A run is stopped by a smaller budget, and must
then end with the weights of a run that never stopped.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from lab import ROOT, print_table, timed

FRAMES = 1200
ENVS: dict[str, dict[str, Any]] = {
    "minigrid": {"name": "minigrid:MiniGrid-DoorKey-5x5-v0", "wrappers": ["minigrid.wrappers.FlatObsWrapper"]},
    "highway-env": {"name": "highway_env:highway-fast-v0"},
    "gymnasium-robotics": {"name": "gymnasium_robotics:FetchReach-v4"},
    "popgym": {"name": "popgym:popgym-RepeatPreviousEasy-v0"},
    "stable-retro": {"name": "stable_retro:make", "game": "Airstriker-Genesis-v0", "render_mode": None, "max_t": 300},
    "dm_control": {"name": "shimmy:dm_control/cartpole-swingup-v0"},
}


def packages_python() -> str:
    listing, venv = ROOT / "benchmarks" / "packages.txt", ROOT / "benchmarks" / ".packages"
    python, stamp = str(venv / "bin" / "python"), venv / "installed.txt"
    if not stamp.exists() or stamp.read_text() != listing.read_text():
        subprocess.run([sys.executable, "-m", "venv", str(venv)], check=True)
        (next(venv.glob("lib/*/site-packages")) / "lab.pth").write_text("\n".join(site.getsitepackages()))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", str(listing)], check=True)
        stamp.write_text(listing.read_text())
    return python


def try_package(package: str, folder: Path) -> dict[str, str]:
    def lab(*arguments: object) -> tuple[dict[str, Any], float]:
        command = [packages_python(), str(ROOT / "run_lab.py"), *map(str, arguments), "--json"]
        return timed(command, cwd=folder, env=os.environ | {"MUJOCO_GL": "disable"})

    agent = {"algorithm": {"name": "PPO", "time_horizon": 128, "training_epoch": 2}}
    meta = {"seed": 0, "eval_frequency": FRAMES // 2, "log_frequency": FRAMES // 4}
    spec = {"agent": agent, "env": ENVS[package] | {"max_frame": FRAMES}, "meta": meta}
    (folder / "spec.json").write_text(json.dumps({"try": spec}))
    checked, seconds = lab("spec.json", "try", "check")
    [whole] = lab("spec.json", "try", "train", "--out", "whole")[0]["sessions"]
    lab("spec.json", "try", "train", "--out", "part", "--set", f"env.max_frame={FRAMES * 3 // 4 + 7}")
    [resumed] = lab("train@part", "--set", f"env.max_frame={FRAMES}")[0]["sessions"]
    [scored] = lab("eval@part", "--episodes", 2)[0]["sessions"]
    return {
        "Package": package,
        "Stepped": checked["groups"][0]["stepping"].partition(",")[0],
        "`check`": f"{seconds:.1f} s",
        "Resumes exactly": "yes" if resumed["weights_sha256"] == whole["weights_sha256"] else "no",
        "Caveats": ", ".join(resumed["caveats"]) or "none",
        "`eval@`": f"{scored['bodies'][0]['eval_return']:.3g}",
    }


if __name__ == "__main__":
    rows = []
    for name in sys.argv[1:] or ENVS:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(try_package(name, Path(scratch)))
            print(rows[-1], file=sys.stderr)
    print_table(rows)
