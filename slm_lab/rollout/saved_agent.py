"""An agent as a policy file holds it: its settings, spaces and weights. It comes back without an environment."""

import json
from typing import Any, NamedTuple

from slm_lab.agent.agent import build_algorithm
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.context import Context
from slm_lab.agent.settings import AgentSettings
from slm_lab.compute.compiler import Compiler
from slm_lab.space.actions import ActionCodec
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.portable import pack_space, unpack_space
from slm_lab.space.rows import Extras, Rows
from slm_lab.space.seeds import seeded_globals


class _Scaling(NamedTuple):
    """What a learner reads of an environment's settings."""

    normalize_obs: bool
    normalize_reward: bool = False
    reward_scale: None = None


def pack_agent(algorithm: Algorithm) -> dict[str, Any]:
    context = algorithm.context
    groups = [
        {
            "e": group.e,
            "slots": group.slots,
            "seats": list(group.seats),
            "env": group.env_name,
            "observations": pack_space(group.states.space),
            "mask_in_observation": group.states.has_mask,
            "masked": "mask" in group.rows.percept,
            "frames": group.states.frames,
            "normalize_obs": context.envs[group.e].normalize_obs,
            "global_state": group.global_states and pack_space(group.global_states.space),
            "actions": pack_space(group.actions.space),
        }
        for group in context.groups
    ]
    settings = json.loads(
        json.dumps(context.written.model_dump(exclude={"init_from", "seats", "frozen"}), default=repr)
    )
    return {"a": context.groups[0].a, "settings": settings, "groups": groups, "weights": algorithm.weights()}


def stand_in(a: int, packed: dict[str, Any], slots: list[int] | None = None) -> Group:
    """A group like a saved one, with one row for each of its bodies or of these `slots`."""
    states = StateCodec(unpack_space(packed["observations"]), packed["mask_in_observation"])
    actions, slots = ActionCodec(unpack_space(packed["actions"])), slots or packed["slots"]
    extras: Extras = {"mask": ((sum(actions.branches),), bool)} if packed["masked"] else {}
    rows = Rows.allocate(len(slots), states, actions, extras)
    group = Group(a, packed["e"], slots, rows, states, actions, packed["env"], Clock(1), frames=packed["frames"])
    group.global_states = packed["global_state"] and StateCodec(unpack_space(packed["global_state"]))
    return group


def unpack_agent(saved: dict[str, Any], only: Group | None = None, float32: bool = False) -> Algorithm:
    """The agent's algorithm. Where bodies have their own weights, `only` is a stand-in for those that are needed."""
    block = saved["settings"]
    if float32:
        block = block | {role: block[role] | {"precision": "float32"} for role in ("net", "critic_net") if block[role]}
    agent = AgentSettings.parse(block)
    groups = [only] if only and not agent.share_weights else [stand_in(saved["a"], own) for own in saved["groups"]]
    envs = {own["e"]: _Scaling(own["normalize_obs"]) for own in saved["groups"]}
    with seeded_globals(0):
        algorithm = build_algorithm(Context(agent.timed(1), agent, groups, envs, [Clock(1)], 0, Compiler(False)))
    algorithm.load_weights(saved["weights"])
    return algorithm
