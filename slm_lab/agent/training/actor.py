"""Acting for one group, with an algorithm's `act`."""

from collections.abc import Callable

import numpy as np
import torch

from slm_lab.agent.noise import ColoredNoise
from slm_lab.agent.training.interface import Trainable
from slm_lab.agent.training.steps import Steps
from slm_lab.compute.compiler import Compiler
from slm_lab.compute.step import Batch, Columns
from slm_lab.space.group import Group
from slm_lab.spec.errors import RunError


class Actor:
    """Supplies `act` with noise and recurrent carries, and writes what it returns into the group's decision.

    In an evaluation it is never compiled: that is too short to repay it. It keeps no evaluation's group alive, and so
    can go when that does.
    """

    def __init__(self, learner: Trainable, steps: Steps, group: Group, greedy: bool) -> None:
        self._learner, self._steps = learner, steps
        self._rows, self._action_width, self._env_name = group.rows, group.actions.width, group.env_name
        self._carriers = learner.acting_carriers if greedy else learner.carriers
        widths = {net.carry_key: net.carry_size for net in self._carriers}
        # With an explore_var, as in DQN and TD3, noise is no part of the policy that is learned.
        if not greedy or (group.samples and "explore_var" not in learner.hyper.scheduled):
            widths["noise"] = learner.noise_size
        blanks = {name: np.zeros((len(group.rows), width), np.float32) for name, width in widths.items()}
        training = any(group.clock is clock for clock in learner.context.clocks)
        compiler = learner.context.compiler
        self._inputs = self._build(group.rows.percept | blanks, compiler if training else compiler.without_builds())
        self._noise = self._inputs.get("noise")
        color, seed = learner.settings.noise_color, learner.context.seed
        colored = color and training and not greedy
        self._colored = ColoredNoise(seed, group, learner.noise_size, color) if colored else None

    def _build(self, example: Columns, compiler: Compiler) -> Columns:
        """Make `_run`, and return the arrays that it reads."""
        step = self._steps.new_step("act", self._decide, example, compiler, turn=2)
        self._run: Callable[[Columns], Columns] = step.__call__
        return step.inputs

    def act(self, group: Group, rng: np.random.Generator) -> None:
        if self._colored:
            self._inputs["noise"][...] = self._colored.now()
        elif self._noise is not None:
            rng.random(out=self._noise, dtype=np.float32)
        for net in self._carriers:  # a carry is what the row's last action left, or zero at the start of an episode
            left = group.assembler.held.get(f"next_{net.carry_key}", 0)
            np.multiply(left, group.assembler.length[:, None] > 0, out=self._inputs[net.carry_key])
        decision, log_policy = group.decision, group.rows.log_policy
        for name, column in self._run(group.rows.percept).items():
            if log_policy is not None and name == "log_policy":
                log_policy[...] = column
                continue
            if name not in decision:
                decision[name] = np.zeros_like(column)
            decision[name][...] = column

    def _decide(self, batch: Batch) -> Batch:
        with torch.no_grad():
            batch = self._steps.reader.read(batch)
            decision = self._learner.act(batch, batch.get("noise"))
            if self._rows.log_policy is None:
                decision.pop("log_policy", None)
            elif "log_policy" not in decision:
                name = type(self._learner).__name__
                raise RunError(f'{self._env_name} scores policies, so {name}.act must return "log_policy" too')
            for net in self._carriers:
                if f"next_{net.carry_key}" not in batch:
                    net(batch)  # a critic keeps its memory up too
                decision |= {key: batch[key] for key in (net.carry_key, f"next_{net.carry_key}")}
        return decision | {"action": decision["action"].reshape(-1, self._action_width)}
