"""What this machine can do."""

import os
import platform
import shutil
import sys
from pathlib import Path


def has_cpp_compiler() -> bool:
    """Whether the compiler that torch would call is there."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", usual)) is not None


def cpu_features() -> str:
    """The processor's instruction sets where the system lists them, or else its name."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())


def has_fast_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & set(cpu_features().split()))
