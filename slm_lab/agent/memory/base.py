"""What every memory has in common."""

from typing import Any, ClassVar

import numpy as np
import torch

from slm_lab.agent.blocks import MemorySettings
from slm_lab.agent.context import Context
from slm_lab.compute.memory import require_memory
from slm_lab.space.rows import Columns
from slm_lab.spec.registry import Registry
from slm_lab.storage.state import restore_attributes

__all__ = ["MEMORIES", "Memory", "MemorySettings", "require_room"]


class Memory:
    """Keeps transitions, as columns. Those that `add` gets are valid only during the call."""

    Settings: ClassVar[type[MemorySettings]] = MemorySettings
    on_policy: ClassVar[bool] = False  # whether it gives each transition once, in order
    whole_episodes: ClassVar[bool] = False
    samples_evenly: ClassVar[bool] = True  # whether every transition is as likely to be drawn
    relabels_goals: ClassVar[bool] = False  # whether it gives transitions other goals than they had
    keeps_sequences: ClassVar[bool] = False  # off-policy: whether a recurrent net's hidden state can last the episode
    transient: ClassVar[tuple[str, ...]] = ()  # attributes that are not to be saved
    wanted = 0  # on-policy: the transitions in a rollout
    largest_block = 1  # the most transitions of one row that `add` can take at once
    full_bytes = 0  # what it grows to, with those of the other bodies where each has its own
    device: torch.device | None = None  # a GPU on which it may hand out its batches

    def __init__(self, settings: MemorySettings, context: Context) -> None:
        self.settings, self.context = settings, context

    def add(self, transitions: Columns) -> None:
        raise NotImplementedError

    def sample(self) -> Columns:
        """A batch to learn from."""
        raise NotImplementedError

    def ready(self) -> bool:
        """On-policy: whether a rollout is complete."""
        raise NotImplementedError

    def missing(self) -> int:
        """On-policy: how many more transitions that takes at least, unless an episode ends."""
        return 1

    def take_errors(self, errors: np.ndarray) -> None:
        """The TD errors of the last batch. They are given only if it had a `weight` column."""

    def states_to_learn_from(self, states: np.ndarray) -> np.ndarray:
        """What its batches will make of some new states. Observation statistics are taken over those."""
        return states

    def add_rows(self, count: int) -> None:
        """Be told that transitions will come from this many more rows."""

    def abandon(self, rows: np.ndarray) -> None:
        """Be told that nothing follows on from the latest transitions of these rows."""

    def __len__(self) -> int:
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        """What a built-in memory keeps. The attributes that a user's class adds are found without it."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        restore_attributes(self, state)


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
        "HindsightReplay": "slm_lab.agent.memory.hindsight:HindsightReplay",
        "OnPolicyBatchReplay": "slm_lab.agent.memory.on_policy:OnPolicyBatchReplay",
        "OnPolicyReplay": "slm_lab.agent.memory.on_policy:OnPolicyReplay",
        "PrioritizedReplay": "slm_lab.agent.memory.prioritized:PrioritizedReplay",
        "Replay": "slm_lab.agent.memory.replay:Replay",
        "SequenceReplay": "slm_lab.agent.memory.sequences:SequenceReplay",
        "TeamReplay": "slm_lab.agent.memory.team:TeamReplay",
    },
)
