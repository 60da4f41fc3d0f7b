"""Playing with an ONNX or a Keras model."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.dataset.behavior import Behavior
from slm_lab.dataset.episode import Padding, has_channels_last
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.env.info import flat_mask
from slm_lab.space.leaves import OUTLINES, SPACES, leaves, nest, outlines, pick
from slm_lab.space.observations import MASK
from slm_lab.spec.errors import RunError, SpecError

Shape = Sequence[int | str | None]  # without the batch axis. A size that is no number is free.


class ModelBehavior(Behavior):
    """A model with one input. It gives a score for each discrete action, or else the action itself."""

    def __init__(
        self, run: Callable[[np.ndarray], Any], takes: Shape, settings: ExtractSettings, observations: Any, actions: Any
    ) -> None:
        self._run, self._settings, self._actions = run, settings, actions
        if observations.shape is None or not isinstance(actions, spaces.Discrete | spaces.Box):
            raise SpecError(f"a model needs one array in and one out, but the spaces are {observations} and {actions}")
        self._padding: Padding | None = None
        example = self._prepare(np.zeros(observations.shape, observations.dtype))
        sides: Any = takes[:2] if has_channels_last(example.shape) and not settings.channels_first else takes[1:]
        if len(observations.shape) == len(takes) == 3 and all(isinstance(side, int) for side in sides):
            with suppress(SpecError):  # a frame that is too large is refused below, with the model's shape
                self._padding = Padding(observations.shape, sides)
        given = self._prepare(np.zeros(observations.shape, observations.dtype))
        wrong = (
            isinstance(size, int) and size != given_size for size, given_size in zip(takes, given.shape, strict=False)
        )
        if len(takes) != given.ndim or any(wrong):
            raise SpecError(f"the model takes shape {tuple(takes)}, but the observations have shape {example.shape}")
        try:
            output = np.asarray(run(given[None]))[0]
        except Exception as error:  # the errors of these libraries have no common base
            raise SpecError(f"the model cannot be run on a batch of shape {given[None].shape}: {error}") from None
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


class ExportedPlayer(Behavior):
    """A graph that `export` wrote, with its masks and its state."""

    def __init__(self, graph: "_Graph", settings: ExtractSettings, observations: Any, actions: Any) -> None:
        self._graph, self._actions = graph, actions
        for key in settings.changed("sample", "outputs", "channels_first", "scale"):
            raise SpecError("has no effect on an exported policy, which gives actions. Use the run itself.", key)
        self._inputs, self._outputs = (
            {".".join([role, *map(str, path)]): (path, leaf) for path, leaf in leaves(space, role)}
            for role, space in (("observation", observations), ("action", actions))
        )
        if json.loads(graph.metadata[OUTLINES]) != outlines(observations, actions):
            raise SpecError(
                f"the model is for {graph.metadata[SPACES]}, but the spaces are {observations} and {actions}"
            )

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
        self.takes: dict[str, Any] = {port.name: port.shape[1:] for port in inputs}
        self.gives: dict[str, Any] = {port.name: port.shape[1:] for port in self._session.get_outputs()}
        names = {"float": "float32", "double": "float64"}
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        self._types = {port.name: names.get(port.type[7:-1], port.type[7:-1]) for port in inputs}  # tensor(float)

    def run(self, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        found = self._session.run(None, {name: feed[name].astype(dtype) for name, dtype in self._types.items()})
        return dict(zip(self.gives, found, strict=True))


def load_model(source: Any, settings: ExtractSettings, observations: Any, actions: Any) -> Behavior:
    """From a path, or from a Keras model itself."""
    if not isinstance(path := source, Path):
        return ModelBehavior(*_keras_runner(source), settings, observations, actions)
    package, extra = ("onnxruntime", "onnx") if path.suffix.lower() == ".onnx" else ("keras", "keras")
    if not path.is_file():
        raise SpecError(f"there is no model at {path}")
    if not find_spec(package):
        raise SpecError(f'{path.name} needs an extra: pip install ".[{extra}]"')
    if extra == "keras":
        return load_model(_load_keras(path), settings, observations, actions)
    graph = _Graph(path)
    if OUTLINES in graph.metadata:
        return ExportedPlayer(graph, settings, observations, actions)
    if len(graph.takes) != 1:
        raise SpecError(f"the model takes {graph.takes}, but it can be given only the observation, {observations}")
    [(name, shape)], first = graph.takes.items(), next(iter(graph.gives))
    return ModelBehavior(lambda batch: graph.run({name: batch})[first], shape, settings, observations, actions)


def _load_keras(path: Path) -> Any:
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "torch"  # Keras has no other way to choose, and reads this once
    import keras

    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, OSError, TypeError) as error:
        raise SpecError(f"{path} is no Keras model that can be loaded safely: {error}") from None


def _keras_runner(model: Any) -> tuple[Callable[[np.ndarray], Any], Shape]:
    import keras
    import torch

    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise SpecError(f"the model takes {model.input_shape} and gives {model.output_shape}, but needs one of each")

    def run(batch: np.ndarray) -> Any:
        with torch.no_grad():
            return keras.ops.convert_to_numpy(model(batch.astype(model.inputs[0].dtype), training=False))

    return run, model.inputs[0].shape[1:]
