"""Evaluations that standard XNES needs, against the cmaes package's, and the optimisers' time at 3,000 parameters.

python benchmarks/nes.py [--part evaluations|time]

Both sides start from the same point with a deviation of 1, and stop at a cost under 1e-10. Times are for one thread.
"""

import argparse
import importlib.util
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lab import print_table
from speed import peers_python

from slm_lab.agent.evolution.nes.search import Search
from slm_lab.agent.evolution.nes.settings import NESSettings

SIZE, SEEDS, TARGET, BUDGET = 10, 10, 1e-10, 50_000
LARGE, GENERATIONS = 3000, 12
PAPER = {"variant": "paper", "rescale_popsize": 1.5, "rescale_lrate": 0.5}

Cost = Callable[[np.ndarray], np.ndarray]  # from [candidate, parameter] to [candidate]
PROBLEMS: dict[str, tuple[Cost, float]] = {  # with the start of every parameter
    "sphere": (lambda x: (x**2).sum(1), 3.0),
    "ellipsoid": (lambda x: (np.logspace(0, 6, SIZE) * x**2).sum(1), 3.0),
    "Rosenbrock": (lambda x: (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1), 0.0),
}


def search_of(size: int, seed: int, **keys: Any) -> Search:
    return Search(NESSettings(name="NES", **keys), [size], np.random.default_rng(seed))


def ours(cost: Cost, start: float, seed: int) -> Iterator[np.ndarray]:
    search = search_of(SIZE, seed)
    while True:
        yield (costs := cost(start + search.candidates))
        search.tell(-costs)
        search.draw()


def theirs(cost: Cost, start: float, seed: int) -> Iterator[np.ndarray]:
    from cmaes import XNES

    search = XNES(np.full(SIZE, start), 1.0, seed=seed)
    while True:
        candidates = np.array([search.ask() for _ in range(search.population_size)])
        yield (costs := cost(candidates))
        search.tell(list(zip(candidates, costs, strict=True)))


def evaluations(generations: Iterator[np.ndarray]) -> float:
    """Infinite for a run that misses the target."""
    count = 0
    while count < BUDGET:
        count += len(costs := next(generations))
        if costs.min() < TARGET:
            return count
    return math.inf


def compare() -> None:
    if not importlib.util.find_spec("cmaes"):  # it needs only numpy, so it can be borrowed from the peers' venv
        ask = [peers_python(), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        sys.path.append(subprocess.check_output(ask, text=True).strip())
    rows = []
    for name, problem in PROBLEMS.items():
        counts = [[evaluations(side(*problem, seed)) for seed in range(SEEDS)] for side in (ours, theirs)]
        own, peer = map(statistics.median, counts)
        row = {f"{SIZE} parameters": name, "Lab": f"{own:,.0f}", "cmaes": f"{peer:,.0f}", "Ratio": f"{own / peer:.2f}"}
        rows.append(row | {"Seeds that missed": " and ".join(str(side.count(math.inf)) for side in counts)})
    print_table(rows)


def time_generations() -> None:
    rows = []
    for name, keys in {"XNES": {}, "XNES, paper": PAPER, "SNES": {"strategy": "snes"}}.items():
        search, seconds = search_of(LARGE, 0, **keys), []
        for _ in range(GENERATIONS):
            fitness, started = -((search.candidates - 1) ** 2).sum(1), time.perf_counter()
            search.tell(fitness)
            search.draw()
            seconds.append(time.perf_counter() - started)
        row = {f"{LARGE:,} parameters": name, "Candidates": str(search.population)}
        rows.append(row | {"Seconds, median": f"{statistics.median(seconds):.3f}", "Longest": f"{max(seconds):.3f}"})
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=["evaluations", "time"])
    part = parser.parse_args().part
    torch.set_num_threads(1)
    if part != "time":
        compare()
    if part != "evaluations":
        time_generations()
