"""Keeping a run from elsewhere from running code of its author's choosing.

A spec names classes, functions and programs. Where the user has written the spec, that is what they asked for, and
its recorded copy is signed with a key of theirs. Any other run may name only what is known to be harmless.
"""

import contextlib
import hmac
import os
import re
import secrets
import sys
import sysconfig
from collections.abc import Container, Iterator
from importlib import import_module, metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import platformdirs

from slm_lab.spec.credentials import named_strings, reads_variables
from slm_lab.spec.errors import Key, SpecError, show
from slm_lab.spec.registry import import_user_module
from slm_lab.storage.files import write_atomically

_REFERENCE = re.compile(r"(?P<module>[^\W\d]\w*(\.[^\W\d]\w*)*):(?P<name>.*)", re.S)
_FRAMEWORKS = {"gymnasium", "pettingzoo", "slm-lab", "slm_lab", "ale-py"}
# The classes whose subclasses a spec can name, each as its module and its name.
_PARTS = {
    ("gymnasium.core", "Env"),
    ("gymnasium.vector.vector_env", "VectorEnv"),
    ("pettingzoo.utils.env", "AECEnv"),
    ("pettingzoo.utils.env", "ParallelEnv"),
    ("slm_lab.env.base", "Env"),
    ("slm_lab.env.ecology.own_rules", "WorldRule"),
    ("slm_lab.agent.algorithm.base", "Algorithm"),
    ("slm_lab.agent.memory.base", "Memory"),
    ("slm_lab.agent.net.base", "Net"),
    ("slm_lab.experiment.session.callback", "Callback"),
}
_FOR_UNITY = re.compile(r"unity|slm_lab\.env\.unity\..*")
_NAMING = re.compile(
    rb'"[^"\n]*[^"\s]:[^"\n]*"|unity|arc_file|"(wrappers|callbacks)": (\[\s*[^\]\s]|["{])|"ray_address": "'
    rb'|"trust": true|\$\{'
)
_BUILDING_OTHERS = re.compile(r"(.*[:.])?(GymV2\dEnvironment-v\d|GymV2\dCompatibilityV\d|RecordVideo)")


def write_signed(path: Path, data: bytes) -> None:
    """Write a spec that the user's own run has made. The signature goes first, so a fault cannot part the two."""
    key = _key(create=True) if _names_anything(data) else None
    if key:
        earlier = [_sign(key, path.read_bytes())] if is_signed(path) else []
        write_atomically(_signature_path(path), "\n".join([_sign(key, data), *earlier]).encode())
    write_atomically(path, data)


def is_signed(path: Path) -> bool:
    key = _key(create=False)
    try:
        return bool(key) and _sign(key or b"", path.read_bytes()).encode() in _signature_path(path).read_bytes().split()
    except OSError:
        return False


def require_harmless(blocks: Any, run: Path, chosen: Container[str] = ()) -> None:
    """Refuse a spec, or a saved agent's settings, if using it would run code other than the user has `chosen`."""
    for path, action in _actions(blocks, _outermost_run(run.resolve()), chosen):
        raise SpecError(
            f"{run} was not made by you on this machine, and {'.'.join(map(str, path))} would {action}. If you trust "
            "its author, add --trust, or from Python trust=True."
        )


def _outermost_run(run: Path) -> Path:
    """A run may hold other runs, which came from the same author."""
    return next((folder for folder in reversed(run.parents) if _is_run(folder)), run)


def _is_run(folder: Path) -> bool:
    return (folder / "spec.json").is_file() and (folder / "summary.json").is_file()


def _actions(blocks: Any, run: Path, chosen: Container[str]) -> Iterator[tuple[tuple[Key, ...], str]]:
    if _asks_for_trust(blocks):
        yield ("agent", "init_from"), "mark another run as trusted"
    is_search = isinstance(blocks, dict) and "spec_params" in blocks
    for path, text in named_strings(blocks):
        if text in chosen:
            continue
        keys = ".".join(map(str, path))
        anywhere = path[0] == "spec_params"  # such a value may be filled in under any key
        if is_search and re.search(r".\$\{\w|\$\{\w+\}.", text) and not re.fullmatch(r"ALE/\$\{\w+\}-v5", text):
            yield path, "build a name from variables, which cannot be checked"
        if reads_variables(text):
            yield path, "read one of your environment variables"
        if "arc_file" in keys:
            yield path, f"read the file {text}"
        if "ray_address" in keys:
            yield path, f"send work to the Ray cluster at {text}"
        if (anywhere or "callbacks" in keys) and (text in ("wandb", "mlflow") or ".session.trackers:" in text):
            yield path, f"send results to {text}"
        if (anywhere or "kind" in keys) and _FOR_UNITY.fullmatch(text):
            yield path, "start a Unity player"
        if _BUILDING_OTHERS.fullmatch(text):
            yield path, f"use {text}, whose arguments can name any module or folder"
        if (anywhere or "wrappers" in keys) and ":" not in text:
            text = ":".join(text.rsplit(".", 1))
        if (found := _REFERENCE.fullmatch(text)) and (action := _loading(found["module"], found["name"], run)):
            yield path, action


