"""Reading the `.demo` files that Unity's Demonstration Recorder writes."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from slm_lab.env.recorded.recording import Recording, Steps
from slm_lab.env.unity.behaviour import Behaviour, describe
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.spec.errors import SpecError

_PARAMETERS_START = 33  # the metadata is rewritten in place as a recording grows, so it has this much room


def read_demo(path: Path) -> tuple[Any, list[Any]]:
    """The behaviour's parameters, and each step's record: what the agent saw and earned, and an action."""
    file = io.BytesIO(path.read_bytes())
    try:
        about = parse_length_prefixed(DemonstrationMetaProto, file)
        file.seek(_PARAMETERS_START)
        parameters, records = parse_length_prefixed(BrainParametersProto, file), list[Any]()
        while len(records) < about.number_steps and (record := parse_length_prefixed(AgentInfoActionPairProto, file)):
            records.append(record)  # up to the count, as some files have bytes after their last step
        whole = parameters and 0 < len(records) == about.number_steps
    except (DecodeError, ValueError, AttributeError):
        whole = False
    if not whole:
        raise SpecError(f"{path} is no whole Unity recording")
    return parameters, records


class DemoRecording(Recording):
    def __init__(self, path: Path) -> None:
        parameters, records = read_demo(path)
        self.path, self._behaviour = path, Behaviour(**describe(parameters, records[0].agent_info))
        self.observation_space, self.action_space = self._behaviour.states.space, self._behaviour.actions.space
        episodes: list[list[Any]] = [[]]
        for record in records:
            episodes[-1].append(record)
            episodes += [[]] if record.agent_info.done else []
        self._episodes = [
            episode for episode in episodes if len(episode) > 1
        ]  # a last record has no outcome, and so is no step
        # A record holds the action that led to it. Files converted from an older format hold the one that follows
        # instead, and so end with none.
        self._acting = slice(1, None) if _action(records[-1].action_info) else slice(-1)
        self.steps, self.masked = sum(len(episode) - 1 for episode in self._episodes), bool(self._behaviour.extras)

    def episodes(self, states: StateCodec, actions: ActionCodec, seat_ids: Sequence[str] = ()) -> Iterator[Steps]:
        for records in self._episodes:
            agents = [record.agent_info for record in records]
            percepts, last = self._behaviour.read(agents), agents[-1]
            chosen = np.array([_action(record.action_info) for record in records[self._acting]], actions.dtype)
            rewards = np.array([agent.reward + agent.group_reward for agent in agents[1:]])
            yield Steps(
                percepts["state"], percepts.get("mask"), chosen, rewards, last.done and not last.max_step_reached
            )


def _action(message: Any) -> list[float]:
    """Older recordings have one field for both kinds of action."""
    return [*message.discrete_actions, *message.continuous_actions] or message.vector_actions_deprecated[:]
