"""When a learner trains: on every tick, on each rollout, or after every few transitions."""

from slm_lab.agent.blocks import LearnerSettings
from slm_lab.agent.memory.base import Memory
from slm_lab.agent.training.progress import Progress
from slm_lab.spec.settings import Count, Whole


class OffPolicySettings(LearnerSettings):
    training_frequency: Count = 4
    """Transitions between trainings."""
    training_iter: Count | None = None
    """Batches in each training, of which there is then at most one a tick. By default there is one batch for every
    `training_frequency` transitions, however many copies make them."""
    training_batch_iter: Count = 1
    """Updates on each batch."""
    training_start_step: Whole = 1000
    """Frames to collect before the first training."""
    num_step_returns: Count = 1
    """Steps of reward in a target."""

    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        if self.training_iter is None:
            return self.training_batch_iter / self.training_frequency
        return self.training_iter * self.training_batch_iter / max(self.training_frequency, rows)


class DelayedSettings(OffPolicySettings):
    """For algorithms with an actor, which by default update once for each transition."""

    training_frequency: Count = 1
    """Transitions between trainings."""
    policy_delay: Count = 1
    """Updates of the critics for each update of the actor."""


class OfflineSettings(LearnerSettings):
    """For algorithms that learn from a dataset alone. The environment stands still, and each frame is one update."""

    def updates_per_frame(self, rows: int, episodic: bool) -> float:
        return 1


class Periods:
    """Counts the periods that a growing number passes."""

    saved = ("latest",)

    def __init__(self, length: int) -> None:
        self.length, self.latest = length, 0

    def passed(self, now: int) -> int:
        """Since it was last asked."""
        count, self.latest = now // self.length - self.latest // self.length, now
        return count


class Pace:
    """One batch on every tick."""

    saved: tuple[str, ...] = ()
    batches = updates_per_batch = 1  # in the training phase that is due

    def is_due(self) -> bool:
        return True

    def missing_transitions(self) -> int:
        """How many more it takes at least until a phase is due, unless an episode ends."""
        return 1

    def optional_transitions(self) -> int:
        """How many transitions a body may do without, so as to train in the same batch as other bodies."""
        return 0


class RolloutPace(Pace):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def is_due(self) -> bool:
        return self._memory.ready()

    def missing_transitions(self) -> int:
        return self._memory.missing()

    def optional_transitions(self) -> int:
        return 0 if self._memory.whole_episodes else self._memory.wanted // 4


class ReplayPace(Pace):
    saved = ("periods",)

    def __init__(self, settings: OffPolicySettings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        self.periods, self.updates_per_batch = Periods(settings.training_frequency), settings.training_batch_iter

    def is_due(self) -> bool:
        passed = self.periods.passed(self._progress.transitions)
        self.batches = self._settings.training_iter or passed
        return bool(passed) and self._progress.frame > self._settings.training_start_step

    def missing_transitions(self) -> int:
        return self.periods.length - self._progress.transitions % self.periods.length
