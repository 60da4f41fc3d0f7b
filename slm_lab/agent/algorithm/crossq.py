"""CrossQ: soft actor-critic with batch normalisation in place of target nets (Bhatt et al. 2024, arXiv:1902.05605)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from slm_lab.agent.algorithm.learner import TARGET_KEYS
from slm_lab.agent.algorithm.sac import SACSettings, SoftActorCritic
from slm_lab.agent.blocks import AgentBlocks
from slm_lab.compute.step import Batch
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count


class CrossQSettings(SACSettings):
    policy_delay: Count = 3
    """Updates of the critics for each update of the actor."""


class CrossQ(SoftActorCritic):
    Settings = CrossQSettings
    defaults: ClassVar[dict[str, Any]] = {
        "memory": {"name": "Replay", "batch_size": 256},
        "net": {"hid_layers": [256, 256], "optim_spec": {"name": "Adam", "lr": 1e-3, "betas": (0.5, 0.999)}},
        "critic_net": {"batch_norm": True},
    }
    unread_net_keys = (*SoftActorCritic.unread_net_keys, *TARGET_KEYS)
    has_target = takes_sequences = dense_bfloat16 = False

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        super().check_settings(agent)
        if not getattr(agent.critic_net, "batch_norm", True):
            raise SpecError("CrossQ diverges without it. Use SoftActorCritic instead.", "critic_net", "batch_norm")

    def q_and_next_q(self, batch: Batch, action: Tensor | None, next_action: Tensor | None) -> tuple[Tensor, Tensor]:
        """One pass over both, so that the normalisation sees their mixture."""
        actions = None if action is None or next_action is None else torch.cat([action, next_action])
        q, next_q = self.critics(torch.cat([batch["state"], batch["next_state"]]), actions).chunk(2, 1)
        return q, next_q
