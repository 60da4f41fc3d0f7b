"""Check every spec in a folder of SLM Lab 4 and 5 spec files, and train it until it has updated.

python benchmarks/real_specs.py FOLDER [--frames 2000]

A retired environment id is replaced as the refusal advises. Only the budget, the warm-up, the number of seeds and
the evaluation are cut down.
"""

import argparse
import logging
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import slm_lab
from slm_lab.spec.files import SUFFIXES, read_spec_file

SHORT = {"meta.max_session": 1, "meta.eval_frequency": None, "meta.eval_episodes": 1, "meta.eval_max_t": 20}


def attempt(file: Path, name: str, blocks: dict[str, Any], frames: int, changes: dict[str, Any]) -> str:
    text = str(blocks)
    variables = {"max_frame": frames} if "${max_frame}" in text else {}
    if "${env}" in text and "spec_params" not in blocks:
        variables["env"] = "ALE/Pong-v5" if "Conv" in text else "Hopper-v5"
    try:
        spec = slm_lab.load_spec(file, name, changes, variables)
        slm_lab.Session(spec).close()
    except slm_lab.SpecError as error:
        if advice := re.search(r"--set (env\.(?:\d+\.)?name)=(\S+)", str(error)):
            return attempt(file, name, blocks, frames, changes | {advice[1]: advice[2]})
        return f"refused: {error.problems[0][1].split('. ')[0]}"
    algorithm, cut = spec.agent[0].algorithm, dict(SHORT)
    rollout = getattr(algorithm, "horizon", 0) * spec.env[0].num_envs * (not spec.agent[0].episodic)
    cut |= {f"env.{e}.max_frame": max(frames, rollout) for e in range(len(spec.env))}
    if hasattr(algorithm, "training_start_step"):
        cut["agent.algorithm.training_start_step"] = frames - 64
    with tempfile.TemporaryDirectory() as out:
        entry = slm_lab.Session(slm_lab.load_spec(file, name, changes | cut, variables), out).run()["sessions"][0]
    return "trained" if entry["updates"] or not spec.agent[0].net else "ran, but no batch was complete"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, default=2000)
    parser.add_argument("--files", default="**/*", help="a pattern, such as **/*.yaml")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    logging.getLogger("slm_lab").setLevel(logging.ERROR)
    changes = {"meta.seed": 0, "meta.threads": arguments.threads, "meta.workers": arguments.threads}
    outcomes: Counter[str] = Counter()
    for file in sorted(file for file in arguments.folder.glob(arguments.files) if file.suffix in SUFFIXES):
        for name, blocks in read_spec_file(file).items():
            try:
                outcome = attempt(file, name, blocks, arguments.frames, changes)
            except Exception as error:
                outcome = f"FAILED: {error!r}"
            outcomes[outcome] += 1
            print(f"{file.relative_to(arguments.folder)} {name}: {outcome}", flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")


if __name__ == "__main__":
    main()
