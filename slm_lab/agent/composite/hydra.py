"""One agent on several tasks: a learner for each, around one trunk."""

from collections.abc import Hashable
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.base import Report
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.composite.base import Composite
from slm_lab.agent.composite.phases import StepsInTurn, rounds
from slm_lab.agent.context import Context
from slm_lab.agent.net.base import Net
from slm_lab.compute.weights import Target
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace


class Hydra(Composite):
    """Each task has its own input head, output tail, memory, optimiser state and statistics.

    All hold the same trunk: whatever one changes in it goes to the others at once. Tasks that are ready on one tick
    take their updates in turn.
    """

    def __init__(self, kind: type[Learner], context: Context) -> None:
        super().__init__(kind, context)
        self._of_task: dict[Hashable, Learner] = {}
        for index, (task, groups) in enumerate(context.tasks().items()):
            agent = context.agent.for_task(index, len(context.tasks()))
            self._of_task[task] = self.enlist(
                f"task{index}", replace(context, agent=agent, groups=groups, label=(index,), steps=StepsInTurn)
            )
        self._of_group: WeakKeyDictionary[Group, Learner] = WeakKeyDictionary()
        offered = {member: _trunk(member) for member in self._of_task.values()}
        first = next(iter(offered.values()))
        common = [
            name
            for name in first
            if all(name in tensors and tensors[name].shape == first[name].shape for tensors in offered.values())
        ]
        self._trunks = {
            member: [tensors[name].detach().numpy() for name in common] for member, tensors in offered.items()
        }
        self._publish(next(iter(offered)))
        for module in self.modules():
            if isinstance(module, Target):
                module.follow(1.0)

    def learner_of(self, group: Group, index: int = 0) -> tuple[str, Learner]:
        member = self._member(group)
        return next(label for label, other in self.members.items() if other is member), member

    def add_group(self, group: Group) -> None:
        self._member(group).add_group(group)
        self.context.groups.append(group)

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                self._member(group).trainer.act_for(group, rng, greedy)

    def space_update(self, body_a: DataSpace, frame: int) -> None:
        for group in body_a.groups:
            if (transitions := group.transitions) is not None:
                member = self._member(group)
                row = transitions["row"] + (member.trainer.first_row(group) - group.first_row)
                member.trainer.take(group.e, transitions | {"row": row})
        for member in self._trunks:
            member.trainer.advance(frame)
        ready = [member for member in self._trunks if member.ready()]
        for phases in rounds(ready) if ready else ():
            for phase in phases:
                phase.answer_alone()
                self._publish(phase.member)
        for member in ready:
            for group in member.context.groups:
                group.loss[:], group.explore_var[:] = member.progress.loss, member.explore_var or 0.0

    def reports(self, groups: list[Group]) -> list[Report]:
        reports = {member: Report(member.report()) for member in dict.fromkeys(map(self._member, groups))}
        return [reports[self._member(group)] for group in groups]

    def abandon(self, group: Group) -> None:
        self._member(group).abandon(group)

    def count_parameters(self) -> int:
        trunk = sum(array.size for array in next(iter(self._trunks.values())))
        return super().count_parameters() - (len(self._trunks) - 1) * trunk

    def load_weights(self, weights: Columns) -> None:
        super().load_weights(weights)
        self._publish(next(iter(self._trunks)))

    def _member(self, group: Group) -> Learner:
        if group not in self._of_group:
            task = self.context.task_of(group)
            if task not in self._of_task:
                raise self.context.unforeseen(group)
            self._of_group[group] = self._of_task[task]
        return self._of_group[group]

    def _publish(self, source: Learner) -> None:
        for member, trunk in self._trunks.items():
            if member is not source:
                for array, newest in zip(trunk, self._trunks[source], strict=True):
                    array[...] = newest


def _trunk(member: Learner) -> dict[str, Tensor]:
    """The tensors of a learner's nets that may be shared. Those of target nets follow by themselves."""
    lagging = {part for module in member.modules() if isinstance(module, Target) for part in module.modules()}
    return {
        f"{prefix}.{name}": tensor
        for prefix, net in member.named_modules()
        if isinstance(net, Net) and net not in lagging
        for name, tensor in net.shareable().state_dict(keep_vars=True).items()
    }
