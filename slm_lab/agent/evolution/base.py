"""What evolutionary algorithms have in common: they offer candidates, and take their returns."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field

from slm_lab.agent.algorithm.base import Algorithm, Report
from slm_lab.agent.blocks import AgentBlocks, AlgorithmSettings
from slm_lab.agent.context import Context
from slm_lab.space.actions import ActionCodec
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Whole
from slm_lab.storage.state import restore

Genomes = Columns  # some individuals as flat arrays: all that a worker or a policy file needs to play them
FITNESS: dict[str, Callable[..., Any]] = {
    "fitness_min": np.min,
    "fitness_mean": np.mean,
    "fitness_max": np.max,
    "fitness_std": np.std,
}


def episode_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(2**31, size=count)


class EvolutionSettings(AlgorithmSettings):
    episodes: Annotated[Count, Field(le=10_000)] = 1
    """Episodes that score an individual in each environment. All of a generation get the same seeds."""
    random_steps: Whole = 0
    """Random actions that open each scoring episode. Their rewards count, and so do they towards `env.max_t`."""

    def may_change(self, key: str) -> bool:
        return False  # every key shapes the population and its scores


class Controller:
    """Some individuals at play. Row `r` of a group is played by individual `who[r]` of `genomes`.

    What a row does depends only on its individual, its seed and what it has seen in its episode. No other row may
    change it, even in the last digit. The arrays that change during play are named in `saved`.
    """

    saved: tuple[str, ...] = ()

    def __init__(
        self, settings: EvolutionSettings, states: StateCodec, actions: ActionCodec, genomes: Genomes, who: np.ndarray
    ) -> None:
        self.settings, self.states, self.actions, self.genomes, self.who = settings, states, actions, genomes, who

    def begin(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        """Start an episode in the rows with these indices, each with its seed."""
        raise NotImplementedError

    def act(self, percept: Columns, rows: np.ndarray, action: np.ndarray) -> None:
        """Fill `action` for the rows with these indices, from the percept's "state" and any "mask"."""
        raise NotImplementedError

    def findings(self) -> Columns:
        """What `tell` is to know of each row's episode besides its return, a row each."""
        return {}

    def play(self, group: Group, seeds: Callable[[Group, np.ndarray], np.ndarray]) -> None:
        """Act for the due rows. `seeds` gives those of the rows that start an episode."""
        due = group.rows.due.nonzero()[0]
        if len(fresh := due[group.assembler.length[due] == 0]):
            self.begin(fresh, seeds(group, fresh))
        self.act(group.rows.percept, due, group.rows.action)


class Evolution(Algorithm):
    """It always has a generation of candidates ready. Only `tell` changes it, so scoring can stop at any point.

    Each of its environments is a task. The champion acts for it everywhere but in scoring, and is its weights.
    """

    Settings = EvolutionSettings
    settings: EvolutionSettings
    evolves = True
    saved: ClassVar[tuple[str, ...]] = ("generation",)
    transient = ("champion", "_controllers")  # `get_state` has them
    Controller: ClassVar[type[Controller]]
    champion: Genomes  # one individual. There is one from the start.

    def __init__(self, settings: EvolutionSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._controllers: WeakKeyDictionary[Group, Any] = WeakKeyDictionary()
        self.generation = 0  # how many have been told
        self._fitness = np.full((len(context.envs), len(FITNESS)), np.nan)  # of the latest candidates, in each task

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        if agent.init_from and not (agent.frozen or agent.init_from.population) and cls.descend is Evolution.descend:
            problem = f"{cls.__name__} has no descend method, so its population cannot start from a champion"
            raise SpecError(f'{problem}. Add "frozen": true to play it, or resume that run.', "init_from")

    def descend(self) -> None:
        """Before `begin`: make the first generation from `champion`, which another run has evolved."""
        raise NotImplementedError

    def begin(self, states: Sequence[np.ndarray]) -> None:
        """Before the first generation: be shown the state after a reset, for each of `context.groups`."""

    def count_candidates(self) -> int:
        """How many individuals are to be scored in this generation."""
        raise NotImplementedError

    def pack(self, start: int, stop: int) -> Genomes:
        """The candidates from `start` to `stop`. Nothing may change the arrays afterwards."""
        raise NotImplementedError

    def tell(self, returns: np.ndarray, findings: Columns) -> None:
        """Update the champion and `report`, and breed. `generation` is raised afterwards.

        `returns` is [candidate, task, episode], and each of the controllers' `findings` starts with those axes.
        """
        raise NotImplementedError

    def take_generation(self, returns: np.ndarray, findings: Columns) -> None:
        self._fitness = np.stack([statistic(returns.mean(2), axis=0) for statistic in FITNESS.values()], axis=1)
        self.tell(returns, findings)
        self.generation, self.champion = self.generation + 1, dict(self.champion)

    def reports(self, groups: list[Group]) -> list[Report]:
        """What the algorithm's own `report` says of fitness takes the place of these figures."""
        if self.context.agent.frozen:
            return [{}] * len(groups)
        fitness = [dict(zip(FITNESS, self._fitness[group.e].tolist(), strict=True)) for group in groups]
        return [
            {"generation": self.generation} | figures | told
            for figures, told in zip(fitness, super().reports(groups), strict=True)
        ]

    @property
    def updates(self) -> int:
        return self.generation

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                self._controller(group).play(group, lambda _, rows: episode_seeds(rng, len(rows)))

    def weights(self) -> Columns:
        return self.champion

    def load_weights(self, weights: Columns) -> None:
        self.champion = {name: np.array(array) for name, array in weights.items()}

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"champion": dict(self.champion), "playing": self._playing()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.load_weights(state["champion"])
        restore(self._playing(), state["playing"])

    def _playing(self) -> list[Any]:
        """Only a frozen agent plays in the session's own groups."""
        return [self._controller(group) for group in self.context.groups if self.context.agent.frozen]

    def _controller(self, group: Group) -> Any:
        """A new champion is a new dict, and so gets a new controller."""
        if group not in self._controllers or self._controllers[group].genomes is not self.champion:
            everywhere = np.zeros(len(group.rows), np.int64)
            codecs = group.states, group.actions
            self._controllers[group] = self.Controller(self.settings, *codecs, self.champion, everywhere)
        return self._controllers[group]