def _asks_for_trust(value: Any) -> bool:
    if isinstance(value, dict):
        return any((_is_trust_key(key) and item) or _asks_for_trust(item) for key, item in value.items())
    return isinstance(value, list) and any(map(_asks_for_trust, value))


def _is_trust_key(key: str) -> bool:
    return key.partition("__")[0].rpartition(".")[2] == "trust"


def _loading(module: str, name: str, run: Path) -> str:
    """What is unsafe about loading `module:name`, if anything. Nothing is imported until it is known to be safe."""
    origins = _origins(module)
    if any(origin.is_relative_to(run) for origin in origins):
        return f"import {origins[-1]}, from inside the run"
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or "__main__" in module.split(".")[1:]:
        return f"call {show(f'{module}:{name}')}"
    if not origins and module not in sys.modules:
        return ""  # there is no such module
    installed = bool(origins) and (_is_installed(origins[0]) or top == "slm_lab")
    if installed and not _is_for_environments(top):
        return f"import {module}, which is not a package of environments"
    if (
        installed
        and module != top
        and module not in sys.modules
        and re.search(r"(^|\.)(_|scripts?|examples?|tests?)", module)
    ):
        return f"import {module}, which may be a script"
    found = getattr(import_module(module) if installed else import_user_module(module), name, None)
    if found is None or any((kind.__module__, kind.__name__) in _PARTS for kind in getattr(found, "__mro__", ())):
        return ""  # an id that the module registers, or an environment, a wrapper or a part of an agent
    home = str(getattr(found, "__module__", ""))
    is_users = not installed and home.partition(".")[0] not in (*sys.stdlib_module_names, "slm_lab")
    return "" if is_users and not any(map(_is_installed, _origins(home))) else f"call {show(f'{module}:{name}')}"


def _origins(module: str) -> list[Path]:
    """The files and folders that importing a module would read, outermost first."""
    origins: list[Path] = []
    places: Any = [*sys.path, str(Path.cwd())]
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        found = getattr(sys.modules.get(name), "__spec__", None) or _find(name, places, depth)
        if not found:
            break
        places = list(found.submodule_search_locations or ())
        origins += [Path(place).resolve() for place in ([found.origin] if found.has_location else places)]
    return origins


def _find(name: str, places: list[str], depth: int) -> Any:
    """An editable install has a finder of its own. A part is looked for by its last name, which needs no parent."""
    finders = [finder for finder in sys.meta_path if finder is not PathFinder and depth == 1 and name != "__main__"]
    specs = (finder.find_spec(name, None) for finder in finders)
    return PathFinder.find_spec(name.rpartition(".")[2], places) or next(filter(None, specs), None)


def _is_installed(origin: Path) -> bool:
    libraries = (Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
    return bool({"site-packages", "dist-packages"} & set(origin.parts)) or any(map(origin.is_relative_to, libraries))


def _is_for_environments(package: str) -> bool:
    """Whether an installed package is one of the frameworks, or needs one."""
    names = metadata.packages_distributions().get(package, [])
    needs = [need for name in names for need in metadata.requires(name) or () if "extra ==" not in need]
    return bool(_FRAMEWORKS & {package, *(re.split(r"[^\w-]", text)[0].lower() for text in (*names, *needs))})


def _names_anything(data: bytes) -> bool:
    """Most specs name no code, and need no key."""
    return bool(_NAMING.search(data))


def _signature_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.signature")


def _sign(key: bytes, data: bytes) -> str:
    return hmac.new(key, data, "sha256").hexdigest()


def _key(create: bool) -> bytes | None:
    """The user's own. Where their folder cannot be written, there is none."""
    path = platformdirs.user_data_path("slm_lab") / "signing.key"
    with contextlib.suppress(OSError):
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"{secrets.token_hex(8)}.partial")
            try:
                draft.touch(mode=0o600)
                draft.write_bytes(secrets.token_bytes(32))
                os.link(draft, path)  # which fails if another process has made one meanwhile
            except FileExistsError:
                pass
            finally:
                draft.unlink(missing_ok=True)
        return path.read_bytes()
    return None
