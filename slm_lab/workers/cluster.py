"""An executor on a Ray cluster."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import cloudpickle
import ray
from ray.exceptions import OutOfMemoryError, RayError

from slm_lab.spec.errors import RunError, SpecError
from slm_lab.workers.executor import Answer, Executor
from slm_lab.workers.process import WorkerKilledError, sendable, usable_cores
from slm_lab.workers.ray_connection import connected

log = logging.getLogger(__name__)

_STARTS = 3  # that may fail in a row for one slot
_CLOSE_SECONDS, _QUIET_SECONDS = 2.0, 30.0


class Cluster(Executor):
    """An actor for each slot, with `threads` CPUs. A lost one is replaced whenever the cluster has room for it.

    Actors that use a GPU each get a share of one. `gpus` then counts this machine's, which a new local Ray offers.
    """

    shares_disk = False
    loses_workers = True

    def __init__(
        self, factory: Callable[[], Any], most: int, threads: float, address: str | None = None, gpus: int | None = None
    ) -> None:
        self._actors: dict[int, Any] = {}
        self._starting: dict[Any, int] = {}  # the slot of each answer that is awaited from a new actor
        self._calls: dict[Any, int] = {}  # and from a call
        self._failed_starts = Counter[int]()
        self._heard_at = time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(connected(address, max(usable_cores(), int(threads)), gpus or 0))
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            with_gpus = [node for node in nodes if node.get("GPU") and gpus is not None]
            room = sum(int(node.get("CPU", 0) // threads) for node in with_gpus or nodes)
            if not room:
                raise SpecError(f"no node of the Ray cluster has {threads} CPUs", "meta", "threads")
            super().__init__(factory, min(most, room))
            self._kind: Any = ray.remote(num_cpus=threads, num_gpus=_gpu_share(with_gpus, self.size, threads))(_Host)
            stack.callback(self._end_actors)
            for slot in range(self.size):
                self._place(slot)
            self._resources = stack.pop_all()

    def ready(self) -> set[int]:
        return super().ready() - set(self._starting.values())

    def submit(self, slot: int, method: str, *arguments: Any) -> None:
        # As bytes, because the arrays that Ray hands over are read-only.
        self._calls[self._actors[slot].call.remote(method, cloudpickle.dumps(arguments))] = slot

    def answers(self, timeout: float) -> list[Answer]:
        awaited = [*self._starting, *self._calls]
        ray.wait(awaited, timeout=timeout)
        done = ray.wait(awaited, num_returns=len(awaited), timeout=0)[0] if awaited else []
        if done or self.ready():
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > _QUIET_SECONDS:
            log.warning("Waiting for the Ray cluster to have CPUs free.")
            self._heard_at = float("inf")
        answers = [self._answer(call) for call in done if call in self._calls]
        for start in done:
            if start in self._starting:
                self._started(start)
        return answers

    def close(self) -> None:
        self._resources.close()

    def _place(self, slot: int) -> None:
        if slot in self._actors:
            ray.kill(self._actors[slot])
        self._actors[slot] = actor = self._kind.remote(cloudpickle.dumps(self.factory))
        self._starting = {
            start: starting_slot for start, starting_slot in self._starting.items() if starting_slot != slot
        }
        self._starting[actor.build.remote()] = slot

    def _started(self, start: Any) -> None:
        slot = self._starting.pop(start)
        try:
            ray.get(start)
            del self._failed_starts[slot]
        except RayError as error:
            self._failed_starts[slot] += 1
            if self._failed_starts[slot] >= _STARTS:
                raise RunError(f"a Ray worker cannot start. Is the lab installed on every node?\n{error}") from None
            if slot not in self._calls.values():  # or else the call's own answer replaces it
                self._place(slot)

    def _answer(self, call: Any) -> Answer:
        slot = self._calls.pop(call)
        try:
            return slot, cloudpickle.loads(ray.get(call))
        except RayError as error:
            self._place(slot)
            cause = "ran out of memory" if isinstance(error, OutOfMemoryError) else "died, or its node did"
            return slot, WorkerKilledError(f"Ray worker {slot} {cause}")

    def _end_actors(self) -> None:
        if closing := [self._actors[slot].close.remote() for slot in self.ready() & self._actors.keys()]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for actor in self._actors.values():
            ray.kill(actor)


def _gpu_share(nodes: list[dict[str, float]], actors: int, threads: float) -> float:
    """The largest part of a GPU with which all the actors find a place on these nodes."""
    for sharing in range(1, actors + 1):
        if sum(min(node.get("CPU", 0) // threads, node["GPU"] * sharing) for node in nodes) >= actors:
            return 10_000 // sharing / 10_000  # Ray keeps four decimals
    return 0


class _Host:
    """The actor."""

    def __init__(self, factory: bytes) -> None:
        self._factory = factory

    def build(self) -> None:
        self._served = cloudpickle.loads(self._factory)()

    def call(self, method: str, arguments: bytes) -> bytes:
        try:
            return cloudpickle.dumps(getattr(self._served, method)(*cloudpickle.loads(arguments)))
        except Exception as error:
            return cloudpickle.dumps(sendable(error))

    def close(self) -> None:
        self._served.close()
