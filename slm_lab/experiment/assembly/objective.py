"""The keys of `meta` that steer a search."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from slm_lab.env.habitat import SCORE
from slm_lab.space.body import Body
from slm_lab.spec.settings import Count, Settings, Whole
from slm_lab.storage.files import printable


class Objective(Settings):
    """A column's name alone, or an object. Its last value counts, averaged over bodies and then over seeds."""

    key: str = "total_reward"
    """A column of `eval.csv`, such as one of `env.info_keys`; failing that, of `train.csv`."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Which way is better. For `policy_score`, an ecology's default objective, it is `minimize` by default."""
    agent: Whole | None = None
    """Whose bodies count. It must be given where there are several agents."""
    env: Whole | None = None
    """Count only the bodies in this environment."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"key": value} if isinstance(value, str) else value

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        return {"direction": "minimize", **block} if block.get("key") == SCORE else block

    def value(self, bodies: Sequence[Body]) -> float | None:
        key = "total_reward" if self.key == "eval_return" else printable(self.key)
        counted = [body for body in bodies if self.agent in (None, body.aeb[0]) and self.env in (None, body.aeb[1])]
        for table in ("eval", "train"):
            if values := [value for body in counted if (value := body.latest(table, key)) is not None]:
                return sum(values) / len(values)
        return None


class Pruner(Settings):
    """A name alone, or an object. A trial is judged at each evaluation of its first seed."""

    name: Literal["median", "asha"]
    """`median` stops a trial below the median of the finished ones. `asha` keeps the best share at each rung."""
    grace_period: Whole | None = None
    """Frames before any trial is stopped, and ASHA's first rung. By default, a fifth of the budget. It counts
    generations where evaluations do."""
    reduction_factor: Annotated[Count, Field(ge=2)] = 3
    """For `asha`: one trial in this many goes on from a rung, and the next rung is this many times further."""
    startup_trials: Whole = 5
    """For `median`: trials that finish before any is stopped."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"name": value.lower()} if isinstance(value, str) else value
