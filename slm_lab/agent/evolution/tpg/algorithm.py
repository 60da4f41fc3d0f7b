"""Tangled Program Graphs (Kelly and Heywood 2017, doi:10.1007/978-3-319-55696-3_5)."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.evolution.base import FITNESS, Evolution, Genomes
from slm_lab.agent.evolution.tpg.controller import GraphController
from slm_lab.agent.evolution.tpg.graph import Graph
from slm_lab.agent.evolution.tpg.inputs import Inputs
from slm_lab.agent.evolution.tpg.machine import Machine
from slm_lab.agent.evolution.tpg.selection import pick_champion, rank
from slm_lab.agent.evolution.tpg.settings import TPGSettings
from slm_lab.agent.evolution.tpg.statistics import describe
from slm_lab.agent.evolution.tpg.variation import Breeder
from slm_lab.compute.memory import require_memory
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import SpecError, show

log = logging.getLogger(__name__)

# With other values of these, the same programs would play differently.
RULES = ("registers", "keep_registers", "real_actions", "pack_rgb", "memory_writes", "memory_rows")
_ROWS = 256  # the most that play at once, unless `num_envs` says otherwise


class TPG(Evolution):
    """Evolves teams of bidding programs. The winner of a team's bids either acts, or hands over to another team."""

    Settings = TPGSettings
    Controller = GraphController
    saved = ("graph", "scores", "spread", "scorings", "rivals", "candidates", "fitness", "measures", "rng")
    settings: TPGSettings

    def __init__(self, settings: TPGSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.machine, self.rng = Machine(settings, [group.actions for group in context.groups]), context.rng("breeding")
        self._require_room()
        self._found(Graph.empty())
        tasks = len(context.envs)
        self.fitness = np.zeros((0, tasks))  # the scores of the latest generation's rivals
        self.measures: dict[str, float] = {}
        self._crown(0)
        idle = settings.changed("selection") * (tasks == 1)
        idle += settings.changed("initial_action_program_size", "p_action_program") * (not self.machine.outputs)
        if idle:
            log.warning("These keys of TPG have no effect in these environments: %s.", ", ".join(idle))

    def descend(self) -> None:
        """The champion's graph joins the random teams of the first generation."""
        self._require_same_registers()
        self._found(self.machine.unpack(self.champion), self.champion["roots"].tolist())

    def take_population(self, attributes: dict[str, Any], settings: dict[str, Any]) -> None:
        """Every team is scored anew, since the environments may be others."""
        self._require_same_registers()
        self._start_with(Graph.of(attributes["graph"]), attributes["rivals"].tolist())

    def _require_same_registers(self) -> None:
        if tuple(self.champion["registers"]) != self.machine.registers:
            raise SpecError("the saved champion evolved for actions of other sizes too. Use that run's environments.")

    def _found(self, inherited: Graph, roots: Sequence[int] = ()) -> None:
        graph = Breeder(self.settings, self.machine, inherited, self.rng).found()
        self._start_with(graph, [*roots, *range(inherited.teams, graph.teams)])

    def _start_with(self, graph: Graph, rivals: Sequence[int]) -> None:
        self.graph, teams, tasks = graph, graph.teams, len(self.context.envs)
        self.scores, self.spread = np.zeros((2, teams, tasks))  # each team's mean, and its squared deviations from it
        self.scorings = np.zeros(teams, np.int64)
        self.rivals = np.array(rivals)  # the roots and the elites
        self.candidates = self.rivals.copy()  # those of them that are not skipped

    def count_candidates(self) -> int:
        return len(self.candidates)

    def pack(self, start: int, stop: int) -> Genomes:
        return self.machine.pack(self.graph, self.candidates[start:stop])

    def tell(self, returns: np.ndarray, findings: Columns) -> None:
        settings, rivals = self.settings, self.rivals
        self._record(returns.mean(2))
        self.fitness = scores = self.scores[rivals]
        ranking = rivals[rank(scores, settings.selection, self.rng)]
        evidence = scores, self.spread[rivals], self.scorings[rivals]
        champion = rivals[pick_champion(*evidence, settings.scorings, settings.selection)]
        self._crown(champion)
        self._measure(champion)

        best = np.append(champion, rivals[scores.argmax(0)])
        elites = best if settings.elites else best[:0]
        kept = self._survivors(ranking, elites)
        place = np.cumsum(kept) - 1  # of each survivor, once the others are gone
        leaders = [place[team] for team in dict.fromkeys([*best.tolist(), *ranking.tolist()]) if kept[team]]
        breeder = Breeder(settings, self.machine, self.graph.only(kept), self.rng)
        self.graph = breeder.breed(place[rivals[kept[rivals]]], self.generation)

        self.scores, self.spread, self.scorings = (
            np.concatenate([array[kept], np.zeros((self.graph.teams - kept.sum(), *array.shape[1:]), array.dtype)])
            for array in (self.scores, self.spread, self.scorings)
        )
        self.rivals = np.union1d(self.graph.is_root().nonzero()[0], place[elites])
        due = self.scorings < settings.scorings
        due[np.array(leaders, np.int64)[np.isin(leaders, self.rivals)][: settings.rescore_best]] = True
        self.candidates = self.rivals[due[self.rivals]]

    def report(self) -> dict[str, float]:
        return self.measures

    def reports(self, groups: list[Group]) -> list[dict[str, Any]]:
        """Fitness is over all the rivals, as the candidates leave out the survivors that are skipped."""
        rows = super().reports(groups)
        for row, group in zip(rows, groups, strict=True) if self.measures else ():
            scores = self.fitness[:, group.e]
            row.update({name: float(statistic(scores)) for name, statistic in FITNESS.items()})
        return rows

    def load_weights(self, weights: Columns) -> None:
        if "rules" not in weights:
            raise SpecError("the saved weights do not fit: they are not those of TPG")
        theirs, rules = json.loads(weights["rules"].tobytes()), self._rules()
        for key in RULES:
            if theirs[key] != rules[key]:
                raise SpecError(f"the saved champion evolved with algorithm.{key} = {show(theirs[key])}. Set that.")
        for group, task in zip(self.context.groups, rules["tasks"], strict=True):
            if task not in theirs["tasks"]:
                evolved = f"it evolved for {show(theirs['tasks'])}"
                raise SpecError(f"the saved champion does not fit {group.env_name}, with {task}: {evolved}")
        super().load_weights(weights)

    def _require_room(self) -> None:
        """By the first generation's mean sizes. An instruction is 16 bytes, and selection makes two copies of it."""
        settings = self.settings
        learners = settings.population * (2 + settings.initial_team_size) // 2
        lines = (
            settings.initial_program_size + settings.initial_action_program_size * bool(self.machine.outputs)
        ) // 2 + 1
        pairs = settings.population**2 * (len(self.context.envs) + 1) if settings.selection.startswith("pareto") else 0
        what = f"{settings.population:,} teams, with about {learners * lines:,} instructions,"
        require_memory(3 * 16 * learners * lines + pairs, what, "algorithm", "population")
        cells = settings.registers * (settings.initial_team_size + settings.memory_rows * bool(settings.memory_writes))
        key = "memory_rows" if settings.memory_writes and settings.memory_rows > settings.registers else "registers"
        require_memory(8 * cells * _ROWS, f"the registers and memories of {_ROWS} individuals", "algorithm", key)

    def _record(self, scores: np.ndarray) -> None:
        """Welford's update, under which equal scores stay exactly equal."""
        teams = self.candidates
        self.scorings[teams] += 1
        surprise = scores - self.scores[teams]
        self.scores[teams] += surprise / self.scorings[teams, None]
        self.spread[teams] += surprise * (scores - self.scores[teams])

    def _survivors(self, ranking: np.ndarray, elites: np.ndarray) -> np.ndarray:
        """Whether each team stays. Only roots go, so no pointer is left dangling."""
        roots = ranking[self.graph.is_root()[ranking]]
        count = min(max(int(self.settings.gap * len(roots)), 1), len(ranking) - 1)
        kept = np.ones(self.graph.teams, bool)
        kept[roots[~np.isin(roots, elites)][::-1][:count]] = False
        return kept

    def _crown(self, team: int) -> None:
        rules = np.frombuffer(json.dumps(self._rules()).encode(), np.uint8).copy()
        self.champion = self.machine.pack(self.graph, np.array([team])) | {"rules": rules}

    def _rules(self) -> dict[str, Any]:
        """What a champion needs to find again, wherever it is loaded."""
        tasks = [
            f"{Inputs(group.states, self.settings.pack_rgb).count} inputs, choices {list(group.actions.branches)} "
            f"and {group.actions.continuous} continuous actions"
            for group in self.context.groups
        ]
        return {key: getattr(self.settings, key) for key in RULES} | {"tasks": tasks}

    def _measure(self, champion: int) -> None:
        graph = self.graph
        figures = {"fitness": float(self.scores[champion].mean())}
        figures |= describe(graph.below(np.array([champion]))[0], self.machine)
        self.measures = {"teams": graph.teams, "roots": int(graph.is_root().sum()), "learners": graph.learners}
        self.measures |= {f"champion_{name}": value for name, value in figures.items()}
