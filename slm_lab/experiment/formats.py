"""Bringing the specs and checkpoints of earlier run formats up to date. A key that one lacks gets its old meaning."""

from typing import Any

_META_KEYS_OF_1 = {"eval_budget": None, "defaults": "classic", "compile_from": 0}
# What each kind of environment did in format 1.
_ENV_KEYS_OF_1: dict[str, dict[str, Any]] = {
    "gymnasium": {"mask_sources": ["info"], "scale_bytes": "all", "isolation": "none"},
    "pettingzoo": {"mask_sources": ["info", "observation"], "scale_bytes": "all", "isolation": "none"},
    "dataset": {"mask_sources": ["info"], "scale_bytes": "all"},
}


def upgrade_spec(meta: Any, envs: list[dict[str, Any]]) -> None:
    """Fill in, in place, what the blocks of a spec with an earlier `meta.format` leave out."""
    if not isinstance(meta, dict) or meta.get("format") != 1:
        return
    for key, value in _META_KEYS_OF_1.items():
        meta.setdefault(key, value)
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
    }
    state["session"]["loop"]["carried"] = []
    for _, _, log in state["session"]["aeb_space"]:
        log["longest"] = 0
    for track in (track for env in state["envs"] for track in env.get("tracks", ())):
        track |= {"anchored_at": track.get("anchor"), "carried": None}
    return state
