"""Reading the `.demo` files that Unity's Demonstration Recorder writes."""

import io
from pathlib import Path

from google.protobuf.proto import parse_length_prefixed

import slm_lab.env.unity  # noqa: F401  (makes mlagents_envs importable)

# isort: split
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

PARAMETERS_START = 33


def read_demo(path):
    """The behaviour's parameters, and the agent's message for each recorded step."""
    file = io.BytesIO(Path(path).read_bytes())
    steps = parse_length_prefixed(DemonstrationMetaProto, file).number_steps
    file.seek(PARAMETERS_START)
    parameters = parse_length_prefixed(BrainParametersProto, file)
    return parameters, [parse_length_prefixed(AgentInfoActionPairProto, file).agent_info for _ in range(steps)]
