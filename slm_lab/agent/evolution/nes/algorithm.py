"""Neuroevolution by natural evolution strategies, and the method of Cuccu, Togelius and Cudré-Mauroux (2019)."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.evolution.base import Evolution, Genomes
from slm_lab.agent.evolution.nes.compressor import Compressor
from slm_lab.agent.evolution.nes.controller import NetController, layer_sizes, layer_widths
from slm_lab.agent.evolution.nes.search import Search, block_sizes, population_size
from slm_lab.agent.evolution.nes.settings import NESSettings
from slm_lab.compute.memory import require_memory
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError, show, under
from slm_lab.storage.state import restore

_MATRIX_COPIES = 3  # at once, while a covariance grows or is saved
_CANDIDATE_COPIES = 4  # the noise, the steps, and two while they are joined and added to the mean


class NES(Evolution):
    """Wierstra et al. (2014). With a compressor, it is "Playing Atari with Six Neurons".

    `coding` holds the dictionary and the backgrounds. Growth replaces its arrays, so a champion keeps its own.
    """

    Settings = NESSettings
    Controller = NetController
    saved = ("search", "coding", "best_fitness", "latest")
    settings: NESSettings

    def __init__(self, settings: NESSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._check_tasks()
        self.coding: Columns = {}
        with under("algorithm", "compressor"):
            self._compressor = settings.compressor and Compressor(settings.compressor, context.states)
        if self._compressor:
            blank = np.zeros((1, *self._compressor.shape), np.uint8)  # until `begin` shows a screen
            self.coding = {"dictionary": blank, "backgrounds": blank[:0]}
        with under("algorithm"):
            self._check_size()
            inputs = 1 if self._compressor else context.states.width
            self.search = Search(settings, layer_sizes(settings, inputs, context.actions), context.rng("search"))
        self.best_fitness: float | None = None
        self.latest: dict[str, float] = {}  # the columns of the generation that was last told
        self._crown(self.search.mean)

    def descend(self) -> None:
        """The champion is the first mean, and its dictionary goes on growing."""
        self.coding = {name: self.champion[name].copy() for name in self.coding}
        inputs = len(self.coding["dictionary"]) if self._compressor else self.context.states.width
        layers = layer_sizes(self.settings, inputs, self.context.actions)
        self.search = Search(self.settings, layers, self.context.rng("search"), self.champion["weights"][0])

    def take_population(self, attributes: dict[str, Any], settings: dict[str, Any]) -> None:
        """The search distribution and the dictionary go on. Candidates are drawn anew, from this run's seed."""
        for key in ("strategy", "variant", "hid_layers", "recurrent"):
            if settings[key] != getattr(self.settings, key):
                raise SpecError(f"the saved population evolved with algorithm.{key} = {show(settings[key])}. Set that.")
        self.coding = {name: array.copy() for name, array in attributes["coding"].items()}
        restore(self.search.blocks, copy.deepcopy(attributes["search"]["blocks"]))
        self.search.draw()

    def begin(self, states: Sequence[np.ndarray]) -> None:
        if (compressor := self._compressor) and not self.context.agent.init_from:
            screens, tasks, none = np.stack(states), np.arange(len(states)), self.coding["backgrounds"][:0]
            plain = compressor.images(screens, tasks, none).reshape(-1, *compressor.shape)
            backgrounds = plain if compressor.settings.subtract_background else none
            first = compressor.images(screens, tasks, backgrounds)[0]
            dictionary = compressor.first_dictionary(first, self.context.rng("dictionary"))
            self.coding = {"dictionary": dictionary, "backgrounds": backgrounds}
            self._crown(self.search.mean)

    def count_candidates(self) -> int:
        return len(self.search.noise[0])

    def pack(self, start: int, stop: int) -> Genomes:
        return {"weights": self.search.candidates[start:stop], **self.coding}

    def tell(self, returns: np.ndarray, findings: Columns) -> None:
        fitness = np.nan_to_num(returns.mean(axis=(1, 2)), nan=-math.inf, neginf=-math.inf)
        best = int(fitness.argmax())
        # Of equal scores the later is the better bet: it comes from a distribution that has learned more.
        if self.best_fitness is None or fitness[best] >= self.best_fitness:
            self.best_fitness = float(fitness[best])
            if self.settings.champion == "best":
                self._crown(self.search.candidates[best])
        self.latest = {"fitness_best": self.best_fitness, "episode_max": float(returns.max())}
        self.latest |= self.search.statistics()
        self.latest |= {"population": len(fitness), "parameters": self.count_parameters()}
        self.search.tell(fitness)
        if self.settings.champion == "mean":
            self._crown(self.search.mean)
        if self._compressor:
            self.latest["centroids"] = len(self.coding["dictionary"])
            self._grow(self._compressor, findings["sample"].reshape(-1, self._compressor.size))
        self.search.draw()

    def report(self) -> dict[str, float]:
        return dict(self.latest)

    def count_parameters(self) -> int:
        return len(self.search.mean)

    def load_weights(self, weights: Columns) -> None:
        """The kernels check no index, so a genome must be known to fit."""
        fits = weights.keys() == {"weights", *self.coding}
        if fits and self._compressor:
            fits = weights["dictionary"].shape[1:] == self._compressor.shape
        if fits:
            inputs = len(weights["dictionary"]) if self._compressor else self.context.states.width
            fits = weights["weights"].shape == (1, sum(layer_sizes(self.settings, inputs, self.context.actions)))
        if not fits:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in sorted(weights.items()))
            advice = "Use the spaces, hid_layers, recurrent and compressor of the run that they come from."
            raise SpecError(f"the saved weights do not fit: they are {shapes}. {advice}")
        super().load_weights(weights)

    def _crown(self, genome: np.ndarray) -> None:
        self.champion = {"weights": genome[None].copy()} | {name: array.copy() for name, array in self.coding.items()}

    def _grow(self, compressor: Compressor, images: np.ndarray) -> None:
        """A new centroid is a new input, whose weights go after those of the old inputs."""
        before = len(self.coding["dictionary"])
        self.coding["dictionary"] = compressor.train(images, self.coding["dictionary"])
        if added := len(self.coding["dictionary"]) - before:
            width = layer_widths(self.settings, self.context.actions)[0]
            self.search.grow(before * width, added * width)

    def _check_tasks(self) -> None:
        first, *others = (groups[0] for groups in self.context.tasks().values())
        if others:
            spaces = [
                f"{task.env_name} has {task.states.space} and {task.actions.space}" for task in (first, others[0])
            ]
            advice = "They must agree in spaces, masks and frame_op_len. Give each an agent of its own."
            raise SpecError(f"NES plays all its environments with one net, but {', and '.join(spaces)}. {advice}")

    def _check_size(self) -> None:
        settings = self.settings
        inputs = settings.compressor.max_centroids if settings.compressor else self.context.states.width
        layers = layer_sizes(settings, inputs, self.context.actions)
        size = max(block_sizes(settings, layers))
        if settings.strategy != "snes":
            fewer = "a lower max_centroids" if settings.compressor else "a compressor"
            what = f'a full covariance is too large. Use "snes", smaller hid_layers or {fewer}: {size:,} parameters'
            require_memory(_MATRIX_COPIES * 8 * size**2, what, "strategy")
        count, parameters = population_size(settings, size), sum(layers)
        key = "hid_layers" if parameters > count else "population" if settings.population else "rescale_popsize"
        what = f"{count:,} candidates of {parameters:,} parameters"
        require_memory(_CANDIDATE_COPIES * 8 * count * parameters, what, key)
