"""The keys of TPG."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from slm_lab.agent.evolution.base import EvolutionSettings
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Fraction, Whole

Several = Annotated[Count, Field(ge=2)]


class TPGSettings(EvolutionSettings):
    population: Several = 360
    """How many teams breeding fills up to."""
    population_counts: Literal["roots", "teams"] = "roots"
    """Whether `population` counts the root teams or all of them."""
    gap: Annotated[Fraction, Field(gt=0, lt=1)] = 0.5
    """The share of the roots that each generation deletes."""
    elites: bool = True
    """The champion and each task's best team survive, and go on competing even when a learner points at them."""
    selection: Literal[
        "min", "max", "average", "pareto_dominate", "pareto_non_dominated", "lexicase_static", "lexicase_dynamic"
    ] = "min"
    """How teams are ranked on several tasks."""
    scorings: Count = 5
    """A team plays in this many generations, and is then skipped. Its score is the mean of all that it played."""
    rescore_best: Whole = 10
    """This many of the best survivors, from the champion on, are never skipped."""

    operations: Literal["basic", "full", "robo"] = "basic"
    """The set that instructions are drawn from."""
    registers: Count = 8
    """Of each program. An action program has more if the action is wider."""
    keep_registers: bool = True
    """Registers keep their values from step to step of an episode. Otherwise each run starts from zeros."""
    traversal: Literal["team", "learner"] = "team"
    """What a decision may pass only once. Evolved graphs have no cycles, so the two play alike."""
    real_actions: bool = False
    """Action programs make the discrete choices too. They always give the continuous entries."""
    pack_rgb: bool = True
    """A pixel of a [height, width, 3] image of bytes is one input, 65536 R + 256 G + B."""
    memory_writes: Literal["quadratic", "cauchy", "cauchy_half"] | None = None
    """Adds indexed memory, with this distribution of a write over its rows."""
    memory_rows: Count = 100
    """Of the indexed memory. It has a column for each register."""

    initial_team_size: Several = 5
    """The most learners in a team of the first generation."""
    max_team_size: Several | None = None
    """The most learners in any team."""
    initial_program_size: Count = 128
    """The most instructions in a bid program of the first generation."""
    initial_action_program_size: Count = 64
    """The same for an action program."""
    max_program_size: Count = 256
    """The most instructions in any program."""

    p_delete_learner: Fraction = 0.7
    """A child's k-th deletion of a learner has this chance to the power k. The first failure ends them."""
    p_add_learner: Fraction = 0.7
    """The same for adding a surviving learner."""
    p_mutate_learner: Fraction = 0.3
    """The chance that each of a child's learners is replaced by a mutated copy."""
    p_mutate_program: Fraction = 0.66
    """The chance that a copy's bid program mutates, given that it or the action does."""
    p_mutate_action: Fraction = 0.33
    """The chance that a copy's action mutates, on the same condition."""
    p_action_program: Fraction = 0.5
    """The chance that an action's mutation changes its action program, if it runs one, and nothing else."""
    p_atomic: Fraction = 0.5
    """The chance that a new action is atomic, and no pointer to a team."""
    p_delete_instruction: Fraction = 0.5
    """The chance that a program's mutation deletes an instruction."""
    p_mutate_instruction: Annotated[Fraction, Field(gt=0)] = 1.0
    """The chance that it redraws one field of an instruction."""
    p_swap_instructions: Fraction = 1.0
    """The chance that it swaps two instructions."""
    p_add_instruction: Fraction = 0.5
    """The chance that it inserts a random instruction."""
    rampancy_every: Count | None = None
    """With n, the children bred after generations 2n, 3n and so on (from 0) get several rounds of mutation."""
    rampancy_rounds: tuple[Count, Count] = (5, 5)
    """The fewest and the most of those rounds."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for initial, limit in (
            ("initial_team_size", "max_team_size"),
            ("initial_program_size", "max_program_size"),
            ("initial_action_program_size", "max_program_size"),
        ):
            if getattr(self, initial) > (getattr(self, limit) or float("inf")):
                raise SpecError(f"is less than {initial}, {getattr(self, initial)}. Lower that too.", limit)
        if self.rampancy_rounds[0] > self.rampancy_rounds[1]:
            raise SpecError("should be the fewest rounds, then the most", "rampancy_rounds")
        if self.p_mutate_learner and not (self.p_mutate_program or self.p_mutate_action):
            problem = "is 0, as is p_mutate_action, so a learner cannot mutate"
            raise SpecError(f"{problem}. Raise one, or set p_mutate_learner to 0.", "p_mutate_program")
        return self

    def idle_keys(self) -> Iterator[str]:
        if not self.memory_writes:
            yield from self.changed("memory_rows")
        if not self.rampancy_every:
            yield from self.changed("rampancy_rounds")
