"""A behaviour's spaces, and the conversions between its agents' messages and the lab's rows.

The messages are read here, and not by `mlagents_envs`, which cannot decode a channel-first PNG, makes floats of
every image, and reports a NaN without its agent.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from mlagents_envs.exception import UnityObservationException
from mlagents_envs.rpc_utils import behavior_spec_from_proto, process_pixels

from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns, Extras
from slm_lab.spec.errors import RunError

_CHANNEL_FIRST = [1, 2, 2]  # dimension properties: only the last two suit a convolution


class Behaviour:
    """Described by its parameters and one of its agents. Several observations, or hybrid actions, make a Tuple."""

    def __init__(self, parameters: Any, agent: Any) -> None:
        self.name: str = parameters.brain_name
        self._boxes = [_box(observation) for observation in agent.observations]
        self.has_pictures = any(box.dtype == np.uint8 for box in self._boxes)
        self.states = StateCodec(_joined(self._boxes))
        continuous, branches = behavior_spec_from_proto(parameters, agent).action_spec
        parts: list[spaces.Space] = []
        if branches:
            parts.append(spaces.Discrete(branches[0]) if len(branches) == 1 else spaces.MultiDiscrete(branches))
        if continuous:
            parts.append(spaces.Box(-1, 1, (continuous,), np.float32))
        self.actions = ActionCodec(_joined(parts))
        # A player sends no mask until an agent first forbids something, so there is no telling that it never will.
        self.extras: Extras = {"mask": ((sum(branches),), np.bool_)} if branches else {}
        self._branch_starts = np.cumsum([0, *branches[:-1]])

    def read(self, agents: Sequence[Any]) -> Columns:
        """The percepts of some agents, a row each."""
        try:
            batches = [
                np.array([_values(agent.observations[index]) for agent in agents], box.dtype).reshape(
                    len(agents), *box.shape
                )
                for index, box in enumerate(self._boxes)
            ]
        except (ValueError, IndexError, OSError, UnityObservationException) as error:
            raise RunError(f"the observations of {self.name} do not fit {self.states.space}: {error}") from None
        state = np.zeros((len(agents), *self.states.shape), self.states.dtype)
        self.states.write(state, slice(None), batches if len(batches) > 1 else batches[0])
        return {"state": state, "mask": self._masks(agents)} if self.extras else {"state": state}

    def split(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some rows' continuous actions, clipped, and their discrete ones."""
        branches = len(self.actions.branches)
        return actions[:, branches:].clip(-1, 1), actions[:, :branches]

    def _masks(self, agents: Sequence[Any]) -> np.ndarray:
        """Unity marks the forbidden actions, and the lab the legal ones. An episode's last mask is stale."""
        choices = sum(self.actions.branches)
        forbidden = np.zeros((len(agents), choices), bool)
        for row, agent in enumerate(agents):
            if agent.action_mask and not agent.done:
                if len(agent.action_mask) != choices:
                    raise RunError(f"a mask of {self.name} has {len(agent.action_mask)} entries for {choices} choices")
                forbidden[row] = agent.action_mask[:]
        closed = np.logical_and.reduceat(forbidden, self._branch_starts, axis=1)
        if np.count_nonzero(closed):
            row, branch = np.argwhere(closed)[0]
            raise RunError(f"the mask of agent {agents[row].id} of {self.name} allows no action in branch {branch}")
        return ~forbidden


def _joined(parts: Sequence[spaces.Space]) -> spaces.Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(parts)


def _box(observation: Any) -> spaces.Box:
    shape = tuple(observation.shape)
    return spaces.Box(0, 255, shape, np.uint8) if observation.compression_type else spaces.Box(-np.inf, np.inf, shape)


def _values(observation: Any) -> Any:
    """An observation's floats, or the bytes of its PNG images in the layout that it declares."""
    if not observation.compression_type:
        return observation.float_data.data[:]
    shape = tuple(observation.shape)
    first = observation.dimension_properties[:] == _CHANNEL_FIRST
    mapping = observation.compressed_channel_mapping[:]
    pixels = process_pixels(observation.compressed_data, shape[0 if first else 2], mapping)
    pixels = pixels.transpose(2, 0, 1) if first else pixels
    if pixels.shape != shape:
        raise ValueError(f"an image of shape {pixels.shape} is declared as {shape}")
    return (pixels * 255).round()
