"""Install the last commit into clean venvs, with no extras, and train the demo from another folder.

python benchmarks/installs.py [PYTHON ...] [--source wheel|git] [--torch VERSION | --own-torch]

Each interpreter gets a venv for each source. The demo runs twice in each: with an empty cache, and with no C++ compiler
on the PATH. The venvs are deleted afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lab import ROOT, print_table, timed

SOLVED = 475  # Gymnasium's threshold for CartPole-v1
VERSIONS = "import platform, torch; print(platform.python_version(), torch.__version__)"


def call(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def train_demo(programs: Path, folder: Path, compiler: bool) -> str:
    """Train in a new folder, with nothing of the checkout in sight."""
    folder.mkdir()
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CXX")}
    env |= {"SLM_LAB_CACHE": str(folder / "cache")} | ({} if compiler else {"PATH": str(programs)})
    command = [str(programs / "slm-lab"), "demo.json", "ppo_cartpole", "train", "--json"]
    summary, seconds = timed([*command, "--set", "meta.seed=0", "--set", "meta.compile=true"], cwd=folder, env=env)
    session = summary["sessions"][0]
    if (
        session["score"] < SOLVED
        or len(session["compiled"]) != 2 * compiler
        or not any(folder.glob("data/*/report.html"))
    ):
        sys.exit(f"In {folder.name}, the demo did not learn, compile or report as it should:\n{session}")
    return f"{session['score']:.0f} in {seconds:.0f} s"


def check(python: str, source: str, options: argparse.Namespace) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        scratch, wanted = Path(name), f"git+{ROOT.as_uri()}@{call('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"
        call(python, "-m", "venv", *(["--system-site-packages"] if options.own_torch else []), scratch / "venv")
        programs = scratch / "venv" / "bin"
        if source == "wheel":
            call(programs / "pip", "wheel", "--no-deps", "--wheel-dir", scratch, wanted)
            wanted = str(next(scratch.glob("*.whl")))
        call(
            programs / "pip", "install", "--no-compile", wanted, *([f"torch=={options.torch}"] if options.torch else [])
        )
        row = dict(zip(("Python", "torch"), call(programs / "python", "-c", VERSIONS).split(), strict=True))
        return row | {
            "From": source,
            "Compiled": train_demo(programs, scratch / "with a compiler", compiler=True),
            "No compiler": train_demo(programs, scratch / "with no compiler", compiler=False),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--source", choices=("wheel", "git"), help="only this one")
    torch = parser.add_mutually_exclusive_group()
    torch.add_argument("--torch", metavar="VERSION", help="by default the newest, which is several GB on Linux")
    torch.add_argument("--own-torch", action="store_true", help="see the interpreter's packages, to use its torch")
    options = parser.parse_args()
    sources = [options.source] if options.source else ["wheel", "git"]
    print_table([check(python, source, options) for python in options.pythons for source in sources])


if __name__ == "__main__":
    main()
