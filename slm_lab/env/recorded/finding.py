"""From a name in a spec to the recordings that it means."""

import os
from collections.abc import Sequence
from pathlib import Path

from slm_lab.env.recorded.minari import MinariRecording
from slm_lab.env.recorded.recording import Recording
from slm_lab.spec.errors import SpecError

_MINARI_FILES = ("metadata.json", "main_data.hdf5")


def find_recordings(names: Sequence[str]) -> list[Recording]:
    """Each name is a .demo file, a folder with any recordings under it, or the id of a local Minari dataset."""
    found = {path.resolve(): path for name in names for path in _paths(name)}
    recordings = [MinariRecording(path) if path.is_dir() else _demo(path) for path in found.values()]
    if not any(recording.steps for recording in recordings):
        raise SpecError(f"there is no step in {', '.join(names)}")
    return recordings


def _paths(name: str) -> list[Path]:
    given = Path(name).expanduser()
    by_id = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser() / name
    root = given if given.exists() else by_id
    if root.is_file():
        return [root]
    paths, seen = [], set[Path]()
    for folder, inner, files in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.resolve() in seen:  # a link has led back
            inner.clear()
            continue
        seen.add(here.resolve())
        paths += [here] if any((here / "data" / name).is_file() for name in _MINARI_FILES) else []
        paths += [here / file for file in files if file.lower().endswith(".demo")]
    if not paths:
        raise SpecError(f"there is no Minari dataset or .demo file {'in' if given.exists() else 'at'} {given}")
    return sorted(paths)


def _demo(path: Path) -> Recording:
    from slm_lab.env.unity import compat

    if path.suffix.lower() != ".demo":
        raise SpecError(f"{path} is no .demo file. For a Minari dataset, name its folder.")
    if not compat.is_installed():
        raise SpecError(f'{path.name} needs an extra: pip install ".[unity]"')
    from slm_lab.env.unity.demo import DemoRecording

    return DemoRecording(path)
