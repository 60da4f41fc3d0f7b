"""The trainer: all that an algorithm with nets needs done, and that is not its mathematics."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from slm_lab.agent.bonus import RND
from slm_lab.agent.net.base import Net, NetSettings
from slm_lab.agent.noise import ColoredNoise
from slm_lab.agent.normalize import RewardScaler
from slm_lab.agent.returns import next_columns
from slm_lab.agent.training.actor import Actor
from slm_lab.agent.training.interface import Trainable
from slm_lab.agent.training.pace import OffPolicySettings, Pace, Periods, ReplayPace, RolloutPace
from slm_lab.agent.training.progress import Progress
from slm_lab.agent.training.steps import Steps
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.weights import Target
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import RunError

_RED = 2.0  # the colour of a random start's noise, which strays furthest
_EARLY_TRANSITIONS = 256  # over which statistics follow every tick, so that even the first rollout is in their units


class _ScheduledRate(NamedTuple):
    lr: np.ndarray  # a view of the optimiser's
    at: Callable[[int], float]
    by_age: bool


class Trainer:
    """On each tick it has the learner `act`, feeds its memory, and if the learner is `ready`, has it `learn`."""

    saved = ("rewards", "pace", "target_periods", "born")

    def __init__(self, learner: Trainable, steps: Steps, progress: Progress, epsilon: float, bonus: RND | None) -> None:
        """`epsilon` is added to the variance of returns."""
        self._learner, self.steps, self.progress = learner, steps, progress
        self._memory, self._reader, self._hyper = learner.memory, steps.reader, learner.hyper
        self._bonus, settings = bonus, learner.settings
        self.pace = RolloutPace(self._memory) if learner.on_policy else Pace()
        if isinstance(settings, OffPolicySettings) and learner.on_policy is False:
            self.pace = ReplayPace(settings, progress)
        # Such a learner trains after it has next acted, so that its environments can step meanwhile.
        self.overlaps = learner.context.overlaps and isinstance(self.pace, ReplayPace)
        self._has_trained: bool | None = None  # on this tick, once that has been decided
        starts_randomly = learner.random_start and not self._memory.keeps_sequences  # those need the nets' carries
        self._random_frames: int = getattr(settings, "training_start_step", 0) if starts_randomly else 0
        self.rewards = RewardScaler(settings.gamma, epsilon)
        self._first_rows: dict[Group, int] = {}
        for group in learner.context.groups:
            self._number_rows(group)
        readers = {"state": self._reader, "global_state": self._reader.of_global}
        self.observed = {name: reader.moments for name, reader in readers.items() if reader and reader.moments}
        self._scales_early = bool(self.observed) and learner.context.format > 1
        self.born = 0  # the frame at which the learner's life began
        self.target_periods: list[Periods] = []
        self._targets: list[tuple[Target, NetSettings]] = []
        self._rates: list[_ScheduledRate] = []
        # By whether they are greedy, and whether they sample all the same.
        self._actors: dict[tuple[bool, bool], WeakKeyDictionary[Group, Actor]] = defaultdict(WeakKeyDictionary)
        self._opening_noise: dict[Group, ColoredNoise] = {}
        self._rollout: Columns = {}  # the one that is being learned from
        self._errors: np.ndarray | None = None  # of the latest update

    def add_optimizer(self, optimizer: Optimizer, net: NetSettings) -> None:
        if scheduler := net.lr_scheduler_spec:
            self._rates.append(
                _ScheduledRate(optimizer.lr.numpy(), scheduler.rate(net.optim_spec.lr), scheduler.by_age)
            )

    def add_target(self, target: Target, net: NetSettings) -> None:
        self._targets.append((target, net))
        self.target_periods.append(Periods(net.update_frequency))

    # Acting

    def act_for(self, group: Group, rng: np.random.Generator, greedy: bool) -> None:
        if self.progress.frame < self._random_frames and not greedy:
            self._act_randomly(group, rng)
            return
        actors = self._actors[greedy, group.samples]
        if (actor := actors.get(group)) is None:
            context = self._learner.context
            if context.task_of(group) != context.task_of(context.groups[0]):
                raise context.unforeseen(group)
            actor = actors[group] = Actor(self._learner, self.steps, group, greedy)
        actor.act(group, rng)

    def acts_randomly(self, frame: int) -> bool:
        return frame < self._random_frames

    def _act_randomly(self, group: Group, rng: np.random.Generator) -> None:
        if not (self._learner.settings.noise_color and group.actions.bounded.all()) or group.actions.branches:
            group.draw_actions(rng)
            return
        if group not in self._opening_noise:
            self._opening_noise[group] = ColoredNoise(self._learner.context.seed, group, group.actions.continuous, _RED)
        group.rows.action[...] = 2 * self._opening_noise[group].now() - 1

    # Experience

    def take(self, e: int, transitions: Columns) -> None:
        """Remember one tick's transitions, or as many as `largest_block` allows."""
        for name, moments in self.observed.items():
            states = transitions[name]
            moments.add(self._memory.states_to_learn_from(states) if name == "state" else states)
        self._memory.add(self.rewards.on_arrival(e, transitions) if self.rewards.needed else transitions)
        self.progress.transitions += len(transitions["row"])

    def largest_block(self) -> int:
        """How many transitions, from several ticks, it can `take` at once."""
        return 1 if self.rewards.moments else self._memory.largest_block

    def sample(self) -> Columns:
        batch = self.rewards.normalized(self._memory.sample())
        self._rollout = batch if self._learner.on_policy else {}
        return self._with_bonus(batch, self._bonus) if self._bonus else batch

    def _with_bonus(self, batch: Columns, rnd: RND) -> Columns:
        """A transition of several steps gets the bonus of its last state for each of them."""
        if not len(batch["reward"]):
            return batch
        results = rnd.score_and_learn(
            batch["next_state"], self.steps, self._learner.rng if self._memory.on_policy else None
        )
        bonus, gamma = rnd.bonus(self.log(results, 0)["novelty"], self.progress.frame), self._learner.settings.gamma
        if "discount" in batch and gamma < 1:
            bonus *= (1 - batch["discount"]) / (1 - gamma)
        return batch | {"reward": batch["reward"] + bonus}

    def batches(self, sample: Callable[[], Columns]) -> Iterator[Columns]:
        for _ in range(self.pace.batches):
            batch, self._errors = sample(), None
            for _ in range(self.pace.updates_per_batch):
                yield batch
            if self._errors is not None:
                self._memory.take_errors(self._errors)

    def first_row(self, group: Group) -> int:
        """Where a group's rows start among this learner's."""
        return self._first_rows[group]

    def add_group(self, group: Group) -> None:
        self._number_rows(group)
        self._memory.add_rows(len(group.rows))

    def abandon(self, group: Group) -> None:
        rows = self._first_rows[group] + np.arange(self._learner.context.rows_in(group))
        self.rewards.returns[rows] = 0
        self._memory.abandon(rows)

    def _number_rows(self, group: Group) -> None:
        context, self._first_rows[group] = self._learner.context, len(self.rewards.returns)
        self.rewards.add_rows(context.rows_in(group), group.e, context.envs[group.e])

    # Training

    def tick(self, groups: list[Group], frame: int) -> float | None:
        """Take the groups' transitions, and train if that is due. Returns the loss, if it was."""
        progress = self.progress
        if self.overlaps and self._has_trained is None:  # in a loop that has given it no turn during the step
            self.train_if_ready()
        for group in groups:
            if group.transitions is not None:
                self.take(group.e, group.transitions)
        if self._scales_early and progress.transitions <= _EARLY_TRANSITIONS and not progress.trained_at:
            self._reader.refresh()
        self.advance(frame)
        if not self.overlaps:
            self.train_if_ready()
        has_trained, self._has_trained = self._has_trained, None
        return progress.loss if has_trained else None

    def advance(self, frame: int) -> None:
        """Move the schedules on to this frame."""
        self.progress.frame = frame
        self._hyper.advance(frame)

    def train_if_ready(self) -> None:
        self._has_trained = self._learner.ready()
        if self._has_trained:
            self.train()

    def train(self) -> None:
        """One training phase.

        Observation statistics are part of the policy. So on-policy they move after the phase, except for the first
        rollout, which was played with none.
        """
        on_policy, self.progress.trained_at = self._learner.on_policy, self.progress.frame
        self.steps.before_training()
        self._set_rates()
        if self.rewards.needed:
            self.rewards.refresh()
        self._move_targets()
        if self.observed and not (on_policy and self.progress.updates):
            self._reader.refresh()
        self._learner.learn()
        if on_policy:
            self._move_statistics()
        self.steps.after_training()

    def log(self, results: Columns, steps: int) -> Columns:
        if name := self.progress.add(results):
            context = self._learner.context
            raise RunError(
                f"{context.locate()}: the {name} of {context.agent.name} is {results[name]}. "
                "Try a lower learning rate, clip_grad_val, normalize_obs or normalize_reward."
            )
        self.progress.updates += steps
        self._errors = results.get("error")
        return results

    def catch_up(self) -> None:
        """After its state has been restored."""
        self.steps.send()
        self._hyper.advance(self.progress.frame)
        if self.progress.trained_at:
            self._set_rates()

    def _set_rates(self) -> None:
        for rate in self._rates:
            rate.lr[()] = rate.at(self.progress.trained_at - rate.by_age * self.born)

    def _move_targets(self) -> None:
        """Only training reads a target net or changes the online one, so the target can catch up just before it."""
        # Format 1 counted frames, each of which may hold many transitions. An offline agent has only frames.
        counts_frames = self._learner.context.format == 1 or self._learner.offline
        now = self.progress.frame if counts_frames else self.progress.transitions
        for (target, net), periods in zip(self._targets, self.target_periods, strict=True):
            if passed := periods.passed(now):
                fraction = 1 - (1 - net.polyak_coef) ** passed if net.update_type == "polyak" else 1.0
                target.follow(fraction, self.steps.live)

    def _move_statistics(self) -> None:
        self._reader.refresh()
        rollout, self._rollout = self._rollout, {}
        if self._normalizing_nets and len(rollout.get("state", ())) > 1:
            with self.steps.in_mode(training=True):
                for net in self._normalizing_nets:
                    self.steps.infer(net, {name: rollout[name] for name in next_columns(rollout)})

    @cached_property
    def _normalizing_nets(self) -> list[Net]:
        """Those that keep running statistics."""
        return [net for net in self.steps.owner.modules() if isinstance(net, Net) and list(net.buffers())]
