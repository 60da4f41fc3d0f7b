"""Acting from Q-values."""

from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from slm_lab.agent.context import Context
from slm_lab.agent.distributions import only_legal, pick
from slm_lab.agent.schedules import Schedule
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Settings


class ExplorationSettings(Settings):
    action_policy: Literal["epsilon_greedy", "boltzmann"] = "epsilon_greedy"
    """How to explore."""
    explore_var_spec: Schedule = Schedule(start_val=1.0, end_val=0.05, end_fraction=0.1)
    """Epsilon, the chance of a random action; or Boltzmann's temperature."""

    @model_validator(mode="after")
    def _is_a_chance(self) -> Self:
        if self.action_policy == "epsilon_greedy" and (highest := self.explore_var_spec.extremes()[1]) > 1:
            raise SpecError(f"epsilon is a chance, so it cannot be {highest}", "explore_var_spec")
        return self


def choose(q: Tensor, mask: Tensor | None, policy: str, explore_var: Tensor, noise: Tensor | None) -> Tensor:
    """Legal actions [N] from Q-values [N, n] and uniform noise [N, 1 + n]. Without noise, the best."""
    if noise is None:
        return only_legal(q, mask).argmax(1)
    if policy == "boltzmann":
        gap = q - only_legal(q, mask).amax(1, keepdim=True)
        return pick(only_legal(gap / explore_var.clamp(min=1e-6), mask), noise[:, 1:])
    return only_legal(torch.where(noise[:, :1] < explore_var, noise[:, 1:], q), mask).argmax(1)


def count_choices(context: Context) -> int:
    """The number of actions, for an algorithm that needs one Discrete choice."""
    actions = context.actions
    if actions.continuous or len(actions.branches) != 1:
        raise context.misfit("a Discrete action space", "PPO" if actions.branches else "PPO or SoftActorCritic")
    return actions.branches[0]
