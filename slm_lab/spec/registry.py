"""Components by name: the lab's own, or `package.module:Class` for the user's."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from slm_lab.spec.credentials import named_strings
from slm_lab.spec.errors import SpecError, show, suggest, under
from slm_lab.spec.given import GIVEN, given_objects
from slm_lab.spec.settings import Settings

Component = TypeVar("Component")


class UserImportError(Exception):
    """The user's module raised while it was imported. The cause has its traceback."""


def import_user_module(name: str) -> ModuleType:
    """Import a module that a spec names. The current folder is importable."""
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise SpecError(f"{show(name)} is not a module name. Write package.module, with no path and no .py.")
    if name == GIVEN:
        return ModuleType(GIVEN)
    top = name.partition(".")[0]
    # Only where it is needed, since the current folder may be a run from elsewhere.
    if str(Path.cwd()) not in sys.path and top not in sys.modules and not importlib.util.find_spec(top):
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise SpecError(f"no module {show(name)} is installed or in the current folder") from None
        # A ValueError would otherwise pass for a mistake in the spec, and lose its traceback.
        raise UserImportError(f"importing {name} failed") from error


def import_record_modules(blocks: Any) -> None:
    """Import the modules of the enums and dataclasses that a spec holds, without which they cannot be rebuilt."""
    for path, text in named_strings(blocks):
        if path[-2:] == ("$record", 0):
            with suppress(SpecError):  # the value is refused by its name, where it is needed
                import_user_module(text.partition(":")[0])


def import_object(reference: str) -> Any:
    """The object that `package.module:name` refers to."""
    module_name, _, name = reference.partition(":")
    if reference in given_objects():
        return given_objects()[reference]
    if module_name == GIVEN:
        raise SpecError(
            f"{name} was given as a Python object, which a spec cannot hold. Give it again, as in "
            "slm_lab.open_run(folder, env=...), or name it here as module:name."
        )
    module = import_user_module(module_name)
    if not hasattr(module, name):
        if module_name == "__main__":
            advice = (
                "Define it in this script or notebook first. The command line needs it in a module, as module:Name."
            )
            raise SpecError(f"the running program has no {show(name)}. {advice}")
        local_file, found = Path(f"{module_name}.py"), getattr(module, "__file__", None)
        if local_file.is_file() and not (found and local_file.samefile(found)):
            raise SpecError(f"{local_file} has the name of a module that Python finds first. Rename it.")
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise SpecError(f"module {module_name} has no {show(name)}. {suggest(name, public)}")
    return getattr(module, name)


_import_built_in = cache(import_object)


@dataclass(frozen=True)
class Registry(Generic[Component]):
    """The components of one kind. Each is a class with a `Settings` model, imported when first named."""

    kind: str
    base: type[Component]
    built_in: Mapping[str, str]
    key: str = "name"

    def find(self, name: object) -> type[Component]:
        if not isinstance(name, str):
            raise SpecError(f"should be the name of the {self.kind}, got {show(name)}")
        if name not in self.built_in and ":" not in name:
            module, dot, last = name.rpartition(".")
            advice = f"For your own, write {module}:{last}." if dot else suggest(name, self.built_in)
            raise SpecError(f"unknown {self.kind} {show(name)}. {advice}")
        component = _import_built_in(self.built_in[name]) if name in self.built_in else import_object(name)
        if not (isinstance(component, type) and issubclass(component, self.base)):
            raise SpecError(f"{name} is not a subclass of slm_lab.{self.base.__name__}")
        return component

    def parse(self, block: Any) -> Any:
        """Validate a block with the settings model of the component that it names."""
        if isinstance(block, Settings):
            return block
        if not isinstance(block, Mapping):
            raise SpecError(f'should be an object such as {{"{self.key}": "..."}}, got {show(block)}')
        if self.key not in block:
            raise SpecError(f"this key is required. Choose from: {', '.join(self.built_in)}.", self.key)
        with under(self.key):
            component: Any = self.find(block[self.key])
        return component.Settings.parse(block)


_LIBRARIES = {"slm_lab", "torch", "numpy", "pydantic", *sys.stdlib_module_names}


def is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES


def is_users(kind: type) -> bool:
    """Whether a class is someone's own, and not the lab's, torch's or Python's."""
    return is_users_module(kind.__module__)


def is_overridden(kind: type, *methods: str) -> bool:
    """Whether a user's class has its own version of any of these methods."""
    return any(is_users(ancestor) and name in vars(ancestor) for ancestor in kind.__mro__ for name in methods)
