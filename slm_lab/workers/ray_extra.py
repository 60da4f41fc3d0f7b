"""The door to Ray, which is an extra."""

from collections.abc import Callable
from typing import Any

from slm_lab.spec.errors import SpecError
from slm_lab.workers.executor import Executor


def ray_cluster(
    factory: Callable[[], Any], most: int, threads: float, address: str | None, gpus: int | None = None
) -> Executor:
    try:
        from slm_lab.workers.cluster import Cluster
    except ImportError:
        raise SpecError('Ray needs an extra: pip install ".[ray]"', "meta", "executor") from None
    return Cluster(factory, most, threads, address, gpus)
