"""Acting for one group, with an algorithm's `act`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from slm_lab.agent.noise import ColoredNoise
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.step import Batch, Columns, Step
from slm_lab.space.group import Group
from slm_lab.spec.errors import RunError

if TYPE_CHECKING:
    from slm_lab.agent.algorithm.learner import Learner


class Actor:
    """Supplies `act` with noise and recurrent carries, and writes what it returns into the group's decision.

    In an evaluation it is never compiled: that is too short to repay it.
    """

    def __init__(self, learner: "Learner", group: Group, greedy: bool) -> None:
        self._learner, self._group = learner, group
        self._carriers = learner.acting_carriers if greedy else learner.carriers
        widths = {net.carry_key: net.carry_size for net in self._carriers}
        widths |= {} if greedy else {"noise": learner.noise_size}
        own = {name: np.zeros((len(group.rows), width), np.float32) for name, width in widths.items()}
        training = any(group.clock is clock for clock in learner.context.clocks)
        learner.eval()
        name, compiler = f"{type(learner).__name__}.act", learner.context.compiler
        self._inputs = self._build(name, group.rows.percept | own, compiler if training else compiler.without_builds())
        self._noise = self._inputs.get("noise")
        color, seed = learner.settings.noise_color, learner.context.seed
        colored = color and training and not greedy
        self._colored = ColoredNoise(seed, group, learner.noise_size, color) if colored else None

    def _build(self, name: str, example: Columns, compiler: Compiler) -> Columns:
        """Make `_run`, and return the arrays that it reads."""
        step = Step(name, self._learner, self._decide, example, compiler, 2 * compiler.from_frame)
        self._run: Any = step.__call__
        return step.inputs

    def act(self, rng: np.random.Generator) -> None:
        group = self._group
        if self._colored:
            self._inputs["noise"][...] = self._colored.now()
        elif self._noise is not None:
            rng.random(out=self._noise, dtype=np.float32)
        for net in self._carriers:  # a carry is what the row's last action left, or zero at the start of an episode
            left = group.assembler.held.get(f"next_{net.carry_key}", 0)
            np.multiply(left, group.assembler.length[:, None] > 0, out=self._inputs[net.carry_key])
        decision = group.decision
        for name, column in self._run(group.rows.percept).items():
            if name == "log_policy":
                group.log_policy[...] = column
                continue
            if name not in decision:
                decision[name] = np.zeros_like(column)
            decision[name][...] = column

    def _decide(self, batch: Batch) -> Batch:
        with torch.no_grad():
            batch = self._learner.reader.read(batch)
            decision = self._learner.act(batch, batch.get("noise"))
            if self._group.log_policy is None:
                decision.pop("log_policy", None)
            elif "log_policy" not in decision:
                name = type(self._learner).__name__
                raise RunError(f'{self._group.env_name} scores policies, so {name}.act must return "log_policy" too')
            for net in self._carriers:
                if f"next_{net.carry_key}" not in batch:
                    net(batch)  # a critic keeps its memory up too
                decision |= {key: batch[key] for key in (net.carry_key, f"next_{net.carry_key}")}
        return decision | {"action": decision["action"].reshape(-1, self._group.actions.width)}
