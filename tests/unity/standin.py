"""A stand-in for a Unity player: it takes a player's arguments and speaks the real gRPC protocol.

python -m tests.unity.standin --mlagents-port 5004 --scene Balance
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import grpc
import numpy as np

import slm_lab.env.unity  # noqa: F401  (makes mlagents_envs importable)

# isort: split
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from mlagents_envs.side_channel import IncomingMessage

from tests.unity import scenes

ENGINE, PARAMETERS = "e951342c", "534c891e"
ENGINE_KEYS = ("resolution", "quality", "time_scale", "target_frame_rate", "capture_frame_rate")


def build(folder, name="standin.x86_64"):
    """Write the executable. Like many real launchers, it stays on as the player's parent."""
    path = Path(folder) / name
    root, python = shlex.quote(str(Path(__file__).parents[2])), shlex.quote(sys.executable)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nOPENBLAS_NUM_THREADS=1 PYTHONPATH={root} {python} -m tests.unity.standin "$@"\n')
    path.chmod(0o755)
    return path


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, required=True)
    parser.add_argument("-logFile", default=os.devnull)
    parser.add_argument("-nographics", action="store_true")
    parser.add_argument("-batchmode", action="store_true")
    parser.add_argument("--scene", default="Balance", help="a class of tests.unity.scenes")
    parser.add_argument("--source", help="the scene's file")
    parser.add_argument("--ledger", help="a folder in which to record all that is sent and received")
    parser.add_argument("--version", default="1.5.0")
    parser.add_argument("--fault", choices=["exit", "kill", "hang", "quit"])
    parser.add_argument("--at", help="when the fault strikes: start, handshake, close, or the number of a step")
    return parser.parse_args()


def read_side_channels(data):
    """What the engine and parameter channels were told, and the ids of any other channels."""
    told, offset = {}, 0
    while offset < len(data):
        channel = uuid.UUID(bytes_le=data[offset : offset + 16]).hex[:8]
        size = int.from_bytes(data[offset + 16 : offset + 20], "little")
        message, offset = IncomingMessage(data[offset + 20 : offset + 20 + size]), offset + 20 + size
        if channel == ENGINE:
            key = ENGINE_KEYS[message.read_int32()]
            told[key] = message.read_float32() if key == "time_scale" else message.read_int32()
        elif channel == PARAMETERS:
            key = message.read_string()
            if message.read_int32():
                _seed, kind = message.read_int32(), ("uniform", "gaussian")[message.read_int32()]
                told[key] = {kind: [message.read_float32(), message.read_float32()]}
            else:
                told[key] = message.read_float32()
        else:
            told[channel] = size
    return told


class StandIn:
    def __init__(self, options):
        self.options = options
        address = f"127.0.0.1:{options.mlagents_port}"
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.stub = UnityToExternalProtoStub(self.channel)
        self.ledger = Path(options.ledger, f"{time.time_ns()}.jsonl").open("w", 1) if options.ledger else None  # noqa: SIM115

    def run(self):
        self.log("Initialize engine version: stand-in")
        self.record(pid=os.getpid(), argv=sys.argv[1:], port=self.options.mlagents_port)
        self.strike("start")
        grpc.channel_ready_future(self.channel).result(timeout=30)
        greeting = {"communication_version": self.options.version, "capabilities": {"baseRLCapabilities": True}}
        answer = self.call(UnityMessageProto(unity_output={"rl_initialization_output": greeting}))
        seed = answer.rl_initialization_input.seed
        self.record(seed=seed, num_areas=answer.rl_initialization_input.num_areas)
        self.strike("handshake")
        scene = getattr(scenes, self.options.scene)(np.random.default_rng(seed), self.options.source)
        self.play(scene, self.call(UnityMessageProto()).rl_input)

    def play(self, scene, command):
        announced, asking, step = set(), {}, 0
        while True:
            if command.side_channel:
                self.record(told=read_side_channels(command.side_channel))
            actions = {}
            if command.command == RESET:
                step, agents = 0, scene.reset()
            else:
                step += 1
                self.strike(str(step))
                for name, ids in asking.items():
                    actions |= zip(ids, command.agent_actions[name].value, strict=True)
                agents = scene.step(actions)
            message, asking = UnityMessageProto(), {}
            for name, agent in agents:
                message.unity_output.rl_output.agentInfos[name].value.append(agent)
                if not agent.done:
                    asking.setdefault(name, []).append(agent.id)
                if name not in announced:
                    announced.add(name)
                    message.unity_output.rl_initialization_output.brain_parameters.append(scene.behaviours[name])
            if self.ledger:
                self.record(
                    step=step,
                    actions=[
                        [id, *action.discrete_actions, *action.continuous_actions] for id, action in actions.items()
                    ],
                    sent=[[name, a.id, a.reward + a.group_reward, a.done, a.max_step_reached] for name, a in agents],
                )
            command = self.call(message).rl_input

    def call(self, message, status=200):
        message.header.status = status
        try:
            answer = self.stub.Exchange(message)
        except grpc.RpcError:
            answer = UnityMessageProto()
        if answer.header.status != 200:
            self.record(stopped=answer.header.status)
            self.strike("close")
            sys.exit()
        return answer.unity_input

    def strike(self, moment):
        if moment != self.options.at:
            return
        self.log(f"NullReferenceException at {moment}")
        print("Aborting.", file=sys.stderr, flush=True)
        if self.options.fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.record(helper=subprocess.Popen(["sleep", "120"]).pid)  # as Unity's crash handler stays on
            time.sleep(120)
        elif self.options.fault == "quit":
            self.call(UnityMessageProto(), status=400)
        elif self.options.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(3)

    def log(self, line):
        with Path(self.options.logFile).open("a") as file:
            print(line, file=file)

    def record(self, **entry):
        if self.ledger:
            print(json.dumps(entry), file=self.ledger)


if __name__ == "__main__":
    StandIn(parse_arguments()).run()
