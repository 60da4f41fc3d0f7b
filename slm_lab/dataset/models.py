"""Playing with an ONNX or a Keras model."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.dataset.episode import Padding
from slm_lab.dataset.players import Player
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.env.info import flat_mask
from slm_lab.space.leaves import leaves, nest, pick
from slm_lab.space.observations import MASK
from slm_lab.spec.errors import RunError, SpecError

Shape = Sequence[int | str | None]  # without the batch axis. A size that is no number is free.


class ModelPlayer(Player):
    """A model with one input. It gives a score for each discrete action, or else the action itself."""

    def __init__(
        self, run: Callable[[np.ndarray], Any], takes: Shape, settings: ExtractSettings, observations: Any, actions: Any
    ) -> None:
        self._run, self._settings, self._actions = run, settings, actions
        if observations.shape is None or not isinstance(actions, spaces.Discrete | spaces.Box):
            raise SpecError(f"a model needs one array in and one out, but the spaces are {observations} and {actions}")
        self._padding: Padding | None = None
        example = self._prepare(np.zeros(observations.shape, observations.dtype))
        sides: Any = takes[1:] if settings.channels_first else takes[:2]
        if len(observations.shape) == len(takes) == 3 and all(isinstance(side, int) for side in sides):
            fitting = all(side >= own for side, own in zip(sides, observations.shape, strict=False))
            self._padding = Padding(observations.shape, sides) if fitting else None
        given = self._prepare(np.zeros(observations.shape, observations.dtype))
        _require_shape("takes", takes, given.shape, f"the observations have shape {example.shape}")
        output = np.asarray(run(given[None]))[0]
        self._scores = isinstance(actions, spaces.Discrete) and output.dtype.kind == "f"
        wanted = (int(self._actions.n),) if self._scores else self._actions.shape
        if output.size != np.prod(wanted):
            raise SpecError(f"the model gives shape {output.shape}, but {actions} needs shape {wanted}")
        if settings.sample and not self._scores:
            raise SpecError("the model gives actions, so there is nothing to sample from", "sample")
        if settings.sample and not settings.outputs:
            raise SpecError(
                'sampling needs to know what the model gives: "logits", "probabilities" or "q_values"', "outputs"
            )

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        output, space = np.asarray(self._run(self._prepare(observation)[None]))[0], self._actions
        if not np.isfinite(output).all():
            raise RunError(f"the model gave {output.tolist()}")
        if not self._scores:
            action = output.reshape(space.shape).astype(space.dtype)
            return action.clip(space.low, space.high) if isinstance(space, spaces.Box) else action[()]
        scores, legal = output.ravel().astype(np.float64), np.asarray(info.get(MASK, True), bool)
        if self._settings.sample and self._settings.outputs == "probabilities":
            if (scores < 0).any() or not (scores * legal).any():
                raise RunError(f"the model gave {scores.tolist()}, which are no probabilities of the legal actions")
            return space.start + self.rng.choice(len(scores), p=scores * legal / (scores * legal).sum())
        noise = self.rng.gumbel(size=len(scores)) if self._settings.sample else 0
        return space.start + np.where(legal, scores + noise, -np.inf).argmax()

    def _prepare(self, observation: Any) -> np.ndarray:
        frame = self._padding(observation) if self._padding else np.asarray(observation)
        frame = np.moveaxis(frame, -1, 0) if self._settings.channels_first else frame
        return frame if self._settings.scale == 1 else frame * np.float32(self._settings.scale)


class ExportedPlayer(Player):
    """A graph that `export` wrote, with its masks and its state."""

    def __init__(self, graph: "_Graph", settings: ExtractSettings, observations: Any, actions: Any) -> None:
        self._graph, self._actions = graph, actions
        for key in ("sample", "outputs", "channels_first", "scale"):
            if getattr(settings, key) != ExtractSettings.model_fields[key].default:
                raise SpecError("has no effect on an exported policy, which gives actions. Use the run itself.", key)
        self._inputs, self._outputs = (
            {".".join([role, *map(str, path)]): (path, leaf) for path, leaf in leaves(space, role)}
            for role, space in (("observation", observations), ("action", actions))
        )
        for verb, shapes, parts in (("takes", graph.takes, self._inputs), ("gives", graph.gives, self._outputs)):
            for name in (shapes.keys() | parts.keys()) - {MASK, "state", "next_state"}:
                if name not in shapes or name not in parts:
                    raise SpecError(f"the model {verb} {dict(shapes)}, but the spaces are {observations} and {actions}")
                _require_shape(verb, shapes[name], parts[name][1].shape, f"the {name} has shape {parts[name][1].shape}")

    def begin(self, rng: np.random.Generator) -> None:
        self._state = np.zeros(self._graph.takes.get("state", ()))

    def act(self, observation: Any, reward: float, info: dict[str, Any]) -> Any:
        feed = {name: pick(observation, path) for name, (path, _) in self._inputs.items()} | {"state": self._state}
        if MASK in self._graph.takes:
            feed[MASK] = flat_mask(info[MASK], self._actions) if MASK in info else np.ones(self._graph.takes[MASK])
        found = self._graph.run({name: np.asarray(value)[None] for name, value in feed.items()})
        self._state = found.get("next_state", [self._state])[0]
        return nest(self._actions, (found[name].astype(leaf.dtype)[0] for name, (_, leaf) in self._outputs.items()))


class _Graph:
    def __init__(self, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on by default
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # so that an episode is the same in any process
        try:
            self._session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common base
            raise SpecError(f"{path} is no ONNX model that can be run: {error}") from None
        inputs = self._session.get_inputs()
        self.takes: dict[str, Any] = {own.name: own.shape[1:] for own in inputs}
        self.gives: dict[str, Any] = {own.name: own.shape[1:] for own in self._session.get_outputs()}
        names = {"float": "float32", "double": "float64"}
        self._types = {own.name: names.get(own.type[7:-1], own.type[7:-1]) for own in inputs}  # tensor(float)

    def run(self, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        found = self._session.run(None, {name: feed[name].astype(dtype) for name, dtype in self._types.items()})
        return dict(zip(self.gives, found, strict=True))


def load_model(path: Path, settings: ExtractSettings, observations: Any, actions: Any) -> Player:
    package, extra = ("onnxruntime", "onnx") if path.suffix.lower() == ".onnx" else ("keras", "keras")
    if not path.is_file():
        raise SpecError(f"there is no model at {path}")
    if not find_spec(package):
        raise SpecError(f'{path.name} needs an extra: pip install ".[{extra}]"')
    if extra == "keras":
        return ModelPlayer(*_load_keras(path), settings, observations, actions)
    graph = _Graph(path)
    stems = [{name.split(".")[0] for name in side} for side in (graph.takes, graph.gives)]
    if "observation" in stems[0] and "action" in stems[1]:
        return ExportedPlayer(graph, settings, observations, actions)
    if len(graph.takes) != 1:
        raise SpecError(f"the model takes {graph.takes}, but it can be given only the observation, {observations}")
    [(name, shape)], first = graph.takes.items(), next(iter(graph.gives))
    return ModelPlayer(lambda batch: graph.run({name: batch})[first], shape, settings, observations, actions)


def _load_keras(path: Path) -> tuple[Callable[[np.ndarray], Any], Shape]:
    import torch

    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "torch"  # Keras has no other way to choose, and reads this once
    import keras

    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, OSError, TypeError) as error:
        raise SpecError(f"{path} is no Keras model that can be loaded safely: {error}") from None
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise SpecError(f"the model takes {model.input_shape} and gives {model.output_shape}, but needs one of each")

    def run(batch: np.ndarray) -> Any:
        with torch.no_grad():
            return keras.ops.convert_to_numpy(model(batch.astype(model.inputs[0].dtype), training=False))

    return run, model.inputs[0].shape[1:]


def _require_shape(verb: str, own: Shape, given: Sequence[int], but: str) -> None:
    if len(own) != len(given) or any(
        isinstance(size, int) and size != other for size, other in zip(own, given, strict=True)
    ):
        raise SpecError(f"the model {verb} shape {tuple(own)}, but {but}")
