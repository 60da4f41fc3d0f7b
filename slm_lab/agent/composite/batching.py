"""Training many learners of one shape together."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.composite.phases import Phase, Request, rounds
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.recording import UntraceableError
from slm_lab.compute.stacked import StackedStep
from slm_lab.compute.step import Batch, Columns

# The most bodies in one update, and the fewest that make it pay. Compiled code gains nothing from more, as their
# activations fall out of the processor's cache.
_COMPILED, _EAGER = (16, 9), (64, 6)


class Batcher:
    """Answers like requests in steps of `width` places. A few that are left over run one by one.

    With `changing` bodies either may be needed at any time, so both steps are built at once, and none mid-run.
    """

    def __init__(self, bodies: int, compiler: Compiler, changing: bool) -> None:
        width, least = _COMPILED if compiler.enabled else _EAGER
        if changing and compiler.enabled and torch.get_num_threads() == 1:
            width = 1  # batching saves a seventh of an update here, and keeping the bodies in step costs more
        self.width, self._least = min(width, bodies), min(least, bodies // 2 + 1)
        self._compiler, self._changing = compiler, changing and compiler.enabled
        self._steps: dict[tuple[Hashable, int], StackedStep | None] = {}

    def train(self, members: Sequence[Learner]) -> None:
        for phases in rounds(members):
            alike: dict[Hashable, list[Phase]] = {}
            for phase in phases:
                alike.setdefault(phase.request.key, []).append(phase)
            for same in alike.values():
                for start in range(0, len(same), self.width):
                    chunk = same[start : start + self.width]
                    together = len(chunk) >= self._least
                    for part in [chunk] if together else ([phase] for phase in chunk):
                        self._run(part, self.width if together else 1)

    def _run(self, chunk: list[Phase], width: int) -> None:
        first = chunk[0]
        if (first.request.key, width) not in self._steps:
            for places in {1, self.width} if self._changing else {width}:
                self._steps[first.request.key, places] = self._new_step(first.member, first.request, places)
        step = self._steps[first.request.key, width]
        try:
            if step:
                step.require_alike(phase.member for phase in chunk)
        except UntraceableError as reason:
            self._explain(first.member, first.request, reason)
            step = self._steps[first.request.key, width] = None
        if step is None:
            for phase in chunk:
                phase.answer_alone()
            return
        for place, phase in enumerate(chunk):
            step.load(place, phase.steps.arrays)
        answers: Iterable[Any] = _estimate(step, chunk) if first.request.rows else _update(step, chunk)
        for phase, answer in zip(chunk, answers, strict=True):
            phase.answer(answer)

    def _new_step(self, member: Learner, request: Request, width: int) -> StackedStep | None:
        name, columns = _name_of(member, request), request.columns
        try:
            if not request.rows:
                return StackedStep(
                    name, member, member.trainer.steps.prepared(request.method), columns, width, self._compiler
                )
            if width < self.width:
                return None
            padded = {key: np.resize(column, (request.rows, *column.shape[1:])) for key, column in columns.items()}
            # Only where bodies go one by one does an estimate's overhead repay a build.
            estimate, compiled = _estimating(member, request.method), width == 1 and self._changing
            return StackedStep(name, member, estimate, padded, width, self._compiler, compiled)
        except UntraceableError as reason:
            self._explain(member, request, reason)
            return None

    def _explain(self, member: Learner, request: Request, reason: UntraceableError) -> None:
        self._compiler.explain(f"{_name_of(member, request)} runs body by body, because {reason}.")


def _name_of(member: Learner, request: Request) -> str:
    return f"{type(member).__name__}.{request.method.__name__}"


def _estimating(member: Learner, method: Callable[[Batch], Any]) -> Callable[[Batch], Batch]:
    return torch.no_grad()(lambda batch: {"found": method(member.reader.read(batch))})


def _estimate(step: StackedStep, chunk: list[Phase]) -> Iterable[np.ndarray]:
    """Rows do not affect each other, so those beyond a body's own may hold anything."""
    counts = [len(phase.request.columns["state"]) for phase in chunk]
    for name, stacked in step.inputs.items():
        for place, phase in enumerate(chunk):
            stacked[place, : counts[place]] = phase.request.columns[name]
    step.run()
    return [found[:count] for found, count in zip(step.results["found"].copy(), counts, strict=False)]


def _update(step: StackedStep, chunk: list[Phase]) -> Iterable[list[Columns]]:
    """A body's state stays in its place for all the batches of its request."""
    answers: list[list[Columns]] = [[] for _ in chunk]
    batches = {place: phase.request.columns for place, phase in enumerate(chunk)}
    while batches:
        for name, stacked in step.inputs.items():
            for place, columns in batches.items():
                stacked[place] = columns[name]
        step.run()
        results = {name: stacked.copy() for name, stacked in step.results.items()}
        for place in list(batches):
            answers[place].append({name: stacked[place] for name, stacked in results.items()})
            if (following := next(chunk[place].request.more, None)) is None:
                step.store(place, chunk[place].steps.arrays)
                del batches[place]
            else:
                batches[place] = following
    return answers
