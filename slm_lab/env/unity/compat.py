"""Loading `mlagents_envs` 0.28.0 on today's Python and protobuf.

Its generated message modules are too old for protobuf 4 and later, and it imports `distutils`, which Python 3.12
dropped. No installed file is changed.
"""

import ast
import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_MESSAGES = "mlagents_envs.communicator_objects"


class _StrictVersion:
    """All that `mlagents_envs` uses of `distutils.version.StrictVersion`."""

    def __init__(self, text: str) -> None:
        self.version = tuple(int(part) if part.isdecimal() else -1 for part in text.split("."))


def is_installed() -> bool:
    return importlib.util.find_spec("mlagents_envs") is not None


def load() -> None:
    """Import `mlagents_envs.environment`. This must be the first import of it in each process."""
    if "mlagents_envs.environment" in sys.modules:
        return
    from google.protobuf.descriptor_pool import DescriptorPool

    package, pool = importlib.import_module(_MESSAGES), DescriptorPool()
    for path in Path(package.__path__[0]).glob("*_pb2.py"):
        _rebuild(package, path.stem, pool)

    version = ModuleType("distutils.version")
    vars(version)["StrictVersion"] = _StrictVersion
    present = sys.modules.setdefault(version.__name__, version)
    try:
        environment = importlib.import_module("mlagents_envs.environment")
    finally:
        if present is version:
            del sys.modules[version.__name__]
    environment.logger.handlers.clear()  # it prints to standard output, which may be a JSON document
    environment.logger.setLevel(logging.WARNING)


def _rebuild(package: ModuleType, name: str, pool: Any) -> None:
    """Make a message module afresh from the schema in its source, after the modules that it depends on."""
    from google.protobuf.descriptor_pb2 import FileDescriptorProto
    from google.protobuf.internal.builder import BuildTopDescriptorsAndMessages

    module = ModuleType(f"{_MESSAGES}.{name}")
    if module.__name__ in sys.modules:
        return
    nodes = ast.walk(ast.parse(Path(package.__path__[0], f"{name}.py").read_bytes()))
    call: Any = next(node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "serialized_pb")
    schema = call.args[0].value.encode("latin1")
    for dependency in FileDescriptorProto.FromString(schema).dependency:
        _rebuild(package, f"{Path(dependency).stem}_pb2", pool)
    descriptor = vars(module)["DESCRIPTOR"] = pool.AddSerializedFile(schema)
    BuildTopDescriptorsAndMessages(descriptor, module.__name__, vars(module))
    sys.modules[module.__name__] = module
    setattr(package, name, module)
