"""Connecting this process to a Ray cluster."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import ray

from slm_lab.spec.errors import SpecError, show
from slm_lab.workers.local_ray import LocalNode
from slm_lab.workers.ray_internals import is_on_a_node, joining_as_told

_CONNECT_SECONDS = 5.0


@contextmanager
def connected(address: str | None, cpus: int, gpus: int = 0) -> Iterator[None]:
    """To `address`, to `$RAY_ADDRESS`, as the process is already, or else to a new local Ray of this size."""
    with ExitStack() as stack:
        if ray.is_initialized():  # and that call has read $RAY_ADDRESS
            if address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
                raise _refusal(f"this process has joined the Ray at {joined} already. Remove this key.")
        else:
            address = address or os.environ.get("RAY_ADDRESS") or "local"
            if address == "local":
                address = stack.enter_context(closing(LocalNode(cpus, gpus=gpus))).address
            elif address != "auto":
                _check_reachable(address)
            stack.callback(ray.shutdown)
            _join(address)
        yield


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    is_client = "://" in address
    try:
        place = urlsplit(address if is_client else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise _refusal(f'Ray\'s address should be HOST:PORT, ray://HOST:PORT or "auto", not {show(address)}') from None
    except OSError as error:
        raise _refusal(f"no Ray answers at {address}: {error.strerror or error}") from None
    if not (is_client or is_on_a_node()):
        raise _refusal(f"this machine is no node of a Ray at {address}. Run: ray start --address {address}")


def _join(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with joining_as_told():
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise _refusal(f"cannot join the Ray at {address}: {' '.join(str(error).split())}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without saving


def _refusal(text: str) -> SpecError:
    return SpecError(text, "meta", "ray_address")
