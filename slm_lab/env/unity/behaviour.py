"""A behaviour's spaces, and the conversions between its agents' messages and the lab's rows.

The messages are read here, and not by `mlagents_envs`, which cannot decode a channel-first PNG, or any PNG with
Pillow 13.1, makes floats of every image, and reports a NaN without its agent.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from mlagents_envs.rpc_utils import behavior_spec_from_proto
from PIL import Image

from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns, Extras
from slm_lab.spec.errors import RunError, SpecError

_CHANNEL_FIRST = [1, 2, 2]  # dimension properties: only the last two suit a convolution
_PNG_END = b"IEND\xaeB`\x82"


def describe(parameters: Any, agent: Any) -> dict[str, Any]:
    """The arguments of a Behaviour, as plain values, from its parameters and one of its agents."""
    continuous, branches = behavior_spec_from_proto(parameters, agent).action_spec
    sensors = [[observation.shape[:], bool(observation.compression_type)] for observation in agent.observations]
    return {"name": parameters.brain_name, "sensors": sensors, "continuous": continuous, "branches": list(branches)}


class Behaviour:
    """Each sensor is a shape, and whether it sends PNG. Several sensors, or hybrid actions, make a Tuple."""

    def __init__(self, name: str, sensors: list[Any], continuous: int, branches: list[int]) -> None:
        self.name = name
        self._boxes = [
            spaces.Box(0, 255, shape, np.uint8) if png else spaces.Box(-np.inf, np.inf, shape) for shape, png in sensors
        ]
        self.has_images = any(len(shape) == 3 for shape, _ in sensors)
        if not sensors or not (continuous or branches):
            raise SpecError(f"the behaviour {name} has no {'actions' if sensors else 'observations'}")
        self.states = StateCodec(_joined(self._boxes))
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
        except (ValueError, IndexError, OSError) as error:
            raise RunError(f"the observations of {self.name} do not fit {self.states.space}: {error}") from None
        state = np.zeros((len(agents), *self.states.shape), self.states.dtype)
        self.states.write_batch(state, batches if len(batches) > 1 else batches[0])
        return {"state": state, "mask": self._masks(agents)} if self.extras else {"state": state}

    def split(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some rows' continuous actions, clipped, and their discrete ones."""
        branches = len(self.actions.branches)
        return actions[:, branches:].clip(-1, 1), actions[:, :branches]

    def first_legal(self, agents: Sequence[Any]) -> np.ndarray:
        """An action for each agent that does as little as its mask allows."""
        actions = np.zeros((len(agents), self.actions.width))
        for branch, legal in enumerate(
            np.split(self._masks(agents), self._branch_starts[1:], 1) if self.extras else ()
        ):
            actions[:, branch] = legal.argmax(axis=1)
        return actions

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


def picture(agent: Any) -> np.ndarray | None:
    """An agent's first grey or RGB observation, as RGB bytes with the channels last."""
    for observation in agent.observations:
        axis = 0 if _is_channel_first(observation) else -1
        if len(observation.shape) == 3 and observation.shape[axis] in (1, 3):
            pixels = np.moveaxis(np.reshape(_values(observation), observation.shape), axis, -1)
            pixels = pixels if observation.compression_type else (pixels.clip(0, 1) * 255).round()
            return np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8)
    return None


def _is_channel_first(observation: Any) -> bool:
    return observation.dimension_properties[:] == _CHANNEL_FIRST


def _joined(parts: Sequence[spaces.Space]) -> spaces.Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(parts)


def _values(observation: Any) -> Any:
    """An observation's floats, or the bytes of its PNG images in the layout that it declares."""
    if not observation.compression_type:
        return observation.float_data.data[:]
    shape = tuple(observation.shape)
    first = _is_channel_first(observation)
    pixels = _decoded(observation.compressed_data, shape[0 if first else 2], observation.compressed_channel_mapping[:])
    pixels = pixels.transpose(2, 0, 1) if first else pixels
    if pixels.shape != shape:
        raise ValueError(f"an image of shape {pixels.shape} is declared as {shape}")
    return pixels


def _decoded(pngs: bytes, channels: int, mapping: Sequence[int]) -> np.ndarray:
    """One image, channels last, from PNG files that follow each other and hold three channels each.

    `mapping` gives the image's channel for each of theirs, or -1 for padding. Those that share one are averaged.
    """
    files = pngs.split(_PNG_END)[:-1]
    pixels = np.dstack([np.asarray(Image.open(io.BytesIO(file + _PNG_END))) for file in files])
    if not mapping and channels > 1:
        return pixels[..., :channels]
    targets = np.array(mapping or [0] * pixels.shape[2])
    if len(targets) != pixels.shape[2] or set(targets[targets >= 0]) != set(range(channels)):
        raise ValueError(f"the mapping {list(mapping)} does not make {channels} channels of {pixels.shape[2]}")
    return np.dstack([pixels[..., targets == channel].mean(2).round() for channel in range(channels)])
