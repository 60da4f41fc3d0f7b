"""Running the lab's command line from a benchmark."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def timed(command: list[str], **options: Any) -> tuple[dict[str, Any], float]:
    """Run a command that prints JSON on its last lines. Returns that, and the seconds that it took."""
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout[done.stdout.index("{") :]), time.perf_counter() - started


def run_lab(
    file: str,
    name: str,
    mode: str,
    settings: dict[str, Any],
    cache: str | None = None,
    out: Path | None = None,
    cwd: Path = ROOT,
) -> tuple[dict[str, Any], float]:
    """The JSON that a mode prints, and the seconds that the whole process took."""
    overrides = [word for path, value in settings.items() for word in ("--set", f"{path}={json.dumps(value)}")]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, str(ROOT / "run_lab.py"), file, name, mode, "--json", "--out", str(out or scratch)]
        return timed(command + overrides, cwd=cwd, env=os.environ | ({"SLM_LAB_CACHE": cache} if cache else {}))


def train_once(file: str, name: str, settings: dict[str, Any], out: Path, cwd: Path = ROOT) -> dict[str, Any]:
    """The session summary of a run on one core that ends with 100 greedy episodes. A finished run is reused."""
    summary = out / "summary.json"
    if not summary.exists() or json.loads(summary.read_text())["status"] != "finished":
        if summary.exists():
            shutil.rmtree(out)
        one_core = {"meta.final_eval_episodes": 100, "meta.threads": 1, "meta.workers": 1, "meta.compile": True}
        run_lab(file, name, "train", one_core | settings, out=out, cwd=cwd)
    return json.loads(summary.read_text())["sessions"][0]


def peers_python(name: str = "peers") -> str:
    """A venv with what `<name>.txt` lists, set up on first use. `peers` has the lab's torch and environments."""
    listing = ROOT / "benchmarks" / f"{name}.txt"
    venv, wanted = listing.with_name(f".{name}"), listing.read_text()
    python, stamp = str(venv / "bin" / "python"), venv / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", str(venv.resolve())], check=True)
        pins = ["-c", str(ROOT / "constraints.txt")] if name == "peers" else []
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", str(listing), *pins], check=True)
        stamp.write_text(wanted)
    return python


def print_table(rows: list[dict[str, str]]) -> None:
    """As Markdown, for the docs."""
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("| " + " | ".join(cells) + " |")
    print(flush=True)
