"""Gymnasium spaces as plain values, so that a saved policy needs no environment."""

from typing import Any

import numpy as np
from gymnasium import spaces


def pack_space(space: Any) -> dict[str, Any]:
    """A tree of arrays and plain values, for a space that the lab takes."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "keys": list(space), "parts": [pack_space(part) for part in space.values()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [pack_space(part) for part in space]}
    if isinstance(space, spaces.Box):
        low, high = (bound.flat[:1] if len(np.unique(bound)) == 1 else bound for bound in (space.low, space.high))
        return {"kind": "Box", "low": low, "high": high, "shape": list(space.shape)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": space.n if isinstance(space.n, int) else list(space.n)}
    kind, counts = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
    return {"kind": kind, "n": counts.tolist(), "start": space.start.tolist(), "dtype": space.dtype.name}


def unpack_space(tree: dict[str, Any]) -> spaces.Space:
    match tree["kind"]:
        case "Dict":
            return spaces.Dict(list(zip(tree["keys"], map(unpack_space, tree["parts"]), strict=True)))
        case "Tuple":
            return spaces.Tuple(map(unpack_space, tree["parts"]))
        case "Box":
            low, high = (np.resize(tree[bound], tree["shape"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=low.dtype.type)
        case "MultiBinary":
            return spaces.MultiBinary(tree["n"])
        case "Discrete":
            return spaces.Discrete(tree["n"], start=tree["start"], dtype=tree["dtype"])
        case _:
            return spaces.MultiDiscrete(tree["n"], start=tree["start"], dtype=tree["dtype"])
