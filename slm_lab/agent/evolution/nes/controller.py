"""Small nets at play, each row with its own weights.

A genome is its layers in order. A layer is a row-major matrix with a column for each neuron, and a row for each input,
then for each of its own neurons if it is recurrent, then for the bias.
"""

import math
import zlib
from itertools import pairwise

import numba
import numpy as np

from slm_lab.agent.evolution import splitmix
from slm_lab.agent.evolution.base import Controller, Genomes
from slm_lab.agent.evolution.nes.compressor import Compressor
from slm_lab.agent.evolution.nes.settings import NESSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns


def layer_widths(settings: NESSettings, actions: ActionCodec) -> list[int]:
    """The last layer has a neuron for each discrete choice, then for each continuous entry."""
    return [*settings.hid_layers, sum(actions.branches) + actions.continuous]


def layer_sizes(settings: NESSettings, inputs: int, actions: ActionCodec) -> list[int]:
    """The parameters in each layer."""
    widths = pairwise([inputs, *layer_widths(settings, actions)])
    return [(before + settings.recurrent * width + 1) * width for before, width in widths]


class NetController(Controller):
    """Genomes are "weights" [individual, parameter], and with a compressor one "dictionary" and its "backgrounds"."""

    settings: NESSettings
    saved = ("neurons", "sample", "seen", "draws")

    def __init__(
        self, settings: NESSettings, states: StateCodec, actions: ActionCodec, genomes: Genomes, who: np.ndarray
    ) -> None:
        super().__init__(settings, states, actions, genomes, who)
        self._widths = np.array(layer_widths(settings, actions))
        self._branches = np.array(actions.branches, np.int64)
        self._all_legal = np.ones((len(who), sum(actions.branches)), bool)
        self._compressor = settings.compressor and Compressor(settings.compressor, states)
        self.neurons = np.zeros((len(who), self._widths.sum()))  # the latest outputs of every layer
        # One image of each row's episode, how many it was chosen from, and the generator's state.
        self.sample = np.zeros((len(who), self._compressor.size if self._compressor else 0), np.uint8)
        self.seen, self.draws = np.zeros((2, len(who)), np.uint64)

    def begin(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.neurons[rows] = self.sample[rows] = self.seen[rows] = 0
        if self._compressor:
            # A generation shares its seeds. Its individuals should not all sample the same step.
            for row, seed in zip(rows, seeds, strict=True):
                self.draws[row] = zlib.crc32(self.genomes["weights"][self.who[row]].tobytes()) << 32 ^ int(seed)

    def act(self, percept: Columns, rows: np.ndarray, action: np.ndarray) -> None:
        if not len(rows):
            return
        if self._compressor:
            images = self._compressor.images(percept["state"], rows, self.genomes["backgrounds"])
            _keep_one(images, rows, self.sample, self.seen, self.draws)
            inputs = self._compressor.encode(images, self.genomes["dictionary"])
        else:
            inputs = _features(self.states, percept["state"][rows])
        kind = self.settings.recurrent, self.settings.activation == "logistic"
        outputs = _forward(inputs, rows, self.genomes["weights"], self.who, self._widths, *kind, self.neurons)
        _choose(outputs, rows, self._branches, percept.get("mask", self._all_legal), self.actions.bounded, action)

    def findings(self) -> Columns:
        return {"sample": self.sample.copy()} if self._compressor else {}


def _features(codec: StateCodec, states: np.ndarray) -> np.ndarray:
    """[row, feature], with images divided by their upper bound, as every net sees them."""
    if codec.floats == codec.frame_width:
        return states.reshape(len(states), -1)
    frames, start = states.reshape(len(states) * codec.frames, -1), 3 * codec.floats
    scaled = [frames[:, start + part.start : start + part.stop] / part.divisor for part in codec.parts if part.highest]
    return np.concatenate([codec.float_entries(frames), *scaled], axis=1).reshape(len(states), -1)


@numba.njit(cache=True)
def _keep_one(images: np.ndarray, rows: np.ndarray, sample: np.ndarray, seen: np.ndarray, draws: np.ndarray) -> None:
    """Reservoir sampling: an episode's t-th image replaces the one held with probability 1/t."""
    for index, row in enumerate(rows):
        seen[row] += np.uint64(1)
        draws[row] += splitmix.INCREMENT
        if splitmix.output(draws[row]) % seen[row] == 0:
            sample[row] = images[index]


@numba.njit(cache=True)
def _add_weighted(sums: np.ndarray, inputs: np.ndarray, genome: np.ndarray, start: int) -> int:
    """Add inputs × the matrix that begins at `start`, in a fixed order. Returns where that matrix ends."""
    for value in inputs:
        if value:
            weights = genome[start : start + len(sums)]
            for neuron in range(len(sums)):
                sums[neuron] += value * weights[neuron]
        start += len(sums)
    return start


@numba.njit(cache=True)
def _forward(
    inputs: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    who: np.ndarray,
    widths: np.ndarray,
    recurrent: bool,
    logistic: bool,
    neurons: np.ndarray,
) -> np.ndarray:
    """Update `neurons`. Returns the last layer's sums before their activation, which would round large ones equal."""
    outputs, room = np.empty((len(rows), widths[-1])), np.empty(widths.max())
    for index, row in enumerate(rows):
        genome, start, first = weights[who[row]], 0, 0
        for layer, width in enumerate(widths):
            sums, activations = room[:width], neurons[row, first : first + width]
            sums[:] = 0
            if layer:
                start = _add_weighted(sums, neurons[row, first - widths[layer - 1] : first], genome, start)
            else:
                start = _add_weighted(sums, inputs[index], genome, start)
            if recurrent:
                start = _add_weighted(sums, activations, genome, start)
            for neuron in range(width):
                sums[neuron] += genome[start + neuron]
                activations[neuron] = 1 / (1 + math.exp(-sums[neuron])) if logistic else math.tanh(sums[neuron])
            start, first = start + width, first + width
        for neuron in range(widths[-1]):
            outputs[index, neuron] = room[neuron]
    return outputs


@numba.njit(cache=True)
def _choose(
    outputs: np.ndarray,
    rows: np.ndarray,
    branches: np.ndarray,
    mask: np.ndarray,
    bounded: np.ndarray,
    action: np.ndarray,
) -> None:
    """The legal choice with the largest output in each branch. Bounded entries go through tanh."""
    for index, row in enumerate(rows):
        activations, first = outputs[index], 0
        for branch, count in enumerate(branches):
            best = first
            for choice in range(first + 1, first + count):
                if mask[row, choice] and (activations[choice] > activations[best] or not mask[row, best]):
                    best = choice
            action[row, branch], first = best - first, first + count
        for entry, squashed in enumerate(bounded):
            action[row, len(branches) + entry] = (
                math.tanh(activations[first + entry]) if squashed else activations[first + entry]
            )
