"""Torch's process-wide settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def torch_settings(threads: int, deterministic: bool = False) -> Iterator[None]:
    """Set what shapes torch's results, for a while."""
    before = torch.get_num_threads()
    switched = deterministic and not torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads)
    if switched:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        if switched:
            torch.use_deterministic_algorithms(False)
