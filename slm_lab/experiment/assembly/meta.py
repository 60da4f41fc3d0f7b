"""The spec's `meta` block."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from slm_lab.experiment.assembly.objective import Objective, Pruner
from slm_lab.spec.errors import SpecError, under
from slm_lab.spec.settings import AS_LIST, Count, NamedCall, Positive, Real, Settings, Whole, either
from slm_lab.storage.archive import FORMAT

_OPPONENTS = BeforeValidator(lambda given: [given] if isinstance(given, str) and given != "auto" else given)


class MetaSettings(Settings):
    """How a spec is run. Frequencies count each environment's frames."""

    seed: Whole | None = None
    """The source of every random stream. If absent, one is drawn and recorded."""
    max_session: Annotated[Count, Field(le=10_000)] = 1
    """How many seeds `train` runs, and each trial of a search."""
    max_trial: Annotated[Count, Field(le=100_000)] = 20
    """How many trials `search` samples, for each cell of its grid. A pure grid runs each cell once."""
    objective: Objective = Objective()
    """What a search optimises."""
    pruner: Pruner | None = None
    """Stop a search's poor trials early."""
    leaders: Whole = 3
    """How many of a search's best trials run again on fresh seeds, before a winner is named. By default
    none do in a pure grid that spans environments."""
    leader_sessions: Annotated[Count, Field(le=10_000)] | None = None
    """How many fresh seeds each leader gets. By default `max_session`, and 5 at least."""
    log_frequency: Count | None = None
    """Frames between rows of `train_df`. By default there are 100 rows, or one for each generation."""
    eval_frequency: Annotated[Count | Literal["auto"] | None, either("a count of frames, or null")] = "auto"
    """Frames between evaluations. By default there are 10, and with null only the last. If it is set without
    `eval_episodes`, it is thinned to at most 20 evaluations."""
    eval_generations: Count | None = None
    """For evolution, generations between evaluations, in place of `eval_frequency`. Where the budget is
    `max_generation`, there are 10 evaluations by default."""
    eval_episodes: Count = 10
    """Episodes for each body in an evaluation."""
    final_eval_episodes: Count | None = None
    """Episodes for each body in the evaluation at the end of the budget. By default, `eval_episodes`."""
    eval_max_t: Count | None = None
    """Steps after which evaluation cuts an episode short. By default the environment's own limit. Without one,
    it follows `eval_budget`, up to 10,000 or twice the longest training episode."""
    eval_budget: Annotated[Positive | Literal["auto"] | None, either("a positive number, or null")] = "auto"
    """The steps that an evaluation or the baseline may take, for each frame between two evaluations. By default 0.5,
    or where `eval_episodes` is given, null: every episode is played."""
    eval_policy: Literal["auto", "greedy", "sample"] = "auto"
    """Whether evaluation takes a policy's likeliest action, or draws one from it. `auto` draws in a competitive game,
    and is greedy elsewhere. Frozen agents do the same."""
    eval_against: Annotated[list[str] | Literal["auto"], either('a list of opponents, or "auto"'), _OPPONENTS] = "auto"
    """In a game, the opponents that each side is scored against: `Random`, a run's folder, or `module:function`. `auto`
    is Random where learners compete with each other. With none, the spec's own agents play each other."""
    callbacks: Annotated[list[NamedCall], AS_LIST] = []
    """Each is `module:Class`, `wandb` or `mlflow`, or an object with that `name` and [its arguments](callbacks.md)."""
    stop_return: Real | None = None
    """Stop once the evaluation of every body that learns reaches this."""
    checkpoint_frequency: Count | None = None
    """Frames between checkpoints. By default there is one every 90 seconds. They never change results."""
    tensorboard: bool = False
    """Write TensorBoard events too, into each session's folder."""
    deterministic: bool = False
    """Have torch refuse any operation that it cannot repeat exactly. On the CPU, the lab's own always repeat."""
    executor: Literal["local", "ray"] = "local"
    """Where sessions run."""
    ray_address: str | None = None
    """The Ray cluster to join. By default `$RAY_ADDRESS`, or else a new one on this machine."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """Torch threads. They change results in the last digits. By default 1 for small nets, and otherwise up to 4,
    within any limit that `OMP_NUM_THREADS` or a scheduler sets."""
    workers: Annotated[Count, Field(le=1024)] | None = None
    """The most processes that work at once, on sessions or environments. They never change results. By default, as
    many as the cores can run with `threads` each."""
    compile: Annotated[bool | Literal["auto"], either('true, false or "auto"')] = "auto"
    """Whether to compile acting and updating. `auto` does where the run is long enough to repay it."""
    compile_from: Whole | None = None
    """The frame from which updates run compiled, and acting from twice that. Until then another process builds them.
    By default it is 0 where `compile` is true, and with `auto` late enough to hide the build."""
    trace: bool | None = None
    """Whether a step that is not compiled repeats a trace of its operations, and so skips its Python code. By
    default it does, unless `compile` is false."""
    overlap: bool | None = None
    """Whether an agent with a replay trains while its environments step, and so a tick later than it otherwise would.
    The result is the same on any number of workers. By default it does, unless `defaults` is `classic`."""
    defaults: Literal["tuned", "classic"] = "tuned"
    """What the keys that the spec leaves out get. `tuned` values [follow the task](defaults.md), and take the place of
    some of those in this reference. `classic` ones are those in this reference."""
    format: Annotated[Count, Field(le=FORMAT)] = FORMAT
    """The run format whose defaults apply to the keys that this spec leaves out."""

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.eval_generations and isinstance(self.eval_frequency, int):
            raise SpecError("is given beside eval_frequency. Keep one.", "eval_generations")
        self.require_evaluations_for("stop_return")
        if self.tensorboard:
            from slm_lab.analysis.tensorboard import import_tensorboard

            with under("tensorboard"):
                import_tensorboard()
        return self

    @property
    def overlaps(self) -> bool:
        return self.defaults == "tuned" if self.overlap is None else self.overlap

    def require_evaluations_for(self, key: str) -> None:
        if getattr(self, key) is not None and self.eval_frequency is None and not self.eval_generations:
            raise SpecError("needs evaluations along the way, but eval_frequency is null", key)
