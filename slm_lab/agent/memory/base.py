"""What every memory has in common."""

from typing import Any, ClassVar

import numpy as np
import torch

from slm_lab.agent.context import Context
from slm_lab.agent.schedules import ScheduledSettings
from slm_lab.compute.memory import require_memory
from slm_lab.space.rows import Columns
from slm_lab.spec.registry import Registry


class MemorySettings(ScheduledSettings):
    name: str
    """A built-in memory, or `package.module:Class`."""


class Memory:
    """Keeps transitions, as columns. Those that `add` gets are valid only during the call."""

    Settings: ClassVar[type[MemorySettings]] = MemorySettings
    on_policy: ClassVar[bool] = False  # whether it gives each transition once, in order
    whole_episodes: ClassVar[bool] = False
    largest_block = 1  # the most transitions of one row that `add` can take at once
    full_bytes = 0  # what it grows to, with those of the other bodies where each has its own
    device: torch.device | None = None  # a GPU on which it may hand out its batches

    def __init__(self, settings: Any, context: Context) -> None:
        self.settings, self.context = settings, context

    def add(self, transitions: Columns) -> None:
        raise NotImplementedError

    def sample(self) -> Columns:
        """A batch to learn from."""
        raise NotImplementedError

    def take_errors(self, errors: np.ndarray) -> None:
        """The TD errors of the last batch. They are given only if it had a `weight` column."""

    def add_rows(self, count: int) -> None:
        """Be told that transitions will come from this many more rows."""

    def abandon(self, rows: np.ndarray) -> None:
        """Be told that nothing follows on from the latest transitions of these rows."""

    def __len__(self) -> int:
        raise NotImplementedError


def require_room(transitions: int, context: Context, *path: str, state_share: float = 2) -> int:
    """The bytes of some transitions, which are refused if they cannot fit. Each holds `state_share` states."""
    rows, peers = context.groups[0].rows, 1 if context.body is None else len(context.groups[0].slots)
    transitions = int(min(transitions * peers, context.most_transitions))
    needed = int(transitions * (state_share * rows.state[0].nbytes + rows.action[0].nbytes + 18))
    require_memory(needed, f"{transitions:,} transitions", *path)
    return needed


MEMORIES = Registry(
    "memory",
    Memory,
    {
        "OnPolicyBatchReplay": "slm_lab.agent.memory.on_policy:OnPolicyBatchReplay",
        "OnPolicyReplay": "slm_lab.agent.memory.on_policy:OnPolicyReplay",
        "PrioritizedReplay": "slm_lab.agent.memory.prioritized:PrioritizedReplay",
        "Replay": "slm_lab.agent.memory.replay:Replay",
    },
)
