"""Reading one spec from a spec file."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slm_lab.spec.errors import SpecError, show, suggest, under
from slm_lab.spec.syntax import check_depth, parse_text
from slm_lab.spec.yaml_syntax import parse_yaml

MAX_FILE_BYTES = 1_000_000
SUFFIXES = (".json", ".yaml", ".yml")


class _Block(dict[str, Any]):
    """An object that remembers its repeated keys, so that they fail one spec and not the whole file."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        pairs = list(pairs)
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def shipped_folder() -> Path:
    """Where the shipped specs are: inside an installed package, or at the top of a checkout."""
    packaged = Path(__file__).with_name("shipped")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "spec"


def find_spec_file(file: str | Path) -> Path:
    """The file at this path, or failing that the shipped file of this name."""
    path = Path(file).expanduser()
    if path.is_file():
        return path
    shipped = {candidate.name: candidate for candidate in shipped_folder().glob("*.json")}
    if path.parent in (Path(), Path("spec")) and path.name in shipped:
        return shipped[path.name]
    beside = (str(candidate) for candidate in path.parent.glob("*") if candidate.suffix.lower() in SUFFIXES)
    raise SpecError(f"no such spec file. {suggest(str(path), [*beside, *shipped])}")


def read_spec_file(file: str | Path, recorded: bool = False) -> _Block:
    """All the specs of a file by name, unchecked. One that a run has `recorded` may be of any size."""
    path = find_spec_file(file)
    if path.stat().st_size > MAX_FILE_BYTES and not recorded:
        raise SpecError(f"the file is over the limit of {MAX_FILE_BYTES:,} bytes")
    is_yaml = path.suffix.lower() in SUFFIXES[1:]
    try:
        specs = (parse_yaml if is_yaml else parse_text)(path.read_text(json.detect_encoding(path.read_bytes())), _Block)
    except UnicodeError:
        raise SpecError("the file is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise SpecError(f"cannot read the file: {error.strerror}") from None
    if not isinstance(specs, _Block) or (isinstance(specs.get("env"), dict | list) and "agent" in specs):
        raise SpecError('a spec file maps names to specs: {"my_spec": {"agent": ..., "env": ...}}')
    for name in [name for name in specs if is_yaml and name.startswith("_")]:  # these only hold anchors
        del specs[name]
    return specs


def pick_spec(specs: _Block, name: str) -> dict[str, Any]:
    """The named spec of a file, as plain dicts and lists."""
    if name not in specs:  # an accent is one character or two, depending on where it was typed
        composed = {unicodedata.normalize("NFC", candidate): candidate for candidate in specs}
        name = composed.get(unicodedata.normalize("NFC", name), name)
    if name not in specs:
        raise SpecError(f"no spec named {show(name)}. {suggest(name, specs)}")
    if name in specs.repeated:
        raise SpecError(f"the file has more than one spec named {show(name)}")
    if not isinstance(specs[name], dict):
        raise SpecError(f"a spec should be an object, got {show(specs[name])}")
    check_depth(specs[name])
    return _plain(specs[name])


def _plain(value: Any) -> Any:
    if not isinstance(value, _Block | list):
        return value
    if isinstance(value, _Block) and value.repeated:
        raise SpecError("this key is given more than once. Keep one.", value.repeated[0])
    plain: Any = dict(value) if isinstance(value, _Block) else list(value)
    for key in value if isinstance(value, _Block) else range(len(value)):
        with under(key):
            plain[key] = _plain(plain[key])
    return plain
