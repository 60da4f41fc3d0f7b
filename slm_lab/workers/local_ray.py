"""A Ray node on this machine that listens on loopback alone, and contacts nothing."""

import os
import sys
from typing import Any

from slm_lab.spec.errors import RunError
from slm_lab.workers.process import Worker, WorkerError


class LocalNode:
    """The head of a new cluster, or with `head` a node of that one. `address` is the cluster's.

    It lives under a worker process, so Ctrl-C does not reach it, and it ends when this process does.
    """

    def __init__(self, cpus: int, head: str | None = None, gpus: int = 0) -> None:
        self._keeper = Worker("the local Ray", _Keeper)
        try:
            self._keeper.send("start", cpus, gpus, head)
            self.address: str = self._keeper.receive()
        except BaseException as error:
            self._keeper.close(patience=0)
            if isinstance(error, WorkerError):
                raise RunError(f"Ray could not be started: {str(error).splitlines()[-1]}") from None
            raise

    def close(self) -> None:
        self._keeper.close(patience=10)


class _Keeper:
    def __init__(self) -> None:
        self._node: Any = None

    def start(self, cpus: int, gpus: int, head: str | None) -> str:
        # Ray reads these as it is imported, and so does each process that it starts.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback, and no search for a route out
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        from slm_lab.workers.ray_internals import start_node

        self._node = start_node(cpus, gpus, head)
        return self._node.gcs_address

    def close(self) -> None:
        if self._node:
            self._node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
