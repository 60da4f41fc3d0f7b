"""The base of algorithms with nets: it runs their `act` and `update` as steps, eagerly or compiled."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from slm_lab.agent.actor import Actor
from slm_lab.agent.algorithm.base import Algorithm, AlgorithmSettings
from slm_lab.agent.algorithm.random import draw_actions
from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.net.base import NETS, Net
from slm_lab.agent.net.heads import Centralized
from slm_lab.agent.noise import ColoredNoise
from slm_lab.agent.normalize import EPSILON_OF_FORMAT_1, RewardScaler, StateReader
from slm_lab.agent.schedules import Hyper
from slm_lab.compute.device import DeviceColumn, Twins
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.step import Batch, Step, as_batch
from slm_lab.compute.weights import Target, state_tensors
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.spec.settings import Fraction, Real

Column = TypeVar("Column", Tensor, np.ndarray)
_RED = 2.0  # the colour of a random start's noise, which strays furthest
_EARLY_TRANSITIONS = 256  # over which statistics follow every tick, so that even the first rollout is in their units
_INFERENCE_BYTES = 2**21  # of states in one pass: more would fall out of the processor's cache


def following(batch: Mapping[str, Column]) -> dict[str, Column]:
    """What came after each transition, under the names that nets read: `next_state` as `state`, and so on."""
    return {name.removeprefix("next_"): column for name, column in batch.items() if name.startswith("next_")}


class LearnerSettings(AlgorithmSettings):
    gamma: Fraction = 0.99
    """The discount."""
    noise_color: Annotated[Real, Field(ge=0, le=2)] = 0.0
    """How exploration noise is correlated from step to step: 0 is white, 1 pink and 2 red."""


@dataclass(slots=True)
class Progress:
    """Counters, kept off the module because its attributes are slow to set."""

    frame: int = 0
    trained_at: int = 0  # the frame of the latest training
    transitions: int = 0
    updates: int = 0
    loss: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)  # of each statistic, since the last log point
    counts: dict[str, int] = field(default_factory=dict)

    saved = ("frame", "trained_at", "transitions", "updates", "loss", "sums", "counts")


class Learner(Algorithm):
    """A subclass builds its nets, and writes four methods: `act`, `update`, `ready` and `learn`.

    `act` and `update` are plain torch, and may be compiled. So they may read only their arguments, parameters,
    buffers and `self.hyper`, and may not branch on a tensor's value. `ready` and `learn` are ordinary Python.
    """

    Settings = LearnerSettings
    memory: Any
    takes_dueling = False
    random_start = False  # whether to act uniformly at random until `training_start_step`
    noise_size: int  # columns of uniform noise that `act` takes
    twins: Twins | None = None  # of its tensors, where it runs on a GPU

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        first = context.groups[0]
        self.net_settings, self.critic_settings = context.agent.net, context.agent.critic_net or context.agent.net
        self.optimizers: Any = nn.ModuleList()
        self.carriers: list[Net] = []  # the nets that keep a state from step to step
        self.acting_carriers: list[Net] = []  # those of them that are no critic's
        self.hyper = Hyper(settings)
        epsilon = EPSILON_OF_FORMAT_1 if context.format == 1 else 0.0
        self.reader = StateReader(context.states, context.envs[first.e].normalize_obs, first.global_states, epsilon)
        self.rewards = RewardScaler(settings.gamma, epsilon)
        self._first_rows: dict[Group, int] = {}
        for group in context.groups:
            self._number_rows(group)
        with under("memory"):
            self.memory = MEMORIES.find(context.agent.memory.name)(context.agent.memory, context)
        self.rng = context.rng("learn")
        self.progress = Progress()
        readers = {"state": self.reader, "global_state": self.reader.of_global}
        self._observed = {name: reader.moments for name, reader in readers.items() if reader and reader.moments}
        self._scales_early = bool(self._observed) and context.format > 1
        self.statistics = dict(self._observed)  # those that the nets are fitted to, and so are saved with them
        self.saved = ("memory", "rng", "progress", "rewards", "statistics", *self.saved)
        self.born = 0  # the frame at which its life began
        # An agent with several learners replaces these, to run their steps together.
        self.run_update: Callable[..., Columns] = self.run_alone
        self.run_updates: Callable[..., Iterable[Columns]] = self._run_each
        self.run_estimate: Callable[..., np.ndarray] | None = None
        self._advance_hyper = self.hyper.advance
        self._rates: list[tuple[np.ndarray, Callable[[int], float], bool]] = []
        self._opening_noise: dict[Group, ColoredNoise] = {}
        self._update_steps: dict[tuple[Any, int, int], Step] = {}

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        """Return "action", and any other columns to keep with it. Without noise, act greedily."""
        raise NotImplementedError

    def update(self, batch: Batch) -> Batch:
        """Take one optimiser step. Return "loss", and any other single numbers to log."""
        raise NotImplementedError

    def ready(self) -> bool:
        """Whether to `learn` now. It is asked once a tick."""
        raise NotImplementedError

    def learn(self) -> None:
        """Take batches from `self.sample()`, and pass them to `self.optimize`."""
        raise NotImplementedError

    @classmethod
    def check_settings(cls, agent: Any) -> None:
        for key in ("net", "critic_net"):
            net = getattr(agent, key)
            if net and NETS.find(net.type).dueling and not cls.takes_dueling:
                plain = net.type.removeprefix("Dueling")
                raise SpecError(f"a dueling net is only for Q-learning. Use {plain}.", key, "type")

    def make_net(self, critic: bool = False, appended: int = 0, centralized: bool = False) -> Net:
        """A new net, as the spec describes it. Its states may have more features `appended`, or the global state."""
        appended += self.reader.of_global.codec.width if centralized and self.reader.of_global else 0
        settings = self.critic_settings if critic else self.net_settings
        with under("critic_net" if settings is not self.net_settings else "net"):
            states = self.context.states.widened(appended=appended, replayed=not self.memory.on_policy)
            net = NETS.find(settings.type)(settings, states)
        if net.carry_size:
            net.carry_key = f"carry{len(self.carriers)}"
        net = Centralized(net, states) if centralized else net
        if net.carry_size:
            self.carriers.append(net)
            self.acting_carriers += [] if critic else [net]
        return net

    def make_optimizer(
        self, *modules: nn.Module, critic: bool = False, kind: Callable[..., Optimizer] = Optimizer
    ) -> Optimizer:
        """The spec's optimiser for these modules, with its clipping and its schedule. It joins `self.optimizers`."""
        net = self.critic_settings if critic else self.net_settings
        optimizer = kind(modules, net.optim_spec, net.clip_grad_val)
        self.optimizers.append(optimizer)
        if scheduler := net.lr_scheduler_spec:
            self._rates.append((optimizer.lr.numpy(), scheduler.rate(net.optim_spec.lr), scheduler.by_age))
        return optimizer

    @contextmanager
    def in_mode(self, training: bool, net: nn.Module | None = None) -> Iterator[None]:
        """Put a net, or all but the target nets, in training or evaluation mode for a while.

        They are otherwise in evaluation mode, except during an off-policy update.
        """
        parts = self._modal if net is None else list(net.modules())
        _set_training(parts, training)
        try:
            yield
        finally:
            _set_training(parts, not training)

    def sample(self) -> Columns:
        """The memory's next batch, with rewards as they are to be learned."""
        return self.rewards.normalized(self.memory.sample())

    def optimize(self, columns: Columns, update: Callable[[Batch], Batch] | None = None, steps: int = 1) -> Columns:
        """Run `update` (by default `self.update`) on these columns, log what it returns, and count its `steps`."""
        return self._log(self.run_update(update or self.update, columns), steps)

    def optimize_each(self, batches: Iterable[Columns]) -> None:
        """`optimize` on batches of one shape, in turn. Making them must not read the nets, which may lag meanwhile."""
        for results in self.run_updates(self.update, iter(batches)):
            self._log(results, 1)

    def _run_each(self, update: Callable[[Batch], Batch], batches: Iterator[Columns]) -> Iterator[Columns]:
        return (self.run_update(update, columns) for columns in batches)

    def record(self, **statistics: float) -> None:
        """Log numbers that no update returns."""
        self._log({name: np.asarray(value) for name, value in statistics.items()}, steps=0)

    def _log(self, results: Columns, steps: int) -> Columns:
        progress = self.progress
        for name, result in results.items():
            if not result.ndim:
                value = float(result)
                if not math.isfinite(value):
                    raise RunError(
                        f"{self.context.locate()}: the {name} of {self.context.agent.name} is {value}. "
                        "Try a lower learning rate, clip_grad_val, normalize_obs or normalize_reward."
                    )
                progress.sums[name] = progress.sums.get(name, 0.0) + value
                progress.counts[name] = progress.counts.get(name, 0) + 1
        progress.loss = float(results.get("loss", progress.loss))
        progress.updates += steps
        return results

    def run_alone(self, update: Callable[[Batch], Batch], columns: Columns) -> Columns:
        key = update, len(columns), len(columns.get("state", ()))
        if key not in self._update_steps:
            name = f"{type(self).__name__}.{update.__name__}"
            compiler = self.context.compiler
            self._update_steps[key] = Step(name, self, self.prepared(update), columns, compiler, compiler.from_frame)
        return self._update_steps[key](columns)

    def infer(self, function: Callable[[Batch], Tensor], columns: Columns) -> np.ndarray:
        """Run a net eagerly, without gradients, on any number of rows."""
        twins = self.twins
        size = min(max(_INFERENCE_BYTES * (32 if twins else 1) // columns["state"][0].nbytes, 1), 4096)

        def run(chunk: Batch) -> Tensor:
            return function(self.reader.read(chunk))

        if twins:
            twins.refresh()
        with torch.inference_mode():
            chunks = (
                as_batch({name: column[start : start + size] for name, column in columns.items()})
                for start in range(0, len(columns["state"]), size)
            )
            return np.concatenate([(twins.evaluate(run, own).cpu() if twins else run(own)).numpy() for own in chunks])

    def live(self, tensor: Tensor) -> Tensor:
        """What steps compute with in place of one of its tensors: that tensor, or on a GPU its twin."""
        return self.twins.of(tensor) if self.twins else tensor

    def kept_on_device(self, columns: Columns) -> Any:
        """Columns that many minibatches are to be taken from."""
        if not self.twins:
            return columns
        return {name: DeviceColumn(tensor.to(self.twins.device)) for name, tensor in as_batch(columns).items()}

    @property
    def updates(self) -> int:
        return self.progress.updates

    @property
    def explore_var(self) -> float | None:
        return self.hyper.scheduled.get("explore_var")

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                self.act_for(group, rng, greedy)

    def act_for(self, group: Group, rng: np.random.Generator, greedy: bool) -> None:
        if self.random_start and not greedy and self.acts_randomly(self.progress.frame):
            self.act_randomly(group, rng)
            return
        if group.actor is None:
            if self.context.task_of(group) != self.context.task_of(self.context.groups[0]):
                raise self.context.unforeseen(group)
            group.actor = Actor(self, group, greedy)
        group.actor.act(rng)

    def act_randomly(self, group: Group, rng: np.random.Generator) -> None:
        if not (self.settings.noise_color and group.actions.bounded.all()) or group.actions.branches:
            draw_actions(group, rng)
            return
        if group not in self._opening_noise:
            self._opening_noise[group] = ColoredNoise(self.context.seed, group, group.actions.continuous, _RED)
        group.rows.action[...] = 2 * self._opening_noise[group].now() - 1

    def acts_randomly(self, frame: int) -> bool:
        return self.random_start and frame < self.settings.training_start_step

    def space_update(self, body_a: DataSpace, frame: int) -> float | None:
        for group in body_a.groups:
            if group.transitions is not None:
                self.take(group.e, group.transitions)
        if self._scales_early and self.progress.transitions <= _EARLY_TRANSITIONS and not self.progress.trained_at:
            self.reader.refresh()
        if not self.advance(frame):
            return None
        self.train_now()
        return self.progress.loss

    def take(self, e: int, transitions: Columns) -> None:
        """Remember one tick's transitions, or as many as `largest_block` allows."""
        for name, moments in self._observed.items():
            moments.add(transitions[name])
        self.memory.add(self.rewards.on_arrival(e, transitions) if self.rewards.needed else transitions)
        self.progress.transitions += len(transitions["row"])

    def largest_block(self) -> int:
        """How many transitions, from several ticks, it can `take` at once."""
        return 1 if self.rewards.moments else self.memory.largest_block

    def missing(self) -> int:
        """How many more transitions it needs at least to be `ready`, unless an episode ends."""
        return 1

    def slack(self) -> int:
        """How many of those it can do without, to train together with other bodies."""
        return 0

    def advance(self, frame: int) -> bool:
        """Move on to this frame, and say whether to `train_now`."""
        self.progress.frame = frame
        self._advance_hyper(frame)
        return self.ready()

    def train_now(self) -> None:
        self.progress.trained_at = self.progress.frame
        self._set_rates()
        if self.rewards.needed:
            self.rewards.refresh()
        self.refresh_and_learn()

    def refresh_and_learn(self) -> None:
        if self._observed:
            self.reader.refresh()
        self.learn()

    def first_row(self, group: Group) -> int:
        """Where a group's rows start among this learner's."""
        return self._first_rows[group]

    def add_group(self, group: Group) -> None:
        super().add_group(group)
        self._number_rows(group)
        self.memory.add_rows(len(group.rows))

    def abandon(self, group: Group) -> None:
        rows = self._first_rows[group] + np.arange(self.context.rows_in(group))
        self.rewards.returns[rows] = 0
        self.memory.abandon(rows)

    def load_weights(self, weights: Columns) -> None:
        super().load_weights(weights)
        if self.twins:
            self.twins.send()

    def weights(self) -> Columns:
        if self.twins:
            self.twins.fetch()
        moments = {
            f"{name}.{part}": array for name, own in self.statistics.items() for part, array in own.learned().items()
        }
        return super().weights() | {f"statistics.{name}": array for name, array in moments.items()}

    @property
    def arrays(self) -> Columns:
        """Live views of all that its steps may read or change."""
        return self._arrays

    @cached_property
    def _arrays(self) -> Columns:
        """Cached under a private name, since a public attribute that appears would count as unsaved state."""
        return {name: tensor.detach().numpy() for name, tensor in state_tensors(self).items()}

    def report(self) -> dict[str, float]:
        """The current schedules, and the mean of each statistic since the last log point."""
        progress = self.progress
        means = {name: total / progress.counts[name] for name, total in progress.sums.items()}
        progress.sums, progress.counts = {}, {}
        rates = [optimizer.lr.item() for optimizer in self.optimizers]
        return ({"lr": float(f"{rates[0]:.7g}")} if rates else {}) | self.hyper.scheduled | means

    def get_state(self) -> dict[str, Any]:
        if self.twins:
            self.twins.fetch()
        return super().get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self.twins:
            self.twins.send()
        self.hyper.advance(self.progress.frame)
        if self.progress.trained_at:
            self._set_rates()

    def _set_rates(self) -> None:
        for lr, rate, by_age in self._rates:
            lr[()] = rate(self.progress.trained_at - by_age * self.born)

    def _number_rows(self, group: Group) -> None:
        self._first_rows[group] = len(self.rewards.returns)
        self.rewards.add_rows(self.context.rows_in(group), group.e, self.context.envs[group.e])

    def prepared(self, update: Callable[[Batch], Batch]) -> Callable[[Batch], Batch]:
        def run(batch: Batch) -> Batch:
            # On-policy, an update must see the very policy that acted.
            with nullcontext() if self.memory.on_policy else self.in_mode(training=True), torch.enable_grad():
                return update(self.reader.read(batch))

        return run

    @cached_property
    def _modal(self) -> list[nn.Module]:
        targets = {part for module in self.modules() if isinstance(module, Target) for part in module.modules()}
        return [module for module in self.modules() if module not in targets]


def _set_training(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        vars(module)["training"] = training  # `nn.Module.train` is too slow for every update
