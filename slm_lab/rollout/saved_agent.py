"""An agent as a policy file holds it: its settings, spaces and weights. It comes back without an environment."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from slm_lab.agent.agent import build_algorithm
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.composite.base import by_label
from slm_lab.agent.context import Context
from slm_lab.agent.settings import AgentSettings
from slm_lab.compute.compiler import Compiler
from slm_lab.env.base import EnvSettings
from slm_lab.env.settings import ReadingSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import ByteScaling, Normalizing, StateCodec
from slm_lab.space.portable import pack_space, unpack_space
from slm_lab.space.rows import Columns, Extras, Rows
from slm_lab.space.seeds import seeded_globals
from slm_lab.spec.errors import SpecError
from slm_lab.spec.values import decode


class _Scaling(NamedTuple):
    """What a learner reads of an environment's settings."""

    normalize_obs: Normalizing
    normalize_reward: bool = False
    reward_scale: None = None


def pack_agent(algorithm: Algorithm) -> dict[str, Any]:
    context = algorithm.context
    groups = [
        {
            "e": group.e,
            "slots": group.slots,
            "seats": list(group.seats),
            "labels": [algorithm.learner_of(group, index)[0] for index in range(len(group.slots))],
            "env": group.env_name,
            "observations": pack_space(group.states.space),
            "mask_in_observation": group.states.has_mask,
            "byte_scaling": group.states.scaling,
            "masked": "mask" in group.rows.percept,
            "frames": group.states.frames,
            "normalize_obs": context.envs[group.e].normalize_obs,
            "normalize_reward": context.envs[group.e].normalize_reward,
            "reward_units": [_reward_unit(algorithm, group, index) for index in range(len(group.slots))],
            "global_state": group.global_states and pack_space(group.global_states.space),
            "actions": pack_space(group.actions.space),
        }
        for group in context.groups
    ]
    settings = context.written.to_plain(exclude={"init_from", "seats", "frozen", "league"})
    first = context.groups[0]
    about = {"a": first.a, "settings": settings, "explore_var": algorithm.learner_of(first)[1].explore_var}
    return about | {"groups": groups, "weights": algorithm.weights()}


def _reward_unit(algorithm: Algorithm, group: Group, index: int) -> float | None:
    learner = algorithm.learner_of(group, index)[1]
    return learner.trainer.rewards.unit(group.e) if isinstance(learner, Learner) else None


def seat_ids_of(saved: dict[str, Any]) -> list[str]:
    """The seats that a saved agent is told apart. In format 1 there were none."""
    seat_ids = saved["settings"].get("seat_ids")
    return seat_ids if isinstance(seat_ids, list) else []


def seat_index(saved: dict[str, Any], packed: dict[str, Any], index: int) -> int | None:
    """What one body's observations say of its seat, if they say anything."""
    seat_ids = seat_ids_of(saved)
    return seat_ids.index(packed["seats"][index]) if seat_ids and packed["seats"] else None


def byte_scaling_of(packed: dict[str, Any]) -> ByteScaling:
    """Which bytes a saved group's nets saw scaled. In format 1 they all were."""
    return packed.get("byte_scaling", "all")


def scaled_as_learned(settings: EnvSettings, saved_agents: Sequence[dict[str, Any]]) -> EnvSettings:
    """An environment's settings, with the scaling of bytes that these agents learned with, if that matters to them."""
    if not isinstance(settings, ReadingSettings):
        return settings
    groups = [packed for saved in saved_agents for packed in saved["groups"]]
    groups = [packed for packed in groups if packed["env"] == settings.name] or groups
    codecs = [stand_in(0, packed, [0]).states for packed in groups]
    with_bytes = [codec for codec in codecs if codec.floats < codec.frame_width]
    if not with_bytes:
        return settings
    scaling = with_bytes[0].scaling if settings.scale_bytes == "auto" else settings.scale_bytes
    for codec in with_bytes:
        divisors = [
            [part.divisor for part in scaled.parts]
            for scaled in (codec, StateCodec(codec.space, codec.has_mask, scaling))
        ]
        if divisors[0] != divisors[1]:
            raise SpecError(
                f'is "{scaling}", but a saved policy that plays here learned with "{codec.scaling}"', "scale_bytes"
            )
    return settings.replace(scale_bytes=scaling)


