"""What a run leaves at the top of its folder: the spec, the summary, the curves and their plot."""

import logging
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from slm_lab.experiment.spec import Spec
from slm_lab.storage.run_folder import FORMAT, RunFolder, write_atomically

log = logging.getLogger(__name__)


class Record:
    """Claims a run folder, and keeps its summary current."""

    def __init__(self, spec: Spec, out: str | Path | None, mode: str) -> None:
        self.spec = spec
        self.folder = RunFolder(out, spec.name, spec.to_json())
        self.path = self.folder.path
        self.graph = self.path / "graph" / "learning_curve.png"
        self.summary: dict[str, Any] = {"format": FORMAT, "status": "running", "name": spec.name, "mode": mode}
        self.summary |= {"run": str(self.path), "sessions": [], "versions": _versions(), "git_commit": _git_commit()}
        self.folder.write_summary(self.summary)

    def update(self, entry: dict[str, Any]) -> None:
        """Add or replace one session's entry."""
        self.summary["sessions"][entry["session"] : entry["session"] + 1] = [entry]
        self.folder.write_summary(self.summary)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However the work inside ends, record how."""
        try:
            yield
            self.summary["status"] = "finished"
        except KeyboardInterrupt:
            self.summary["status"] = "interrupted"
            raise
        except BaseException as error:
            self.summary |= {"status": "failed", "error": str(error)}
            raise
        finally:
            self.folder.write_summary(self.summary)
            try:
                self._write_curves()
            except Exception:  # the results are safe, and a picture must not cast doubt on them
                log.warning("The learning curve could not be drawn.", exc_info=True)

    def _write_curves(self) -> None:
        import pandas as pd

        from slm_lab.analysis.plots import plot_learning_curve

        def read(table: str) -> pd.DataFrame:
            parts = []
            for entry in self.summary["sessions"]:
                rows = pd.read_csv(self.folder.session_path(0, entry["session"]) / f"{table}.csv")
                parts.append(rows.assign(**{key: entry[key] for key in ("trial", "session", "seed")}))
            return pd.concat(parts)

        if not self.summary["sessions"]:
            return
        evaluation = read("eval")
        tidy = evaluation[["trial", "session", "seed", "a", "e", "b", "frame", "episodes", "total_reward"]]
        write_atomically(self.path / "curves.csv", tidy.to_csv(index=False, lineterminator="\n").encode())
        spec = self.spec
        panels = {(a, e): f"{spec.agent[a].name} in {spec.env[e].name}" for a, e, _ in spec.bodies()}
        plot_learning_curve(self.graph, spec.name, panels, read("train"), evaluation)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("slm-lab", "torch", "numpy", "gymnasium", "mujoco", "Box2D"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _git_commit() -> str | None:
    """That of the lab's checkout, or for an installed lab that of the current folder."""
    checkout = Path(__file__).parents[2]
    with suppress(OSError):
        folder = checkout if (checkout / ".git").exists() else Path.cwd()
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=False)
        return found.stdout.strip() if found.returncode == 0 else None
    return None
