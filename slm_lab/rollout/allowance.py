"""How much an evaluation or the baseline may play, so that scoring costs steps in proportion to training."""

import math
from typing import NamedTuple

from slm_lab.env.base import EnvSettings
from slm_lab.env.settings import SteppedSettings

EVAL_MAX_T = 10_000  # where an environment has no limit of its own
# The fewest steps that are allowed, however small the budget is.
_ENDLESS_STEPS = 250  # where no episode has been seen to end
_LEAST_STEPS = 1000
_AMPLE_STEPS = 10_000  # for a run's last evaluation, and for stock environments, whose steps are known to be cheap


class Allowance(NamedTuple):
    """Episodes are played in rounds. No further round starts once the steps are used up."""

    max_t: int  # steps after which an episode is cut short
    steps: float = math.inf
    steps_if_cut: float = math.inf  # the same, once an episode has been cut short
    side_by_side: float = math.inf  # the most episodes in a round


def fixed_limit(settings: EnvSettings) -> int | None:
    """The steps for which its episodes are played in any case, or None if that has to follow the budget."""
    limit = settings.step_limit()
    if not isinstance(settings, SteppedSettings):
        return limit or EVAL_MAX_T
    return limit if limit and (settings.is_stock or limit <= max(settings.frame_budget, _LEAST_STEPS)) else None


def allowance_for(
    settings: EnvSettings, share: float, max_t: int | None, longest: int = 0, last: bool = False
) -> Allowance:
    """For an evaluation whose `share` of the budget is this many steps. `max_t` is the spec's `eval_max_t`.

    `longest` is the length of the longest episode in training.
    """
    max_t = max_t or fixed_limit(settings)
    if not isinstance(settings, SteppedSettings):
        return Allowance(max_t or EVAL_MAX_T)
    steps = max(share, _AMPLE_STEPS if last or settings.is_stock else _LEAST_STEPS)
    if max_t:
        return Allowance(max_t, steps, steps, steps / max_t)
    max_t = int(max(min(share, EVAL_MAX_T), 2 * longest, _LEAST_STEPS if longest else _ENDLESS_STEPS))
    return Allowance(max_t, steps, share, share / max_t)
