"""Offline learning's scores, and the provider's speed. Run the last part on an idle machine.

python benchmarks/episodes.py [offline] [demos] [provider] [--demos FOLDER]
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from lab import print_table

import slm_lab
from slm_lab.workers.process import usable_cores

GAME, SIDES, BATCH = "ALE/SpaceInvaders-v5", (256, 256), 2000
SEEDS = 3


def final_return(name: str, dataset: Path, out: Path, seed: int, **agent: Any) -> float:
    settings = {"meta.seed": seed, "meta.eval_frequency": None} | {f"agent.{key}": own for key, own in agent.items()}
    spec = slm_lab.load_spec("dataset.json", name, settings, {"dataset": str(dataset)})
    return slm_lab.Session(spec, out).run()["sessions"][0]["bodies"][0]["eval_return"]


def offline_rows(folder: Path) -> list[dict[str, str]]:
    from slm_lab.experiment.runs.extraction import extract

    def record(file: str, name: str, out: Path, episodes: int, trained: bool = True) -> str:
        spec = slm_lab.load_spec(file, name, {"meta.seed": 0, "meta.eval_frequency": None, "meta.workers": 1})
        if trained:
            slm_lab.Session(spec, folder / name).run()
        result = extract(spec, folder / name if trained else None, out, episodes, None, 0)
        return (
            f"{episodes} episodes of {spec.agent[0].name if trained else 'random play'} ({result['mean_return']:,.0f})"
        )

    cartpole, pendulum = folder / "cartpole", folder / "pendulum"
    expert = record("demo.json", "ppo_cartpole", cartpole, 50)
    parts = [record("classic.json", "ppo_pendulum", pendulum / str(own), 50, own) for own in (True, False)]
    cases = [
        ("`bc_cartpole`", "bc_cartpole", cartpole, expert, {}),
        ("`iql_pendulum`", "iql_pendulum", pendulum, " and ".join(parts), {}),
        (
            "The same with BehaviorCloning",
            "iql_pendulum",
            pendulum,
            "the same",
            {"algorithm": {"name": "BehaviorCloning"}},
        ),
    ]
    rows = []
    for index, (title, name, dataset, data, agent) in enumerate(cases):
        scores = [final_return(name, dataset, folder / f"{index}_{seed}", seed, **agent) for seed in range(SEEDS)]
        rows.append(
            {"Spec": title, "Data (its mean return)": data, "Each seed": "; ".join(f"{own:,.0f}" for own in scores)}
        )
    return rows


def demo_row(path: Path) -> dict[str, str]:
    """Clone the first four fifths of a recording's steps, and predict the rest."""
    agent = {"algorithm": {"name": "BehaviorCloning"}, "memory": {"batch_size": 32}, "net": {"precision": "float32"}}
    env = {"kind": "dataset", "name": str(path), "max_frame": 300}
    session = slm_lab.Session(slm_lab.Spec.parse({"agent": agent, "env": env, "meta": {"seed": 0, "compile": False}}))
    session.begin()
    learner: Any = session.algorithms[0]
    memory = learner.memory
    count, fitted = len(memory), len(memory) * 4 // 5
    steps = memory.read(np.arange(count))
    memory.added = fitted
    with session.computing():
        for _ in range(env["max_frame"]):
            session.loop.tick()
    held_out = {name: column[fitted:] for name, column in steps.items()}
    predicted, known = (
        learner.infer(lambda batch: learner.act(batch, None)["action"], held_out),
        steps["action"][:fitted],
    )
    if learner.context.actions.continuous:
        measure, errors = (
            "mean squared error",
            [((own - held_out["action"]) ** 2).mean() for own in (predicted, known.mean(0))],
        )
    else:
        usual = [np.bincount(branch).argmax() for branch in known.T]
        measure, errors = "share of wrong choices", [(own != held_out["action"]).mean() for own in (predicted, usual)]
    cells = {"Cloning": f"{errors[0]:.3f}", "Best constant": f"{errors[1]:.3f}"}
    return {"Recording": path.stem, "Held-out steps": f"{count - fitted}", "Measure": measure, **cells}


ENV: list[gymnasium.Env] = []  # a pool worker's own


def play(seed: int, padded: bool = True) -> np.ndarray | None:
    """A batch as a plain script would make it, or without `padded` only the emulator's work."""
    if not ENV:
        import ale_py  # noqa: F401

        ENV.append(gymnasium.make(GAME))
        ENV[0].reset(seed=seed)
    env, frames = ENV[0], np.zeros((BATCH if padded else 0, *SIDES, 3), np.uint8)
    for index, action in enumerate(np.random.default_rng(seed).integers(6, size=BATCH)):
        frame, _, terminated, truncated, _ = env.step(action)
        if padded:
            frames[index, 23:233, 48:208] = frame
        if terminated or truncated:
            env.reset()
    return frames if padded else None


def emulate(seed: int) -> None:
    play(seed, padded=False)


def frames_a_second(batches: Any, cores: int) -> float:
    """After a start in which every worker and buffer has been used."""
    for _ in islice(batches, 3 * cores):
        pass
    started, count = time.perf_counter(), 3 * cores
    for _ in islice(batches, count):
        pass
    return count * BATCH / (time.perf_counter() - started)


def provider_row() -> dict[str, str]:
    cores, speeds = usable_cores(), {"Provider": [], "Bare emulators": [], "Pool": []}  # type: ignore[var-annotated]
    for _ in range(3):
        extractor = slm_lab.Extractor({"name": GAME, "preprocess": "none"}, seed=0, pad=SIDES)
        with extractor, extractor.provider(BATCH) as provider:
            speeds["Provider"].append(frames_a_second(provider, cores))
        for title, work in (("Bare emulators", emulate), ("Pool", play)):
            with multiprocessing.get_context("spawn").Pool(cores) as pool:
                speeds[title].append(frames_a_second(pool.imap(work, range(6 * cores)), cores))
        print(speeds, file=sys.stderr)
    own, bare, pooled = map(statistics.median, speeds.values())
    cells = {
        "Bare emulators": f"{bare:,.0f} (**{own / bare:.0%}**)",
        "Pool, pickled": f"{pooled:,.0f} (**{own / pooled:.1f}×**)",
    }
    return {"Provider": f"{own:,.0f}", **cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["offline", "provider"])
    parser.add_argument("--demos", type=Path, help="a folder of Unity's .demo files")
    arguments = parser.parse_args()
    if "offline" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            print_table(offline_rows(Path(folder)))
    if "demos" in arguments.parts:
        print_table([demo_row(path) for path in sorted(arguments.demos.glob("*.demo"))])
    if "provider" in arguments.parts:
        print_table([provider_row()])


if __name__ == "__main__":
    main()
