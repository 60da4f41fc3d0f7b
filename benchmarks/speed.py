"""Time the cases of spec/benchmark.json beside Stable-Baselines3 and SBX. Run it on an idle machine.

python benchmarks/speed.py [--long] [CASE ...]

With --long, each case has the frames that take SB3 about two minutes, and the lab its defaults and an empty cache.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from lab import ROOT, peers_python, print_table, run_lab, timed

HERE = Path(__file__).resolve().parent
FILE = "spec/benchmark.json"
NAMES = {"sb3": "SB3", "sbx": "SBX"}
BASE = {"meta.seed": 0, "meta.eval_frequency": None, "meta.eval_episodes": 1}  # the peers do not evaluate


def run_peer(library: str, threads: int, spec: dict[str, Any], share: int = 1) -> tuple[float, float]:
    """Steady-state frames a second and whole-process seconds, on `1 / share` of the budget."""
    spec = spec | {"env": spec["env"] | {"max_frame": spec["env"]["max_frame"] // share}}
    result, seconds = timed([peers_python(), str(HERE / "peer.py"), library, str(threads)], input=json.dumps(spec))
    print(f"  {NAMES[library]}, {threads} threads, 1/{share}: {result['fps']:,.0f} frames/s", file=sys.stderr)
    return result["fps"], seconds


def run_own(case: str, cache: str, settings: dict[str, Any]) -> tuple[float, float]:
    summary, seconds = run_lab(FILE, case, "train", settings, cache)
    session = summary["sessions"][0]
    fps = session["frames"] / session["train_seconds"]
    print(f"  lab, {settings}: {fps:,.0f} frames/s", file=sys.stderr)
    return fps, seconds


def by_default(case: str, settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return run_own(case, cache, settings | {"meta.compile": "auto"})[1]


def measure_long(case: str) -> dict[str, str]:
    spec = run_lab(FILE, case, "check", BASE)[0]["spec"]
    fps, threads = max((run_peer("sb3", threads, spec, 4)[0], threads) for threads in (1, 2))
    frames = int(round(120 * fps, -3))
    peer = run_peer("sb3", threads, spec | {"env": spec["env"] | {"max_frame": frames}})[1]
    own = by_default(case, {"meta.seed": 0, "env.max_frame": frames})
    cells = f"`{case}`", f"{frames:,}", f"{own:.0f} s", f"{peer:.0f} s", f"**{peer / own:.1f}×**"
    return dict(zip(("Case", "Frames", "Lab", "SB3", "Ratio"), cells, strict=True))


def measure(case: str, repeats: int) -> tuple[dict[str, str], dict[str, str]]:
    print(case, file=sys.stderr)
    spec = run_lab(FILE, case, "check", BASE)[0]["spec"]
    libraries = ["sb3"] if spec["agent"]["net"]["type"] == "ConvNet" else NAMES
    pilots = {(library, threads): run_peer(library, threads, spec, 4)[0] for library in libraries for threads in (1, 2)}
    best = max(pilots, key=pilots.__getitem__)
    own, peer = [], []
    with tempfile.TemporaryDirectory() as cache:
        empty_cache = run_own(case, cache, BASE)[1]
        for seed in range(repeats):
            own.append(run_own(case, cache, BASE | {"meta.seed": seed}))
            peer.append(run_peer(*best, spec | {"meta": {"seed": seed}}))
        eager = run_own(case, cache, BASE | {"meta.compile": False})[0]
        traced = run_own(case, cache, BASE | {"meta.compile": False, "meta.trace": True})[0]
        float32 = None
        if spec["agent"]["net"]["precision"] != "float32":
            float32 = run_own(case, cache, BASE | {"agent.net.precision": "float32"})[0]
    own_fps, warm_cache = map(median, zip(*own, strict=True))
    peer_fps, sb3_seconds = map(median, zip(*peer, strict=True))
    if best[0] != "sb3":
        sb3_seconds = run_peer("sb3", max((1, 2), key=lambda threads: pilots["sb3", threads]), spec)[1]
    steady = {
        "Case": f"`{case}`",
        "Compiled": f"{own_fps:,.0f}",
        "Faster peer": f"{peer_fps:,.0f} ({NAMES[best[0]]}, {best[1]} thread{'s' * (best[1] > 1)})",
        "Ratio": f"**{own_fps / peer_fps:.1f}×**",
        "In float32": f"{float32 / peer_fps:.1f}×" if float32 else "the same",
        "Traced": f"{traced:,.0f}",
        "Eager": f"{eager:,.0f}",
    }
    seconds = {
        "Warm cache": warm_cache,
        "Empty cache": empty_cache,
        "Default": by_default(case, BASE),
        "SB3": sb3_seconds,
    }
    whole = {"Case": f"`{case}`", "Frames": f"{spec['env']['max_frame']:,}"}
    return steady, whole | {title: f"{value:.1f} s" for title, value in seconds.items()}


def main() -> None:
    cases = list(json.loads((ROOT / FILE).read_text()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long", action="store_true")
    arguments = parser.parse_args()
    if arguments.long:
        print_table([measure_long(case) for case in arguments.cases or cases])
        return
    steady, whole = zip(*(measure(case, arguments.repeats) for case in arguments.cases or cases), strict=True)
    print("Steady state, in frames a second:\n")
    print_table(list(steady))
    print("The whole process:\n")
    print_table(list(whole))


if __name__ == "__main__":
    main()
