"""Memory that workers share."""

import os
import tempfile
from typing import IO


def shared_file() -> IO[bytes]:
    """An empty file to map. It has no name, so nothing can be left behind, and where it can it needs no disk."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("slm_lab"), "r+b")
    return tempfile.TemporaryFile()
