"""What an algorithm and its memory are told about the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slm_lab.compute.compiler import Compiler
from slm_lab.space.actions import ActionCodec
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.seeds import stream
from slm_lab.spec.errors import SpecError


@dataclass(frozen=True)
class Context:
    """One agent's place in a session."""

    agent: Any  # its block of the spec: `algorithm`, `memory`, `net`
    groups: Sequence[Group]
    envs: Sequence[Any]  # the settings of each group's environment
    seed: int
    compiler: Compiler

    @property
    def states(self) -> StateCodec:
        return self.groups[0].states

    @property
    def actions(self) -> ActionCodec:
        return self.groups[0].actions

    @property
    def rows(self) -> int:
        """How many copies of environments the agent acts in."""
        return sum(len(group.rows) for group in self.groups)

    @property
    def max_frame(self) -> int:
        """The budgets of its environments, summed."""
        return sum({group.e: group.clock.max_frame for group in self.groups}.values())

    def misfit(self, needs: str, instead: str) -> SpecError:
        """The error for an algorithm that cannot act in this space."""
        has = f"{self.groups[0].env_name} has {self.actions.space}"
        return SpecError(f"{self.agent.algorithm.name} needs {needs}, but {has}. Use {instead}.", "algorithm", "name")

    def rng(self, name: str) -> np.random.Generator:
        """A random stream that depends only on the session's seed, the agent and `name`."""
        return stream(self.seed, "agent", self.groups[0].a, name)

    def require_same_spaces(self) -> None:
        """Refuse environments that one net cannot serve."""
        first, *others = (_traits(group, env) for group, env in zip(self.groups, self.envs, strict=True))
        for group, traits in zip(self.groups[1:], others, strict=True):
            for name in (name for name in first if traits[name] != first[name]):
                raise SpecError(
                    f"one net cannot serve {self.groups[0].env_name} and {group.env_name}: they differ in their "
                    f'{name}. Give each an agent of its own, with "body": {{"product": "inner"}}.'
                )


def _traits(group: Group, env: Any) -> dict[str, Any]:
    states, actions = group.states, group.actions
    return {
        "observation shapes": [(*part.path, part.shape) for part in states.parts],
        "observation types": states.floats,
        "frame_op_len": states.frames,
        "actions": (actions.branches, actions.bounded.tolist()),
        "action masks": "mask" in group.rows.percept,
        "normalize_obs": env.normalize_obs,
    }
