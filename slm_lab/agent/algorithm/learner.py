"""The base of algorithms with nets."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.agent.blocks import AgentBlocks, LearnerSettings
from slm_lab.agent.bonus import RND
from slm_lab.agent.context import Context
from slm_lab.agent.distributions import choice_probabilities
from slm_lab.agent.memory.base import MEMORIES, Memory
from slm_lab.agent.net.base import NETS, Net
from slm_lab.agent.net.heads import ActionAfterCells, Centralized, PolicyNet
from slm_lab.agent.normalize import EPSILON_OF_FORMAT_1, StateReader
from slm_lab.agent.schedules import Hyper
from slm_lab.agent.training.progress import Progress
from slm_lab.agent.training.steps import Estimate, Update
from slm_lab.agent.training.trainer import Trainer
from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.step import Batch
from slm_lab.compute.weights import Target
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.space.volume import DataSpace
from slm_lab.spec.errors import SpecError, under

__all__ = ["TARGET_KEYS", "Learner", "LearnerSettings"]

TARGET_KEYS = ("update_type", "update_frequency", "polyak_coef")  # of `net`


class Learner(Algorithm):
    """A subclass builds its nets, and writes `act`, `update` and `learn`. A `Trainer` does the rest.

    `act` and `update` are plain torch, and may be compiled. `learn` and `ready` are ordinary Python.
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    defaults: ClassVar[dict[str, Any]] = {"memory": {"name": "Replay"}, "net": {}}
    settings: LearnerSettings
    memory: Memory
    noise_size: int  # columns of uniform noise that `act` takes
    on_policy: bool | None = None  # the kind of memory that it needs, which also decides when it is `ready`
    random_start = False  # whether to act uniformly at random until `training_start_step`
    takes_dueling = False
    runs_on_gpu = True
    sums_gradients = False  # whether `minimize` only adds up gradients, for `apply_gradients` to take one step
    rollout_columns: ClassVar[tuple[str, ...]] = ()  # on-policy: further columns of the rollout that `update` gets
    saved: ClassVar[tuple[str, ...]] = ("rng", "progress", "statistics", "trainer")
    transient: ClassVar[tuple[str, ...]] = ("carriers", "acting_carriers", "noise_size", "sums_gradients", "value_loss")

    def __init__(self, settings: LearnerSettings, context: Context) -> None:
        super().__init__(settings, context)
        first, epsilon = context.groups[0], EPSILON_OF_FORMAT_1 if context.format == 1 else 0.0
        self.net_settings, self.critic_settings = context.agent.net_of(), context.agent.net_of(critic=True)
        self.optimizers = cast(list[Optimizer], nn.ModuleList())
        self.carriers: list[Net] = []  # the nets that keep a state from step to step
        self.acting_carriers: list[Net] = []  # those of them that are no critic's
        self.hyper = Hyper(settings)
        self.reader = StateReader(context.states, context.envs[first.e].normalize_obs, first.global_states, epsilon)
        with under("memory"):
            self.memory = MEMORIES.find(context.agent.memory_settings.name)(context.agent.memory_settings, context)
        self.rng, self.progress = context.rng("learn"), Progress()
        steps = context.steps(self, self.reader, context.compiler, self.memory.on_policy)
        rnd = None
        if context.agent.bonus:
            with under("bonus"):
                rnd = self.exploration_bonus = RND(context.agent.bonus, context.states.frame_width)
        self.trainer = Trainer(self, steps, self.progress, epsilon, rnd)
        self.statistics = dict(self.trainer.observed)  # those that the nets are fitted to, and so are saved with them

    @classmethod
    def of(cls, context: Context) -> Self:
        return cls(cast(LearnerSettings, context.agent.algorithm), context)

    # What a subclass writes

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        """Return "action", and any other columns to keep with it. Without noise, act greedily."""
        raise NotImplementedError

    def update(self, batch: Batch) -> Batch:
        """Take one optimiser step. Return "loss", and any other single numbers to log."""
        raise NotImplementedError

    def learn(self) -> None:
        """Make batches from `self.sample()` or `self.batches()`, and pass them to `self.optimize`."""
        raise NotImplementedError

    def probabilities(self, batch: Batch) -> list[Tensor] | None:
        """For a saved policy: the chance of each action [N, n] in each discrete choice, if it has chances."""
        actor = getattr(self, "actor", None)
        return choice_probabilities(actor(batch)) if isinstance(actor, PolicyNet) else None

    def state_value(self, batch: Batch) -> Tensor | None:
        """For a saved policy: the discounted return [N] that it expects, in the units of the rewards that it learns."""
        return None

    def ready(self) -> bool:
        """Whether to `learn` now. It is asked once a tick."""
        return self.trainer.pace.is_due()

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        memory = agent.memory_settings.name
        if cls.on_policy not in (None, MEMORIES.find(memory).on_policy):
            problem = (
                f"{agent.algorithm.name} is {'on' if cls.on_policy else 'off'}-policy, and cannot learn from {memory}"
            )
            raise SpecError(f"{problem}. Use {cls.defaults['memory']['name']}.", "memory", "name")
        if cls.offline and (not MEMORIES.find(memory).samples_evenly or getattr(agent.memory, "use_cer", False)):
            raise SpecError(f"{agent.algorithm.name} must see all of its data evenly. Use a plain Replay.", "memory")
        if MEMORIES.find(memory).keeps_sequences and not cls.takes_sequences:
            raise SpecError(f"{agent.algorithm.name} cannot learn from sequences. Use Replay.", "memory", "name")
        if MEMORIES.find(memory).relabels_goals and getattr(agent.algorithm, "num_step_returns", 1) > 1:
            problem = f"must be 1 with {memory}, as the steps that followed were taken for another goal"
            raise SpecError(problem, "algorithm", "num_step_returns")
        for key, net in agent.nets.items():
            if NETS.find(net.type).dueling and not cls.takes_dueling:
                plain = net.type.removeprefix("Dueling")
                raise SpecError(f"a dueling net is only for Q-learning. Use {plain}.", key, "type")
            if cls.on_policy is False and net.polyak_coef == 0 and "polyak_coef" not in cls.idle_net_keys(net):
                problem = "0 would freeze the target net, as this is the online net's weight"
                raise SpecError(f'{problem}. Use 0.005, or "update_type": "replace".', key, "polyak_coef")

    # For its constructor

    def make_net(self, critic: bool = False, appended: int = 0, centralized: bool = False) -> Net:
        """A new net, as the spec describes it. Its states may have more features `appended`, or the global state."""
        appended += self.reader.of_global.codec.width if centralized and self.reader.of_global else 0
        settings = self.critic_settings if critic else self.net_settings
        with under("critic_net" if settings is not self.net_settings else "net"):
            in_order = self.memory.on_policy or self.memory.keeps_sequences
            states = self.context.states.widened(appended=appended, replayed=not in_order)
            appends_later = bool(appended) and self.memory.keeps_sequences and hasattr(settings, "seq_len")
            net = NETS.find(settings.type)(settings, states.widened() if appends_later else states)
        if net.carry_size:
            net.carry_key = f"carry{len(self.carriers)}"
        net = Centralized(net, states) if centralized else net
        if net.carry_size:
            self.carriers.append(net)
            self.acting_carriers += [] if critic else [net]
        return ActionAfterCells(net, states) if appends_later else net

    def make_optimizer(
        self, *modules: nn.Module, critic: bool = False, kind: Callable[..., Optimizer] = Optimizer
    ) -> Optimizer:
        """The spec's optimiser for these modules, with its clipping and its schedule. It joins `self.optimizers`."""
        net = self.critic_settings if critic else self.net_settings
        self.optimizers.append(optimizer := kind(modules, net.optim_spec, net.clip_grad_val))
        self.trainer.add_optimizer(optimizer, net)
        return optimizer

    def make_target(self, net: nn.Module, optimizer: Optimizer, critic: bool = False) -> Target:
        """A copy of the net that `optimizer` trains, which follows it as the spec says. Keep it as an attribute."""
        target = Target(net, optimizer.weights)
        self.trainer.add_target(target, self.critic_settings if critic else self.net_settings)
        return target

    # For `learn`

    def sample(self) -> Columns:
        """The memory's next batch or rollout, with rewards as they are to be learned."""
        return self.trainer.sample()

    def batches(self) -> Iterator[Columns]:
        """Off-policy: a sample for each update that is due. Any "error" that an update returns goes to the memory."""
        return self.trainer.batches(self.sample)

    def optimize(self, columns: Columns, update: Update | None = None, steps: int = 1) -> Columns:
        """Run `update` (by default `self.update`) on these columns, log what it returns, and count its `steps`."""
        self.trainer.steps.reattach()
        return self.trainer.log(self.trainer.steps.update(update or self.update, columns), steps)

    def optimize_each(self, batches: Iterable[Columns]) -> None:
        """`optimize` on batches of one shape, in turn. Making them must not read the nets, which may lag meanwhile."""
        self.trainer.steps.reattach()
        for results in self.trainer.steps.update_each(self.update, iter(batches)):
            self.trainer.log(results, 1)

    def infer(self, function: Estimate, columns: Columns) -> np.ndarray:
        """Run a net eagerly, without gradients, on any number of rows."""
        return self.trainer.steps.infer(function, columns)

    def record(self, **statistics: float) -> None:
        """Log numbers that no update returns."""
        self.trainer.log({name: np.asarray(value) for name, value in statistics.items()}, steps=0)

    # For `update`

    def minimize(self, loss: Tensor) -> Batch:
        """Step every optimiser down this loss. Returns the "grad_norm"."""
        if not self.sums_gradients:
            return _joint_norm([optimizer.minimize(loss, retain_graph=True) for optimizer in self.optimizers])
        for optimizer in self.optimizers:
            optimizer.accumulate(loss)
        return {}

    def apply_gradients(self, batch: Batch) -> Batch:
        return _joint_norm([optimizer.apply_accumulated() for optimizer in self.optimizers])

    def in_mode(self, training: bool, net: nn.Module | None = None) -> AbstractContextManager[None]:
        """Put a net, or all but the target nets, in training or evaluation mode for a while.

        They are otherwise in evaluation mode, except during an off-policy update.
        """
        return self.trainer.steps.in_mode(training, net)

    # An `Algorithm`'s duties, which the trainer carries out

    def space_act(self, state_a: DataSpace, action_a: DataSpace, rng: np.random.Generator, greedy: bool) -> None:
        for group in state_a.groups:
            if group.active:
                self.trainer.act_for(group, rng, greedy)

    def while_stepping(self) -> None:
        if self.trainer.overlaps:
            self.trainer.train_if_ready()

    def space_update(self, body_a: DataSpace, frame: int) -> float | None:
        return self.trainer.tick(body_a.groups, frame)

    def note_built(self) -> None:
        super().note_built()
        self.eval()
        if self.users_state:
            self.trainer.steps.watch_parameters()

    def add_group(self, group: Group) -> None:
        super().add_group(group)
        self.trainer.add_group(group)

    def abandon(self, group: Group) -> None:
        self.trainer.abandon(group)

    @property
    def updates(self) -> int:
        return self.progress.updates

    @property
    def explore_var(self) -> float | None:
        return self.hyper.scheduled.get("explore_var")

    def report(self) -> dict[str, float]:
        """The current schedules, and the mean of each statistic since the last log point."""
        rate = {"lr": float(f"{self.optimizers[0].lr.item():.7g}")} if self.optimizers else {}
        return rate | self.hyper.scheduled | self.progress.take_means()

    def load_weights(self, weights: Columns) -> None:
        """A bonus's nets are no part of the policy, so either side may lack them, or have others."""
        given, own = (_of_bonus(side) for side in (weights, self._learned_arrays()))
        if {name: array.shape for name, array in given.items()} != {name: array.shape for name, array in own.items()}:
            weights = {name: array for name, array in weights.items() if name not in given} | own
        super().load_weights(weights)
        self.trainer.steps.send()

    def get_state(self) -> dict[str, Any]:
        self.trainer.steps.fetch()
        state = super().get_state()
        state["parts"]["memory"] = self.memory
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.trainer.catch_up()

    def _learned_arrays(self) -> Columns:
        self.trainer.steps.fetch()
        statistics = {
            f"statistics.{name}.{part}": array
            for name, moments in self.statistics.items()
            for part, array in moments.learned().items()
        }
        return super()._learned_arrays() | statistics


def _of_bonus(weights: Columns) -> Columns:
    return {name: array for name, array in weights.items() if name.startswith("exploration_bonus.")}


def _joint_norm(norms: list[Tensor]) -> Batch:
    return {"grad_norm": norms[0] if len(norms) == 1 else torch.stack(norms).norm()}
