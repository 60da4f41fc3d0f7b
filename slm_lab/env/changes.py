"""Attributes that a callback sets on a copy of an environment. They are kept, so that a replay can set them too."""

import json
from collections.abc import Iterator
from typing import Any

from slm_lab.spec.errors import RunError, show, suggest
from slm_lab.spec.values import Encoder, decode


def encode_attribute(name: str, value: Any) -> str:
    """As text, from which each copy makes a value of its own."""
    encoder = Encoder()
    encoded = encoder(value)
    if encoder.unrecorded:
        raise RunError(
            f"the value for {name} holds a {encoder.unrecorded[0]}, which a checkpoint cannot. Give numbers, strings, "
            "arrays and containers: for example an index, or a path."
        )
    return json.dumps(encoded)


def set_attribute(env: Any, name: str, encoded: str) -> None:
    for holder in _holders(env, name):
        setattr(holder, name, decode(json.loads(encoded)))


def read_attribute(env: Any, name: str) -> str:
    """In the form that `set_attribute` takes."""
    return encode_attribute(name, getattr(_holders(env, name)[0], name))


def _holders(env: Any, name: str) -> list[Any]:
    """The outermost wrapper that has the attribute, or the environment itself. In a vector, those of each copy."""
    layers = list(_layers(env))
    for layer in layers:
        if name in vars(layer) or hasattr(type(layer), name):
            return [layer]
    if copies := vars(layers[-1]).get("envs"):
        return [holder for copy in copies for holder in _holders(copy, name)]
    if hasattr(layers[-1], "set_attr"):
        return [_Remote(layers[-1], name)]
    known = {key for layer in layers for key in vars(layer) if not key.startswith("_")}
    raise RunError(f"the environment has no attribute {show(name)} to set. {suggest(name, known)}")


class _Remote:
    """Stands for the copies of a vector environment that has them in other processes."""

    def __init__(self, vector: Any, name: str) -> None:
        if not all(vector.call("has_wrapper_attr", name)):
            raise RunError(f"the environment has no attribute {show(name)} to set")
        vars(self)["vector"] = vector

    def __getattr__(self, name: str) -> Any:
        return self.vector.get_attr(name)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self.vector.set_attr(name, [value] * self.vector.num_envs)


def _layers(env: Any) -> Iterator[Any]:
    while hasattr(type(env), "step"):
        yield env
        env = vars(env).get("env", vars(env).get("aec_env"))


class AttributeChanges:
    """Those since the point from which a replay would start, and the values that had been set by then."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self._earlier: dict[str, str] = dict(state["earlier"]) if state else {}
        self._by_tick: dict[int, dict[str, str]] = {tick: dict(made) for tick, made in (state or {}).get("later", ())}

    def get_state(self) -> dict[str, Any]:
        return {"earlier": self._earlier, "later": list(self._by_tick.items())}

    def make(self, env: Any, tick: int, name: str, encoded: str) -> None:
        """Between this tick's step and the next."""
        set_attribute(env, name, encoded)
        self._by_tick.setdefault(tick, {})[name] = encoded

    def move_start(self) -> None:
        """A replay would now start here."""
        for made in self._by_tick.values():
            self._earlier |= made
        self._by_tick = {}

    def repeat_earlier(self, env: Any) -> None:
        for name, encoded in self._earlier.items():
            set_attribute(env, name, encoded)

    def repeat_after(self, env: Any, tick: int) -> None:
        for name, encoded in self._by_tick.get(tick, {}).items():
            set_attribute(env, name, encoded)

    def repeat_all(self, env: Any) -> None:
        """Where there is no replay."""
        self.repeat_earlier(env)
        for tick in self._by_tick:
            self.repeat_after(env, tick)
