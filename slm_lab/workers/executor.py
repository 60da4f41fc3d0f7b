"""Where tasks run: here, in local processes, or on a Ray cluster."""

from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from slm_lab.workers.process import Worker

Answer = tuple[int, Any]  # a slot, and what its call returned or raised


class Executor:
    """`size` slots, each with a long-lived object from `factory`. A slot takes one call at a time.

    The object has a `close` method. If its process is lost, the answer is a WorkerLostError, and the slot's next call
    goes to a new object.
    """

    shares_disk = True
    loses_workers = False  # whether a lost worker is routine, and says nothing about its task

    def __init__(self, factory: Callable[[], Any], size: int) -> None:
        self.factory, self.size = factory, size

    def ready(self) -> set[int]:
        """The slots that have somewhere to run. A call to any other waits until it has, which may be never."""
        return set(range(self.size))

    def submit(self, slot: int, method: str, *arguments: Any) -> None:
        raise NotImplementedError

    def answers(self, timeout: float) -> list[Answer]:
        """Those that have come, after waiting this long at most for the first."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class InProcess(Executor):
    """One slot, in this process."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        super().__init__(factory, 1)
        self._served = factory()

    def submit(self, slot: int, method: str, *arguments: Any) -> None:
        self._call = getattr(self._served, method), arguments

    def answers(self, timeout: float) -> list[Answer]:
        method, arguments = self._call
        return [(0, method(*arguments))]

    def close(self) -> None:
        self._served.close()


class Processes(Executor):
    """A child process for each slot, started when the slot is first used."""

    def __init__(self, factory: Callable[[], Any], size: int) -> None:
        super().__init__(factory, size)
        self._workers: dict[int, Worker] = {}

    def submit(self, slot: int, method: str, *arguments: Any) -> None:
        if slot not in self._workers:
            self._workers[slot] = Worker(f"worker {slot}", self.factory)
        self._workers[slot].send(method, *arguments)

    def answers(self, timeout: float) -> list[Answer]:
        if unstarted := [slot for slot, worker in self._workers.items() if worker.awaited and not worker.has_started]:
            return list(map(self._answer, unstarted))
        slots = {worker.connection: slot for slot, worker in self._workers.items() if worker.awaited}
        return [self._answer(slots[connection]) for connection in wait(list(slots), timeout)]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.hang_up()  # so that they all wind up at once
        for worker in self._workers.values():
            worker.close(patience=0 if worker.awaited else 2)

    def _answer(self, slot: int) -> Answer:
        try:
            return slot, self._workers[slot].receive()
        except Exception as error:
            self._workers.pop(slot).close()
            return slot, error
