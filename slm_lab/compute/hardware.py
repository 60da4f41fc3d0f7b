"""What this machine can do."""

import os
import platform
import shutil
import sys
from pathlib import Path

import psutil
import torch


def has_cpp_compiler() -> bool:
    """Whether the compiler that torch would call is there."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", usual)) is not None


def cpu_features() -> str:
    """The processor's instruction sets where the system lists them, or else its name."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())


def has_fast_bfloat16(device: torch.device | None = None) -> bool:
    """Of a GPU, or by default of the processor."""
    if device and device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool({"avx512_bf16", "amx_bf16"} & set(cpu_features().split()))


def cuda_devices() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def cuda_device() -> torch.device | None:
    """The one that this process uses."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def take_gpu_in_turn(turn: int) -> None:
    """Spread processes over the GPUs that they can see."""
    if (count := len(cuda_devices())) > 1:
        torch.cuda.set_device(turn % count)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def gpu_memory(device: torch.device) -> tuple[int, int]:
    """The bytes that are free on a device, and all that it has."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    memory = psutil.virtual_memory()
    return memory.available, memory.total
