"""Time the cases of spec/benchmark.json beside Stable-Baselines3 and SBX. Run it on an idle machine.

python benchmarks/speed.py [--long] [CASE ...]

With --long, each small-net case has the frames that take SB3 about two minutes, and the lab an empty cache.
"""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from lab import ROOT, peers_python, print_table, run_lab, timed

HERE = Path(__file__).resolve().parent
FILE = "spec/benchmark.json"
NAMES = {"sb3": "SB3", "sbx": "SBX"}
BASE = {"meta.seed": 0, "meta.eval_frequency": None, "meta.eval_episodes": 1}  # the peers do not evaluate
Peer = tuple[str, int]  # a library, and its threads


def run_peer(library: str, threads: int, spec: dict[str, Any], share: int = 1) -> tuple[float, float]:
    """Steady-state frames a second and whole-process seconds, on `1 / share` of the budget."""
    spec = spec | {"env": spec["env"] | {"max_frame": spec["env"]["max_frame"] // share}}
    result, seconds = timed([peers_python(), str(HERE / "peer.py"), library, str(threads)], input=json.dumps(spec))
    print(f"  {NAMES[library]}, {threads} threads, 1/{share}: {result['fps']:,.0f} frames/s", file=sys.stderr)
    return result["fps"], seconds


def run_own(case: str, settings: dict[str, Any], cache: str | None = None) -> tuple[float, float]:
    summary, seconds = run_lab(FILE, case, "train", settings, cache)
    session = summary["sessions"][0]
    fps = session["frames"] / session["train_seconds"]
    print(f"  lab, {settings}: {fps:,.0f} frames/s", file=sys.stderr)
    return fps, seconds


def fastest_peer(spec: dict[str, Any], peers: list[Peer]) -> tuple[Peer, float]:
    """By a short run of each. Returns its pace too."""
    paces = {peer: run_peer(*peer, spec, 4)[0] for peer in peers}
    return max(paces.items(), key=lambda entry: entry[1])


def measure_long(case: str, threads: list[int]) -> dict[str, str]:
    spec = run_lab(FILE, case, "check", BASE)[0]["spec"]
    peer, fps = fastest_peer(spec, [("sb3", count) for count in threads])
    frames = int(round(120 * fps, -3))
    theirs = run_peer(*peer, spec | {"env": spec["env"] | {"max_frame": frames}})[1]
    with tempfile.TemporaryDirectory() as cache:
        own = run_own(case, {"meta.seed": 0, "env.max_frame": frames, "meta.compile": "auto"}, cache)[1]
    cells = f"`{case}`", f"{frames:,}", f"{own:.0f} s", f"{theirs:.0f} s", f"**{theirs / own:.1f}×**"
    return dict(zip(("Case", "Frames", "Lab", "SB3", "Ratio"), cells, strict=True))


def measure(case: str, repeats: int, libraries: list[str], threads: list[int]) -> dict[str, str]:
    print(case, file=sys.stderr)
    spec = run_lab(FILE, case, "check", BASE)[0]["spec"]
    peers = list(product(["sb3"] if spec["agent"]["net"]["type"] == "ConvNet" else libraries, threads))
    library, count = fastest_peer(spec, peers)[0] if len(peers) > 1 else peers[0]
    pairs = [
        (run_own(case, BASE | {"meta.seed": seed})[0], run_peer(library, count, spec | {"meta": {"seed": seed}})[0])
        for seed in range(repeats)
    ]
    own, theirs = map(median, zip(*pairs, strict=True))
    return {
        "Case": f"`{case}`",
        "Precision": spec["agent"]["net"]["precision"],
        "Lab": f"{own:,.0f}",
        "Peer": f"{theirs:,.0f} ({NAMES[library]}, {count} thread{'s' * (count > 1)})",
        "Ratio": f"**{own / theirs:.1f}×**",
    }


def main() -> None:
    cases = list(json.loads((ROOT / FILE).read_text()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--peer", choices=NAMES, help="by default the faster, by a short run of each")
    parser.add_argument("--peer-threads", type=int, help="by default the faster of 1 and 2")
    arguments = parser.parse_args()
    libraries = [arguments.peer] if arguments.peer else list(NAMES)
    threads = [arguments.peer_threads] if arguments.peer_threads else [1, 2]
    if arguments.long:
        print_table([measure_long(case, threads) for case in arguments.cases or cases[:3]])
    else:
        print_table([measure(case, arguments.repeats, libraries, threads) for case in arguments.cases or cases])


if __name__ == "__main__":
    main()
