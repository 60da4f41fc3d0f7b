"""An agent whose bodies each have their own weights, optimiser state and experience."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from slm_lab.agent.algorithm.base import Report
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.composite.base import Composite, by_label
from slm_lab.agent.composite.batching import Batcher
from slm_lab.agent.composite.initial_state import InitialState
from slm_lab.agent.composite.pending import PendingTransitions
from slm_lab.agent.composite.phases import StepsTogether
from slm_lab.agent.context import Context
from slm_lab.agent.schedules import Hyper
from slm_lab.agent.training.actor import Actor
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.memory import require_trainable
from slm_lab.compute.recording import UntraceableError
from slm_lab.compute.stacked import StackedStep
from slm_lab.compute.step import Columns
from slm_lab.space.group import Group
from slm_lab.space.seeds import derive_seed, seeded_globals
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError


@dataclass
class _Cohort:
    """The learners of one group's bodies."""

    group: Group
    members: list[Learner]
    batcher: Batcher
    pending: PendingTransitions
    lives: np.ndarray  # whose weights each body has

    saved = ("pending", "lives")


class _StackedActor(Actor):
    """Acts for a group in one step, each body with its own weights. Those that are `stale` are copied in first."""

    def __init__(
        self, members: Mapping[str, Learner], labels: list[str], group: Group, greedy: bool, hyper: Hyper
    ) -> None:
        """`members` has the learner for each body's label."""
        self._members, self.stale, self._bodies = members, set(labels), len(labels)
        self._places: dict[str, list[int]] = {}
        for place, label in enumerate(labels):
            self._places.setdefault(label, []).append(place)
        super().__init__(members[labels[0]], members[labels[0]].trainer.steps, group, greedy)
        self._scheduled = [
            (self._stacked.state[f"hyper.{name}"], value.numpy())
            for name, value in hyper.named_buffers()
            if f"hyper.{name}" in self._stacked.state
        ]

    def _build(self, example: Columns, compiler: Compiler) -> Columns:
        one_body = {key: column[: len(column) // self._bodies] for key, column in example.items()}
        owner, bodies = self._steps.owner, self._bodies
        self._stacked = StackedStep(f"{type(owner).__name__}.act", owner, self._decide, one_body, bodies, compiler)
        inputs, self._results = (
            {key: array.reshape(len(self._rows), *array.shape[2:]) for key, array in arrays.items()}
            for arrays in (self._stacked.inputs, self._stacked.results)
        )
        self._run = self._run_stacked
        return example | inputs

    def _run_stacked(self, percept: Columns) -> Columns:
        self._stacked.require_alike(self._members[label] for label in self._places)
        while self.stale:
            label = self.stale.pop()
            for place in self._places.get(label, ()):
                self._stacked.load(place, self._members[label].trainer.steps.arrays)
        for stacked, value in self._scheduled:
            stacked[...] = value
        for name in self._stacked.inputs.keys() & percept.keys():
            self._inputs[name][...] = percept[name]
        self._stacked.run()
        return self._results


class Population(Composite):
    """Each body has a learner of its own. Their `act`s and `update`s run as one step.

    Where a body's occupants change, each new life starts with a new learner.
    """

    def __init__(self, kind: type[Learner], context: Context) -> None:
        super().__init__(kind, context)
        self.hyper = Hyper(context.agent.algorithm)
        self._advance_hyper = self.hyper.advance
        self._cohorts: dict[Group, _Cohort] = {}
        self._seats: dict[tuple[int, int], tuple[_Cohort, int]] = {}  # by (e, b)
        self._actors: WeakKeyDictionary[Group, _StackedActor] = WeakKeyDictionary()
        self._batchers: dict[Hashable, Batcher] = {}  # groups of one size and task share one, and so its steps
        self._start: Columns = {}  # the weights that each new life starts from, if any are given
        self._initial_states: dict[
            tuple[Batcher, int], InitialState
        ] = {}  # for each kind of group, the agent's `init_pool`
        self._retired_updates = 0
        for group in context.groups:
            self._add_cohort(group)

    @property
    def updates(self) -> int:
        return super().updates + self._retired_updates

    def learner_of(self, group: Group, index: int = 0) -> tuple[str, Learner]:
        """A body that only an evaluation has borrows the weights of one with the same spaces."""
        cohort, place = self._seats.get((group.e, group.slots[index]), (None, 0))
        task = self.context.task_of(group)
        if cohort is None or (cohort.group is not group and self.context.task_of(cohort.group) != task):
            if not (like := self._alike(group)):
                raise self.context.unforeseen(group)
            cohort, place = like[0], index % len(like[0].members)
        return _label(cohort.group, place), cohort.members[place]

    def count_parameters(self) -> int:
        return sum(len(cohort.members) * cohort.members[0].count_parameters() for cohort in self._cohorts.values())

    def add_group(self, group: Group) -> None:
        self.context.groups.append(group)
        self._add_cohort(group)

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if not group.active:
                continue
            cohort, actor = self._cohorts.get(group), self._actors.get(group)
            if cohort and group.has_lives and not greedy:
                self._begin_lives(cohort)
            warming_up = cohort and not greedy and cohort.members[0].trainer.acts_randomly(self.context.frame)
            if warming_up or (group.has_lives and not actor and not self._alike(group)):
                group.draw_actions(rng)
                continue
            try:
                (actor or self._new_actor(group, greedy)).act(group, rng)
            except UntraceableError as reason:
                problem = f"{self.kind.__name__}.act cannot serve bodies with their own weights"
                raise RunError(f"{problem}: {reason}") from None

    def space_update(self, body_a: DataSpace, frame: int) -> None:
        self._advance_hyper(frame)
        for cohort in self._cohorts.values():
            group, pending = cohort.group, cohort.pending
            if (transitions := group.transitions) is None:
                continue
            body, copy = np.divmod(transitions["row"] - group.first_row, group.copies)
            pending.add(transitions | {"row": copy}, body)
            looking, ended = pending.due(), body[:0]
            if group.mortal or cohort.members[0].memory.whole_episodes:
                looking[ended := body[transitions["terminated"] | transitions["truncated"]]] = True
            if np.count_nonzero(looking):
                self._learn(cohort, looking.nonzero()[0].tolist(), ended.tolist() if group.mortal else [], frame)

    def reports(self, groups: list[Group]) -> list[Report]:
        reports: list[Report] = []
        for group in groups:
            by_body = [member.report() | self.hyper.scheduled for member in self._cohorts[group].members]
            names = dict.fromkeys(name for report in by_body for name in report)
            reports.append({name: np.array([report.get(name, np.nan) for report in by_body]) for name in names})
        return reports

    def updates_of(self, group: Group) -> np.ndarray:
        return np.array([member.updates for member in self._cohorts[group].members])

    def abandon(self, group: Group) -> None:
        cohort = self._cohorts[group]
        for index, member in enumerate(cohort.members):
            if cohort.pending.count[index]:
                member.trainer.take(group.e, cohort.pending.take(index))
            member.abandon(group)
            cohort.pending.needed[index] = member.trainer.pace.missing_transitions()

    def load_weights(self, weights: Columns) -> None:
        super().load_weights(weights)
        self._start = {} if by_label(weights).keys() & self.members.keys() else weights

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"cohorts": list(self._cohorts.values()), "retired_updates": self._retired_updates}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._retired_updates = state["retired_updates"]
        self.hyper.advance(self.context.frame)

    def _alike(self, group: Group) -> list[_Cohort]:
        """The cohorts with a group's spaces. An evaluation plays at random in spaces that no life has had."""
        task = self.context.task_of(group)
        return [cohort for cohort in self._cohorts.values() if self.context.task_of(cohort.group) == task]

    def _add_cohort(self, group: Group) -> None:
        bodies = len(group.slots)
        members = [self._new_member(group, 0, -1)]
        require_trainable(members[0].count_parameters() * bodies, "share_weights")
        members += [
            members[0] if self.context.is_sketch else self._new_member(group, index, -1) for index in range(1, bodies)
        ]
        pending = PendingTransitions(bodies, group.copies, members[0].trainer.largest_block())
        pending.needed[:] = members[0].trainer.pace.missing_transitions()
        kind = group.e, self.context.task_of(group), group.copies, bodies
        batcher = self._batchers.setdefault(kind, Batcher(bodies, self.context.compiler, group.has_lives))
        cohort = self._cohorts[group] = _Cohort(group, members, batcher, pending, np.full(bodies, -1))
        self._seats |= {(group.e, b): (cohort, index) for index, b in enumerate(group.slots)}

    def _new_member(self, group: Group, index: int, life: int) -> Learner:
        context, name, label = self.context, (group.e, group.slots[index], life + 1), _label(group, index)
        of_body = replace(
            context, agent=context.agent.for_task(0, 0), groups=[group], body=index, label=name, steps=StepsTogether
        )
        seed = derive_seed(context.seed, "weights", group.a, *name)
        if pool := context.agent.init_pool:
            seed = derive_seed(context.seed, "pool", group.a, seed % pool)
            if label in self.members and self._initial_state(of_body, seed).renew(self.members[label], of_body):
                return self.members[label]
        with seeded_globals(seed):
            member = self.enlist(label, of_body)
        if self._start:
            member.load_weights(self._start)
        return member

    def _initial_state(self, context: Context, seed: int) -> InitialState:
        """It follows from its seed, so a checkpoint need not hold it."""
        key = self._cohorts[context.groups[0]].batcher, seed
        if key not in self._initial_states:
            with seeded_globals(seed):
                new = self.kind.of(context)
            new.note_built()
            self._initial_states[key] = InitialState(new)
        return self._initial_states[key]

    def _begin_lives(self, cohort: _Cohort) -> None:
        rows = cohort.group.rows
        lives = rows.life[:: cohort.group.copies]
        new = lives != cohort.lives
        for index in (new & rows.due if cohort.group.mortal else new).nonzero()[0].tolist():  # a vacancy is no life
            if cohort.lives[index] >= 0:  # a body's first occupant has the learner that was made with it
                self._retired_updates += cohort.members[index].updates
                member = cohort.members[index] = self._new_member(cohort.group, index, int(lives[index]))
                cohort.pending.count[index], cohort.pending.needed[index], cohort.group.loss[index] = (
                    0,
                    member.trainer.pace.missing_transitions(),
                    0,
                )
                self._changed(cohort.group, index)
            cohort.lives[index], cohort.members[index].trainer.born = lives[index], self.context.frame

    def _new_actor(self, group: Group, greedy: bool) -> _StackedActor:
        labels = [self.learner_of(group, index)[0] for index in range(len(group.slots))]
        self._actors[group] = _StackedActor(self.members, labels, group, greedy, self.hyper)
        return self._actors[group]

    def _changed(self, group: Group, index: int) -> None:
        for actor in self._actors.values():
            actor.stale.add(_label(group, index))

    def _learn(self, cohort: _Cohort, looking: list[int], dead: list[int], frame: int) -> None:
        """Hand these bodies their transitions, and train those that are then ready.

        The dead train on what they have. The places that are left in a batched step go to the nearest to being ready.
        """
        group, pending, members = cohort.group, cohort.pending, cohort.members
        ready = [
            index
            for index in looking
            if self._hand_over(cohort, index, frame) or (index in dead and members[index].memory.on_policy)
        ]
        if (places := -len(ready) % cohort.batcher.width) and (
            optional := members[0].trainer.pace.optional_transitions()
        ):
            lacking = pending.needed - pending.count
            lacking[ready] = optional + 1
            nearest = np.argsort(lacking, kind="stable")[:places]
            for index in nearest[lacking[nearest] <= optional].tolist():
                self._hand_over(cohort, index, frame)
                ready.append(index)
        cohort.batcher.train([members[index] for index in ready])
        for index in ready:
            member = members[index]
            group.loss[index], group.explore_var[index] = member.progress.loss, member.explore_var or 0.0
            self._changed(group, index)
            pending.needed[index] = member.trainer.pace.missing_transitions()

    def _hand_over(self, cohort: _Cohort, index: int, frame: int) -> bool:
        """Returns whether the body is ready."""
        member, pending = cohort.members[index], cohort.pending
        if pending.count[index]:
            member.trainer.take(cohort.group.e, pending.take(index))
        pending.needed[index] = member.trainer.pace.missing_transitions()
        member.trainer.advance(frame)
        return member.ready()


def _label(group: Group, index: int) -> str:
    return f"e{group.e}b{group.slots[index]}"
