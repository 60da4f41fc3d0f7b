"""Bringing the specs and checkpoints of earlier run formats up to date. A key that one lacks gets its old meaning."""

from typing import Any

import numpy as np

_META_KEYS_OF_1: dict[str, Any] = {
    "eval_budget": None,
    "defaults": "classic",
    "compile_from": 0,
    "eval_policy": "greedy",
    "eval_against": [],
}
# What each kind of environment did in format 1.
_ENV_KEYS_OF_1: dict[str, dict[str, Any]] = {
    "gymnasium": {"mask_sources": ["info"], "scale_bytes": "all", "isolation": "none"},
    "pettingzoo": {"mask_sources": ["info", "observation"], "scale_bytes": "all", "isolation": "none"},
    "dataset": {"mask_sources": ["info"], "scale_bytes": "all"},
}


def upgrade_spec(meta: Any, agents: list[dict[str, Any]], envs: list[dict[str, Any]]) -> None:
    """Fill in, in place, what the blocks of a spec with an earlier `meta.format` leave out."""
    if not isinstance(meta, dict) or meta.get("format") not in (1, 2):
        return
    meta.setdefault("overlap", False)
    if meta["format"] == 2:
        return
    for key, value in _META_KEYS_OF_1.items():
        meta.setdefault(key, value)
    for agent in agents:
        agent.setdefault("seat_ids", [])
    for env in envs:
        for key, value in _ENV_KEYS_OF_1.get(str(env.get("kind", "gymnasium")), {}).items():
            env.setdefault(key, value)


def upgrade_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Add, in place, what format 1 did not save."""
    if "caveats" in state["training"]:
        return state
    state["training"] |= {
        "caveats": {"texts": {}, "device": ""},
        "evaluators": [{"carried": []} for _ in state["envs"]],
        "callbacks": [],
        "stopped_with": None,
    }
    state["training"]["journal"]["recorded"] = {}
    state["session"]["loop"] |= {"carried": [], "attributes": [{} for _ in state["envs"]]}
    state["session"]["leagues"] = []
    state["session"]["compiler"] = {"python_values": {}, "changing": {}}
    for agent in state["session"]["agents"]:
        algorithm = agent["algorithm"]
        for cohort in algorithm.get("cohorts", ()):
            cohort["pending"] = cohort.pop("inbox")
        for learner in algorithm["members"].values() if "members" in algorithm else [algorithm]:
            _gather_trainer(learner["parts"])
    for _, group, log in state["session"]["aeb_space"]:
        log |= {"longest": 0, "successes": np.zeros(len(log["epi"])), "has_success": False}
        _add_outcomes(group)
    for env in state["envs"]:
        env["as_built"] = {}
    for track in (track for env in state["envs"] for track in env.get("tracks", ())):
        track |= {"anchored_at": track.get("anchor"), "carried": None, "changes": None}
    return state


def _add_outcomes(part: Any) -> None:
    """To each set of rows, and to each block of episodes, in a group's state."""
    if isinstance(part, dict) and "life" in part:
        part["outcome"] = np.zeros(len(part["life"]), np.int8)
    for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        _add_outcomes(inner)


def _gather_trainer(parts: dict[str, Any]) -> None:
    """In format 1, a learner held what its trainer holds now."""
    if {"rewards", "progress", "statistics"} <= parts.keys():
        training, *targets = ({"latest": count} for count in parts.pop("periods", [0]))
        parts["trainer"] = {"rewards": parts.pop("rewards"), "pace": {"periods": training}, "target_periods": targets}
        parts["trainer"]["born"] = parts.pop("born", 0)
