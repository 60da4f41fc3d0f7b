"""A player's process: finding it, starting it, reading its log, and making sure that it ends."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from slm_lab.spec.errors import SpecError, show

LOG_LINES, _LOG_BYTES = 20, 4000
_SUFFIXES = ("", ".x86_64", ".x86", ".exe", ".app")
# The guard waits for its standard input to close, which happens however the lab ends. It leads the player's process
# group, so it takes the player's own children too. Windows has no such groups, and there it reads the player's id.
_GUARD = """
import os, shutil, sys
player = sys.stdin.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)
os.killpg(0, 9) if os.name == "posix" else os.kill(int(player), 9)
"""


def find_player(name: str) -> Path:
    """The executable that a spec's `env.name` means. As with Unity's own trainer, the extension may be left out."""
    given = Path(name).expanduser().absolute()
    for path in (Path(f"{given}{suffix}") for suffix in _SUFFIXES):
        for file in sorted(path.glob("Contents/MacOS/*")) or [path]:
            if file.is_file():
                if not os.access(file, os.X_OK):
                    raise SpecError(f"the player is not executable. Run: chmod +x {shlex.quote(str(file))}", "name")
                return file
    problem = "is a folder. Name the executable in it" if given.is_dir() else "does not exist"
    raise SpecError(f"there is no Unity player at {show(name)}: {given} {problem}.", "name")


class PlayerProcess:
    """Runs a player in a process group of its own, so that Ctrl-C reaches only the lab, which stops in good order."""

    def __init__(self, executable: Path, arguments: Sequence[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="slm-lab-unity-"))
        self._output, self._log = self._folder / "output.log", self._folder / "Player.log"
        lowered = [argument.lower() for argument in arguments[:-1]]
        if "-logfile" in lowered:
            self._log = Path(arguments[lowered.index("-logfile") + 1])
        else:
            arguments = ["-logFile", str(self._log), *arguments]
        posix = os.name == "posix"
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0 if posix else None,
        )
        try:
            with self._output.open("wb") as output:
                self._process = subprocess.Popen(
                    [executable, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._guard.pid if posix else None,
                )
        except OSError as error:
            self._guard.communicate()
            raise SpecError(
                f"{executable} cannot be run: {error.strerror}. Was it built for this system?", "name"
            ) from None
        assert self._guard.stdin
        os.write(self._guard.stdin.fileno(), str(self._process.pid).encode())

    def ending(self) -> str | None:
        """How the player ended, in words, if it has."""
        status = self._process.poll()
        if status is None:
            return None
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def log_tail(self) -> str:
        """The last lines of the player's log, then those of what it printed."""
        lines = [line for path in (self._log, self._output) for line in _last_lines(path)]
        return "\n  ".join(["The end of its log:", *lines]) if lines else "Its log is empty."

    def close(self, patience: float) -> None:
        """Give the player some seconds to exit, then kill whatever is left of it."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
        finally:
            self._process.kill()
            self._guard.communicate()
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


def _last_lines(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LOG_BYTES, 0))
        return [line for line in file.read(_LOG_BYTES).decode(errors="replace").splitlines() if line][-LOG_LINES:]
