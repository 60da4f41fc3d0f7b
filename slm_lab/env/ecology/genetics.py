"""Genomes, and the reward networks that they stand for.

A genome lists, layer by layer, each neuron's weights and then its bias.
"""

from collections.abc import Sequence
from itertools import pairwise

import numba
import numpy as np

from slm_lab.env.ecology.rules import Rules

Layer = tuple[np.ndarray, np.ndarray]  # weights [..., outputs, inputs] and biases [..., outputs]


def encode(layers: Sequence[Layer]) -> np.ndarray:
    """The genome of a network. Leading axes are kept, for many networks at once."""
    neurons = [np.concatenate([weights, biases[..., None]], -1) for weights, biases in layers]
    return np.concatenate(
        [layer.reshape(*layer.shape[:-2], layer.shape[-2] * layer.shape[-1]) for layer in neurons], -1
    )


def decode(genome: np.ndarray, widths: Sequence[int]) -> list[Layer]:
    """The reverse of `encode`. `widths` are those of the input, and of each layer's output."""
    layers, start = [], 0
    for inputs, outputs in pairwise(widths):
        stop = start + outputs * (inputs + 1)
        neurons = genome[..., start:stop].reshape(*genome.shape[:-1], outputs, inputs + 1)
        layers.append((neurons[..., :-1], neurons[..., -1]))
        start = stop
    return layers


def random_genomes(rules: Rules, count: int, rng: np.random.Generator) -> np.ndarray:
    mean, deviation = rules.reward_weight_mean, rules.reward_weight_stddev
    return encode(
        [
            (rng.normal(mean, deviation, (count, outputs, inputs)), np.zeros((count, outputs)))
            for inputs, outputs in pairwise(rules.widths)
        ]
    )


def offspring(rules: Rules, heads: np.ndarray, tails: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One-point crossover of each initiator's genome with its partner's, then mutation. All are [children, genes]."""
    count, genes = heads.shape
    if not rules.inherit:
        return random_genomes(rules, count, rng)
    crossed = np.where(np.arange(genes) < rng.integers(1, genes, (count, 1)), heads, tails)
    return crossed + (rng.random(heads.shape) < rules.mut_p) * rng.normal(0, rules.mut_sigma, heads.shape)


@numba.njit(cache=True)
def rewards_for(
    actions: np.ndarray,
    slots: np.ndarray,
    genomes: np.ndarray,
    windows: np.ndarray,
    health: np.ndarray,
    input_sizes: np.ndarray,
    widths: np.ndarray,
) -> np.ndarray:
    """What the network in each of N slots gives for each of its actions [N, K].

    `windows` is flat for each slot. `health` is [2, N]: before eating, and after.
    """
    seen, choices, feelings = input_sizes
    rewards, inputs = np.empty(actions.shape), widths[0]
    common, below, above = np.empty(widths[1]), np.empty(widths[1]), np.empty(widths[1])
    for index, slot in enumerate(slots):
        genome = genomes[slot]
        for neuron in range(widths[1]):  # all of the first layer that does not depend on the action
            first = neuron * (inputs + 1)
            total = genome[first + inputs]
            for entry in range(seen):
                total += genome[first + entry] * windows[slot, entry]
            for entry in range(feelings):
                total += genome[first + seen + choices + entry] * health[entry, index]
            common[neuron] = total
        for column in range(actions.shape[1]):
            for neuron in range(widths[1]):
                weight = genome[neuron * (inputs + 1) + seen + actions[index, column]] if choices else 0.0
                below[neuron] = common[neuron] + weight
            first = widths[1] * (inputs + 1)
            for layer in range(1, len(widths) - 1):
                for neuron in range(widths[layer + 1]):
                    total = genome[first + widths[layer]]
                    for entry in range(widths[layer]):
                        total += genome[first + entry] * max(below[entry], 0.0)
                    above[neuron] = total
                    first += widths[layer] + 1
                below, above = above, below
            rewards[index, column] = below[0]
    return rewards