def stand_in(a: int, packed: dict[str, Any], slots: list[int] | None = None, copies: int = 1) -> Group:
    """A group like a saved one, with `copies` rows for each of its bodies or of these `slots`."""
    states = StateCodec(unpack_space(packed["observations"]), packed["mask_in_observation"], byte_scaling_of(packed))
    actions, slots = ActionCodec(unpack_space(packed["actions"])), slots or packed["slots"]
    extras: Extras = {"mask": ((sum(actions.branches),), bool)} if packed["masked"] else {}
    rows = Rows.allocate(len(slots) * copies, states, actions, extras)
    group = Group(a, packed["e"], slots, rows, states, actions, packed["env"], Clock(1), frames=packed["frames"])
    group.global_states = packed["global_state"] and StateCodec(
        unpack_space(packed["global_state"]), scaling=states.scaling
    )
    return group


def unpack_agent(
    saved: dict[str, Any], only: Group | None = None, float32: bool = False, traces: bool = True
) -> Algorithm:
    """The agent's algorithm. Where bodies have their own weights, `only` is a stand-in for those that are needed."""
    block, changes = decode(saved["settings"]), {"gpu": False} | ({"precision": "float32"} if float32 else {})
    block = block | {role: block[role] | changes for role in ("net", "critic_net") if block[role]}
    agent = AgentSettings.parse(block)
    groups = (
        [only] if only and not agent.share_weights else [stand_in(saved["a"], packed) for packed in saved["groups"]]
    )
    envs = {packed["e"]: _Scaling(packed["normalize_obs"]) for packed in saved["groups"]}
    context = Context(
        agent.timed(1), agent, groups, envs, [Clock(1)], 0, Compiler(False, traces, quiet=True), is_playback=True
    )
    with seeded_globals(0), torch.inference_mode(False):
        algorithm = build_algorithm(context)
    algorithm.load_weights(saved["weights"])
    return algorithm


def weights_sha256(agents: Sequence[Columns]) -> str:
    digest = hashlib.sha256()
    for weights in agents:
        for _, array in sorted(weights.items()):
            digest.update(array.tobytes())
    return digest.hexdigest()


def start_from(algorithm: Algorithm, saved: dict[str, Any]) -> None:
    """Load another run's weights. Where its bodies had different ones, each body here takes those of its like."""
    if len(labels := {label for packed in saved["groups"] for label in packed["labels"]}) == 1:
        label = labels.pop()
        algorithm.load_weights(by_label(saved["weights"])[label] if label else saved["weights"])
        return
    theirs, chosen = _labels_by_likeness(saved), dict[str, str]()
    for group in algorithm.context.groups:
        for index, b in enumerate(group.slots):
            found = (theirs.get(key, set()) for key in _likenesses(group, group.seats[index : index + 1], b))
            label = next((candidates for candidates in found if len(candidates) == 1), set())
            if not label or {chosen.setdefault(algorithm.learner_of(group, index)[0], *label)} != label:
                raise SpecError(
                    f"that run's bodies have different weights, and it is not clear whose are for body "
                    f'{(group.a, group.e, b)}. Pick one, as in {{"run": "...", "env": 0, "body": 0}}.'
                )
    weights = by_label(saved["weights"])
    algorithm.load_weights(
        {
            f"{member}.{name}".lstrip("."): array
            for member, label in chosen.items()
            for name, array in weights[label].items()
        }
    )


def _labels_by_likeness(saved: dict[str, Any]) -> dict[Hashable, set[str]]:
    labels: dict[Hashable, set[str]] = {}
    for packed in saved["groups"]:
        group = stand_in(0, packed, [0])
        for index, (b, label) in enumerate(zip(packed["slots"], packed["labels"], strict=True)):
            for key in _likenesses(group, packed["seats"][index : index + 1], b):
                labels.setdefault(key, set()).add(label)
    return labels


def _likenesses(group: Group, seat: Sequence[str], b: int) -> list[Hashable]:
    """What a body may have in common with one of another run, loosest first. A seat says more than an index."""
    spaces = tuple(part.shape for part in group.states.parts), group.actions.branches, group.actions.continuous
    env, place = (group.env_name, group.e), (*seat, b)
    return [(spaces, env[:i], place[:j]) for i in range(3) for j in range(len(place) + 1)]
