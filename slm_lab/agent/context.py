"""What an algorithm and its memory are told about the run."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slm_lab.agent.blocks import AgentBlocks, AlgorithmSettings
from slm_lab.agent.normalize import Scaling
from slm_lab.agent.training.steps import Steps
from slm_lab.compute.compiler import Compiler
from slm_lab.space.actions import ActionCodec
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.seeds import stream
from slm_lab.spec.errors import RunError, SpecError
from slm_lab.storage.archive import FORMAT


class UnforeseenError(RunError):
    """Bodies have come whose `spaces` an agent's nets were not built for."""

    spaces: str


@dataclass(frozen=True)
class Context:
    """One learner's place in a session. An agent is one learner, or has one for each task or for each body."""

    agent: AgentBlocks  # its block of the spec: `algorithm`, `memory`, `net`
    written: AgentBlocks  # the same as the spec has it, before its schedules were given an end
    groups: list[Group]  # those that it serves
    envs: Mapping[int, Scaling]  # the settings of each of the agent's environments, by `e`
    clocks: Sequence[Clock]  # of all those environments
    seed: int
    compiler: Compiler
    body: int | None = None  # where it serves one body alone, that body's index in the group
    label: tuple[int, ...] = ()  # tells it from the agent's other learners
    recorded: int = 0  # transitions that its memory is to be filled with
    format: int = FORMAT  # of the run, for the few rules that have changed since an earlier one
    overlaps: bool = False  # whether a learner with a replay is to train while its environments step
    steps: type[Steps] = Steps  # how its updates run: at once, or in turn with those of the agent's other learners
    is_playback: bool = False  # whether it is built only to take a saved policy
    is_sketch: bool = False  # whether it never plays, so that one body's learner can stand for those of its group

    @classmethod
    def empty(cls) -> "Context":
        """For an algorithm that only acts, and is no agent of the spec."""
        blocks = AgentBlocks(algorithm=AlgorithmSettings(name=""))
        return cls(blocks, blocks, [], {}, [], 0, Compiler(False))

    @property
    def states(self) -> StateCodec:
        return self.groups[0].states

    @property
    def actions(self) -> ActionCodec:
        return self.groups[0].actions

    def rows_in(self, group: Group) -> int:
        return len(group.rows) if self.body is None else group.copies

    @property
    def rows(self) -> int:
        """How many copies of bodies it acts for."""
        return sum(map(self.rows_in, self.groups))

    @property
    def frame(self) -> int:
        """The frames of the agent's environments, summed."""
        return sum(clock.frame for clock in self.clocks)

    @property
    def most_transitions(self) -> float:
        """No fewer than the agent's bodies can make in the run, with those that are recorded."""
        return sum(clock.max_frame * clock.per_frame for clock in self.clocks) + self.rows + self.recorded

    def locate(self) -> str:
        group = self.groups[0]
        return group.locate(None if self.body is None else self.body * group.copies)

    def misfit(self, needs: str, instead: str) -> SpecError:
        """The error for an algorithm that cannot act in this space."""
        has = f"{self.groups[0].env_name} has {self.actions.space}"
        return SpecError(f"{self.agent.algorithm.name} needs {needs}, but {has}. Use {instead}.", "algorithm", "name")

    def unforeseen(self, group: Group) -> "UnforeseenError":
        spaces = f"{group.states.space} and {group.actions.space}"
        advice = "Give such seats an agent of their own that has one from the start, or set share_weights to false."
        error = UnforeseenError(f"{self.agent.name} has no net for bodies of {group.env_name} with {spaces}. {advice}")
        error.spaces = spaces
        return error

    def rng(self, name: str) -> np.random.Generator:
        """A random stream that depends only on the session's seed, the learner and `name`."""
        return stream(self.seed, "agent", self.groups[0].a, name, *self.label)

    def task_of(self, group: Group) -> Hashable:
        return task_of(group, self.envs[group.e], self.agent)

    def tasks(self) -> dict[Hashable, list[Group]]:
        tasks: dict[Hashable, list[Group]] = {}
        for group in self.groups:
            tasks.setdefault(self.task_of(group), []).append(group)
        return tasks


def task_of(group: Group, env: Scaling, agent: AgentBlocks) -> Hashable:
    """Groups that agree in this can share a whole net."""
    states, actions = group.states, group.actions
    return (
        tuple((*part.path, part.shape, bool(part.highest), part.divisor) for part in states.parts),
        states.frames,
        (actions.branches, *actions.bounded.tolist()),
        "mask" in group.rows.percept,
        env.normalize_obs,
        group.e if agent.has_heads or agent.centralized else None,
    )
