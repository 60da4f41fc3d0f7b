"""The size and shape of one individual."""

import numpy as np

from slm_lab.agent.evolution.tpg.graph import ATOMIC, Graph
from slm_lab.agent.evolution.tpg.instructions import NAMES, OPERATION
from slm_lab.agent.evolution.tpg.machine import Machine


def describe(graph: Graph, machine: Machine) -> dict[str, float]:
    """Of a graph whose youngest team reaches all the others. Only the programs that can run are counted."""
    runs = np.stack([np.ones(graph.learners, bool), (graph.targets == ATOMIC) & (machine.outputs > 0)], 1).ravel()
    program = graph.program_of()
    counts = np.bincount(program * len(NAMES) + graph.code[:, OPERATION], minlength=len(runs) * len(NAMES))
    counts = counts.reshape(len(runs), -1)[runs]  # [program, operation]
    columns: dict[str, float] = {"teams": graph.teams, "learners": graph.learners, **path_depths(graph)}
    columns["live_instructions"] = int((machine.live(graph) & runs[program]).sum())
    for name, column in {
        "instructions": counts.sum(1),
        **{NAMES[at]: counts[:, at] for at in machine.operations},
    }.items():
        statistics = {"total": column.sum(), "min": column.min(), "max": column.max(), "mean": column.mean()}
        columns |= {f"{name}_{statistic}": value.item() for statistic, value in statistics.items()}
    return columns


def path_depths(graph: Graph) -> dict[str, float]:
    """Over every path from the youngest team to a team. That team alone is a path of depth 1.

    There may be exponentially many, so they are counted team by team: each points only at older ones.
    """
    paths, depths, deepest = np.ones((3, graph.teams))  # from each team: how many, the sum of their depths, the most
    for team in range(graph.teams):
        targets = graph.targets[graph.team(team)]
        targets = targets[targets != ATOMIC]
        paths[team] += paths[targets].sum()
        depths[team] = paths[team] + depths[targets].sum()
        deepest[team] += deepest[targets].max(initial=0)
    return {"depth_max": int(deepest[-1]), "depth_mean": float(depths[-1] / paths[-1]), "paths": float(paths[-1])}
