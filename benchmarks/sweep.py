"""Time every feature, on a small and a ten times larger input, beside a baseline that has none of the lab's code.

python benchmarks/sweep.py [PATTERN] [--cpu] [--compiled]

PATTERN is a regular expression over "<table>: <row>". Everything runs on one core, in environments and with nets that
no shipped spec has. Rows other than the command line's run in this process, after a run to warm up.

env        stepping the bare environment as often, with random actions
products   the matrix products and convolutions of acting and updating, in float32
start      a new interpreter with the imports that the mode cannot avoid
reading    the same files, with pandas for tables
plots      as many one-line plots, as PNG and PDF

Growth is the large input's time over the small one's, so 10 is linear. Memory is the peak above that at the start.
"""

import argparse
import logging
import re
import sys
import tempfile
import time
from pathlib import Path

from lab import ROOT, print_table

sys.path.insert(0, str(ROOT))

import torch
from sweep_bare import Bare
from sweep_meter import Case, Clock, cpu_time, measure
from sweep_modes import ModeCases
from sweep_training import TrainingCases


def row_of(case: Case, clock: Clock, compiled: bool) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        # With more bodies a step has other shapes, and so a build of its own.
        sizes = [case.size, 10 * case.size] if compiled and case.unit in ("bodies", "creatures") else [case.size]
        for size in sizes if case.warms_up else ():
            case.prepare(size, Path(scratch, f"warm {size}")).work()
        small, large = (measure(case.prepare(n, Path(scratch, str(n))), clock) for n in (case.size, 10 * case.size))
    return {
        "Case": case.name,
        "Small input": f"{case.size:,} {case.unit}",
        "Baseline": case.baseline,
        "Seconds": f"{small.seconds:.2f}, {large.seconds:.2f}",
        "Time / baseline": f"{small.seconds / small.baseline:.1f}, **{large.seconds / large.baseline:.1f}**",
        "Growth": f"{large.seconds / small.seconds:.1f}",
        "Peak MB": f"{small.peak / 1e6:,.0f}, {large.peak / 1e6:,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", metavar="PATTERN")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, with children's, as on a busy machine")
    parser.add_argument("--compiled", action="store_true", help="compile the training rows: 20 s each, the first time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("slm_lab").setLevel(logging.ERROR)
    clock = cpu_time if options.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        bare = Bare(clock)
        modes = ModeCases(bare, Path(scratch))
        training = TrainingCases(bare, options.compiled, modes.dataset)
        tables = {
            "Algorithms": training.algorithms(),
            "Nets and memories": training.parts(),
            "Environments": training.environments(),
            "Growth": training.growth(),
            "Python": modes.python(),
            "Command line": modes.command_line(),
        }
        chosen = {
            title: [case for case in cases if re.search(options.pattern, f"{title}: {case.name}", re.IGNORECASE)]
            for title, cases in tables.items()
        }
        if not any(chosen.values()):
            parser.error(f"no row matches {options.pattern}")
        for title, cases in chosen.items():
            if cases:
                print(f"### {title}\n", flush=True)
                print_table([row_of(case, clock, options.compiled) for case in cases])


if __name__ == "__main__":
    main()
