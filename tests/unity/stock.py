"""Unity's own `UnityEnvironment`, changed only to listen on loopback."""

from concurrent.futures import ThreadPoolExecutor

import grpc

import slm_lab.env.unity  # noqa: F401  (makes mlagents_envs importable)

# isort: split
from mlagents_envs import rpc_communicator
from mlagents_envs.environment import UnityEnvironment


class _Communicator(rpc_communicator.RpcCommunicator):
    def create_server(self):
        self.server = grpc.server(ThreadPoolExecutor(10))
        self.unity_to_external = rpc_communicator.UnityToExternalServicerImplementation()
        rpc_communicator.add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()
        self.is_open = True


class StockEnvironment(UnityEnvironment):
    def _get_communicator(self, *arguments):
        communicator = _Communicator(*arguments)
        self._port = communicator.port
        return communicator
