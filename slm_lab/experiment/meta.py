"""The spec's `meta` block."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Real, Settings, Whole, either


class MetaSettings(Settings):
    """How a spec is run. Frequencies count each environment's frames."""

    seed: Whole | None = None
    """The source of every random stream. If absent, one is drawn and recorded."""
    max_session: Annotated[Count, Field(le=10_000)] = 1
    """How many seeds `train` runs."""
    log_frequency: Count | None = None
    """Frames between rows of `train_df`. By default there are 100 rows."""
    eval_frequency: Annotated[Count | Literal["auto"] | None, either("a count of frames, or null")] = "auto"
    """Frames between evaluations. By default there are 10, and with null only the last. If it is set without
    `eval_episodes`, it is thinned to at most 20 evaluations."""
    eval_episodes: Count = 10
    """Episodes for each body in an evaluation."""
    final_eval_episodes: Count | None = None
    """Episodes for each body in the evaluation at the end of the budget. By default, `eval_episodes`."""
    eval_max_t: Count | None = None
    """Steps after which evaluation cuts an episode short. By default the environment's own limit, or 10,000."""
    stop_return: Real | None = None
    """Stop once every body's evaluation reaches this."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """Torch threads. They change results in the last digits. By default, 1 for small nets."""
    workers: Annotated[Count, Field(le=1024)] | None = None
    """The most processes that may step environments at once. They never change results. By default, one a core."""
    compile: Annotated[bool | Literal["auto"], either('true, false or "auto"')] = "auto"
    """Whether to compile acting and updating. `auto` does where the run is long enough to repay it."""

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.stop_return is not None and self.eval_frequency is None:
            raise SpecError("needs evaluations along the way, but eval_frequency is null", "stop_return")
        return self
