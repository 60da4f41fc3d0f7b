"""The gRPC server that a player calls. It takes the place of the communicator of `mlagents_envs`.

That one listens on every interface, refuses messages over 4 MiB, and waits for ever if a player dies in the middle
of the handshake.
"""

import contextlib
import math
import queue
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import add_UnityToExternalProtoServicer_to_server

from slm_lab.spec.errors import RunError

HOST = "127.0.0.1"
_GO_ON, _STOP = 200, 400
_POLL_SECONDS = 0.05


class PlayerLost(RunError):
    """The player is of no more use. The message says what it did, as the rest of a sentence."""


class Server:
    """Each call from the player carries its output, and is held until the lab has the next input for it.

    Port 0 takes any free port. While the server waits, it asks `ending` whether the player has ended, and how.
    """

    def __init__(self, port: int, timeout: float | None, ending: Callable[[], str | None]) -> None:
        self._timeout, self._ending = timeout or math.inf, ending
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # With SO_REUSEPORT, which is gRPC's default, two servers could share a port and take each other's players.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)]
        self._server = grpc.server(ThreadPoolExecutor(1), options=options)
        add_UnityToExternalProtoServicer_to_server(self, self._server)
        try:
            if port:
                socket.create_server((HOST, port)).close()  # gRPC would hide the reason, and print a page
            self.port: int = self._server.add_insecure_port(f"{HOST}:{port}")
        except (OSError, RuntimeError) as error:
            raise RunError(f"cannot listen on port {port}: {error}. Is another run using it?") from None
        self._server.start()

    def Exchange(self, request: Any, context: Any) -> Any:
        """The one method of the service. It runs in the server's thread."""
        self._calls.put(request)
        while context.is_active():  # Python waits for this thread at exit, so it must notice a player that has gone
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=_POLL_SECONDS)
        return UnityMessageProto(header={"status": _STOP})

    def send(self, inputs: Any) -> None:
        self._answers.put(UnityMessageProto(header={"status": _GO_ON}, unity_input=inputs))

    def receive(self, when: str) -> Any:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                call = self._calls.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if ending := self._ending():
                    raise PlayerLost(f"{ending} {when}") from None
                if time.monotonic() > deadline:
                    raise PlayerLost(f"was silent for {self._timeout:g} s (env.timeout) {when}") from None
                continue
            if call.header.status != _GO_ON:
                raise PlayerLost(f"quit {when}")
            return call.unity_output

    def close(self) -> None:
        """Tell the player to quit, and stop listening."""
        self._answers.put(UnityMessageProto(header={"status": _STOP}))
        self._server.stop(grace=0.5).wait()
