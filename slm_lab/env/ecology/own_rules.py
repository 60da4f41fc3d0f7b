"""Rules of the user's own, which a spec adds to a world."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from slm_lab.env.ecology.rules import Rules
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.spec.registry import import_object
from slm_lab.spec.settings import NamedCall
from slm_lab.storage.attributes.snapshots import Attributes, Snapshot, attribute_names


class WorldView(Protocol):
    """What a rule may use of the world."""

    rules: Rules
    rng: np.random.Generator
    frame: int
    growth: float  # the chance that a bare cell grows food
    food: np.ndarray  # [x, y]
    living: np.ndarray  # their slots
    creatures: np.ndarray  # a record for each slot
    genomes: np.ndarray  # [slot, gene]


class WorldRule:
    """Every method is optional. Draw from `world.rng`, so that a seed gives one run. Attributes are saved."""

    def before_step(self, world: WorldView) -> None:
        """Before anyone moves. `world.frame` is already that of this step."""

    def on_birth(self, world: WorldView, children: np.ndarray, parents: np.ndarray) -> None:
        """The slots of this step's children [N], and those of their parents [N, 2]."""

    def before_ageing(self, world: WorldView) -> None:
        """After the rewards. Those whose health is then 0 or less die in this step."""

    def figures(self, world: WorldView) -> Mapping[str, float]:
        """Columns of `population.csv`. They have the same names every time."""
        return {}


class OwnRules:
    """The rules that a spec names, in its order."""

    def __init__(self, entries: Sequence[NamedCall]) -> None:
        self.each = [_built(entry, index) for index, entry in enumerate(entries)]
        self._attributes = [Attributes(rule, {}) for rule in self.each]

    def figures(self, world: WorldView, taken: Mapping[str, Any]) -> dict[str, float]:
        """No rule may use a name that is `taken`, or that another has."""
        figures: dict[str, float] = {}
        for rule in self.each:
            for name, value in rule.figures(world).items():
                if name in taken or name in figures:
                    raise RunError(f"{type(rule).__name__} gives the figure {name}, but population.csv already has one")
                figures[name] = float(value)
        return figures

    def get_state(self) -> list[Snapshot]:
        snapshots = [attributes.snapshot({}, with_unchanged=True) for attributes in self._attributes]
        for rule, snapshot in zip(self.each, snapshots, strict=True):
            unsaved = [
                *snapshot.out_of_reach,
                *(path for path, entry in snapshot.entries.items() if "unsaved" in entry),
            ]
            if lost := ", ".join(filter(None, [attribute_names(unsaved), *snapshot.lost])):
                raise RunError(
                    f"{type(rule).__name__}'s {lost} cannot be saved. Keep its state in plain values and arrays."
                )
        return snapshots

    def set_state(self, state: list[dict[str, Any]]) -> None:
        for attributes, saved in zip(self._attributes, state, strict=True):
            attributes.load(Snapshot.of(saved))


def _built(entry: NamedCall, index: int) -> WorldRule:
    with under("rules", index):
        found = import_object(entry.name) if ":" in entry.name else None
        if not (isinstance(found, type) and issubclass(found, WorldRule)):
            raise SpecError(f"{entry.name} should be module:Class, for a subclass of slm_lab.WorldRule")
        try:
            return found(**copy.deepcopy(entry.kwargs))
        except TypeError as error:
            raise SpecError(f"{entry.name} cannot be built with these arguments: {error}") from error
