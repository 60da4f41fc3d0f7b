"""What PPO and ActorCritic share: settings, and the scale of the critic's targets."""

from typing import Any

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.learner import LearnerSettings
from slm_lab.agent.blocks import AgentBlocks
from slm_lab.agent.normalize import RunningMoments
from slm_lab.agent.schedules import Hyper, Schedule
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import NonNegative

ADVANTAGE_DEFAULTS: dict[str, Any] = {
    "memory": {"name": "OnPolicyBatchReplay"},
    "net": {"hid_layers_activation": "tanh", "init_fn": "orthogonal_", "clip_grad_val": 0.5},
    "ConvNet": {"hid_layers_activation": "relu", "shared": True},
}


class AdvantageSettings(LearnerSettings):
    entropy_coef_spec: Schedule = Schedule.constant(0.0)
    """The weight of the entropy bonus."""
    policy_loss_coef: NonNegative = 1.0
    """The weight of the policy loss."""
    val_loss_coef: NonNegative = 0.5
    """The weight of the value loss."""
    normalize_v_targets: bool = False
    """Have the critic learn returns scaled by their running mean and deviation."""
    centralized_critic: bool = False
    """Show the critic a PettingZoo environment's `state()`, beside the body's own observation."""


class AdvantageHyper(Hyper):
    policy_loss_coef: Tensor
    val_loss_coef: Tensor
    entropy_coef: Tensor


def check_critic(agent: AgentBlocks) -> None:
    if agent.net_of().shared and agent.centralized:
        raise SpecError("a centralised critic sees more than the actor, so it needs a net of its own", "net", "shared")
    if agent.net_of().shared and agent.critic_net:
        raise SpecError("the critic has no net of its own while net.shared is true", "critic_net")


class ValueScale(RunningMoments):
    """Between a critic's outputs and returns. Unless it `adapts`, the two are the same."""

    def __init__(self, adapts: bool) -> None:
        super().__init__((), epsilon=1e-8)
        self._adapts = adapts

    def to_returns(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * self.std + self.mean

    def to_targets(self, returns: np.ndarray) -> np.ndarray:
        """It first adapts to these returns."""
        if self._adapts:
            self.add(returns)
            self.catch_up()
            np.maximum(self.variance, 1e-2, out=self.variance)
        return (returns - self.mean) / self.std


def explained_variance(advantage: np.ndarray, returns: np.ndarray) -> dict[str, float]:
    """As a statistic to record. There is none where the returns do not vary."""
    variance = returns.var()
    return {"explained_variance": 1 - advantage.var() / variance} if variance else {}
