"""A policy as an ONNX graph, from raw observations to actions that the environment accepts."""

import contextlib
import io
import json
import logging
import warnings
from importlib.util import find_spec

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.evolution.nes.algorithm import NES
from slm_lab.agent.evolution.nes.tensors import ChampionNet
from slm_lab.compute.step import Batch
from slm_lab.rollout.policy import Policy
from slm_lab.space.leaves import OUTLINES, SPACES, Path, choices, leaves, outlines
from slm_lab.space.observations import MASK, Part
from slm_lab.space.seat_ids import SEAT, bare_path
from slm_lab.spec.errors import SpecError


class _LearnersNet(nn.Module):
    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self._learner = learner
        self.carries = {net.carry_key: net.carry_size for net in learner.acting_carriers}

    def forward(self, batch: Batch) -> Tensor:
        batch["state"] = self._learner.reader.normalized(batch["state"])
        return self._learner.act(batch, None)["action"]


def has_net(policy: Policy) -> bool:
    learner = policy.learner
    return isinstance(learner, Learner) or (isinstance(learner, NES) and learner.Controller is NES.Controller)


def _net_of(policy: Policy) -> ChampionNet | _LearnersNet:
    if isinstance(learner := policy.learner, NES):
        return ChampionNet(learner.settings, learner.champion, policy.group)
    assert isinstance(learner, Learner)
    return _LearnersNet(learner)


class _Graph(nn.Module):
    """Takes each leaf of the observation, then any mask, then any `state`: what the policy remembers.

    That state is all zeros at the start of an episode. It holds a 1, the earlier frames and the carries.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._net = _net_of(policy)
        self._states, self._actions = policy.group.states, policy.group.actions
        self._seat_index = policy.seat_index
        self._parts = [part for part in self._states.parts if part.path != (SEAT,)]
        self._masked = "mask" in policy.group.rows.percept
        self._carries = self._net.carries
        self._widths = [1, (self._states.frames - 1) * self._states.frame_width, *self._carries.values()]
        self._remembers = sum(self._widths) > 1

    def examples(self) -> dict[str, Tensor]:
        """Inputs for a batch of two, by name. Floats are float32, and choices int64."""
        given = {_name("observation", bare_path(part.path)): _example(part) for part in self._parts}
        if self._masked:
            given[MASK] = torch.ones(2, sum(self._actions.branches), dtype=torch.int8)
        return given | ({"state": torch.zeros(2, sum(self._widths))} if self._remembers else {})

    def output_names(self) -> list[str]:
        names = [_name("action", path) for path, _ in leaves(self._actions.space, "action")]
        return names + (["next_state"] if self._remembers else [])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts, frames = self._parts, self._states.frames
        values = {part.path: value for part, value in zip(parts, inputs, strict=False)}
        if self._seat_index is not None:
            values[SEAT,] = torch.full((inputs[0].shape[0],), self._seat_index)
        features = torch.cat([_features(part, values[part.path]) for part in self._states.parts], 1)
        batch = {"mask": inputs[len(parts)] != 0} if self._masked else {}
        if self._remembers:
            started, earlier, *carries = inputs[-1].split(self._widths, 1)
            batch |= dict(zip(self._carries, carries, strict=True))
            if frames > 1:
                features = torch.cat([torch.where(started > 0, earlier, features.repeat(1, frames - 1)), features], 1)
        batch["state"] = features
        outputs = self._decode(self._net(batch).reshape(-1, self._actions.width))
        if self._remembers:
            kept = [torch.ones_like(started), features[:, self._states.frame_width :]]
            outputs.append(torch.cat([*kept, *(batch[f"next_{key}"] for key in self._carries)], 1))
        return tuple(outputs)

    def _decode(self, action: Tensor) -> list[Tensor]:
        codec = self._actions
        count = len(codec.branches)
        indices, values = action[:, :count].long() + torch.tensor(codec.first), action[:, count:].float()
        if codec.continuous:
            radius, middle, low, high = (
                torch.tensor(bound).float() for bound in (codec.radius, codec.middle, codec.low, codec.high)
            )
            values = torch.minimum(torch.maximum(values * radius + middle, low), high)
        decoded = []
        for _, leaf in leaves(codec.space, "action"):
            size = int(np.prod(leaf.shape))
            if isinstance(leaf, spaces.Box):
                taken, values = values[:, :size], values[:, size:]
                taken = taken if leaf.dtype.kind == "f" else taken.round().long()
            else:
                taken, indices = indices[:, :size], indices[:, size:]
            decoded.append(taken.reshape(action.shape[0], *leaf.shape))
        return decoded


def _name(stem: str, path: Path) -> str:
    return ".".join([stem, *map(str, path)])


def _example(part: Part) -> Tensor:
    dtype = torch.int64 if part.one_hot else torch.uint8 if part.highest else torch.float32
    return torch.zeros(2, *part.space.shape, dtype=dtype)


def _features(part: Part, value: Tensor) -> Tensor:
    flat = value.reshape(value.shape[0], int(np.prod(part.space.shape)))
    if not part.one_hot:
        return flat.float() * (1 / part.divisor) if part.highest else flat
    counts, starts = choices(part.space)
    entry = np.repeat(np.arange(len(counts)), counts)
    meaning = np.concatenate([start + np.arange(count) for count, start in zip(counts, starts, strict=True)])
    return (flat[:, torch.tensor(entry)] == torch.tensor(meaning)).float()


def to_onnx(policy: Policy) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise SpecError('export needs an extra: pip install ".[onnx]"')
    graph = _Graph(policy).eval()
    examples = graph.examples()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        batch = torch.export.Dim("batch")
        program = torch.onnx.export(
            graph,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=graph.output_names(),
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    both_spaces = policy.observation_space, policy.action_space
    model.metadata_props.add(key=OUTLINES, value=json.dumps(outlines(*both_spaces)))
    model.metadata_props.add(key=SPACES, value=" and ".join(map(str, both_spaces)))
    return model.SerializeToString()
