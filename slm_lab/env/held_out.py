"""From an environment's block with an `eval` key to the block of the environment that is evaluated on."""

from collections.abc import Container, Mapping
from typing import Any

from slm_lab.spec.errors import SpecError

WHOLE = "whole"
DIFFERING_KEYS = ("name", "kwargs", "wrappers", "max_t", "isolation")


def held_out_block(block: Mapping[str, Any], lab_keys: Container[str]) -> dict[str, Any]:
    """In `block`, the constructor's arguments are all in `kwargs`. In its `eval`, they may stand beside `lab_keys`.

    Training's arguments carry over, unless `eval` is `whole`, or names another environment and gives that its own.
    """
    differences = {key: value for key, value in block["eval"].items() if key != WHOLE}
    keys = {key: value for key, value in differences.items() if key in lab_keys}
    for key in keys.keys() - {*DIFFERING_KEYS}:
        raise SpecError(f"evaluation cannot differ in this. It can in {', '.join(DIFFERING_KEYS)}.", key)
    if not isinstance(keys.get("kwargs", {}), Mapping):
        raise SpecError("should be an object", "kwargs")
    arguments = {**keys.get("kwargs", {}), **{key: value for key, value in differences.items() if key not in keys}}
    is_another = keys.get("name", block["name"]) != block["name"]
    if not (block["eval"].get(WHOLE) or (is_another and (arguments or "kwargs" in keys))):
        arguments = {**block.get("kwargs", {}), **arguments}
    own = {"isolation": "auto"} if is_another and block.get("isolation") == "machine" else {}
    return {key: value for key, value in block.items() if key != "eval"} | own | keys | {"kwargs": arguments}
