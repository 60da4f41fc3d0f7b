"""Every private name of Ray that the lab uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, services


def is_on_a_node() -> bool:
    return bool(services.find_node_ids())


@contextmanager
def joining_as_told() -> Iterator[None]:
    """Ray would swap a loopback address for the one that leads to a public DNS server, and try twenty times."""
    usual = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.NUM_REDIS_GET_RETRIES
    ray_constants.ENABLE_RAY_CLUSTER, ray_constants.NUM_REDIS_GET_RETRIES = False, 1
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, ray_constants.NUM_REDIS_GET_RETRIES = usual


def start_node(cpus: int, gpus: int, head: str | None) -> Any:
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Even with the dashboard and usage statistics off, it would query the clouds' metadata servers."""

    ensure_token_if_auth_enabled()
    settings = RayParams(
        gcs_address=head,
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # Ray would ask a metadata server about any that it found
        include_dashboard=False,
        no_monitor=True,
    )
    return QuietNode(settings, head=head is None, shutdown_at_exit=False)
