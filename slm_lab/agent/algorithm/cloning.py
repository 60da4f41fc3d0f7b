"""Behaviour cloning (Pomerleau 1991, doi:10.1162/neco.1991.3.1.88)."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor

from slm_lab.agent.algorithm.learner import TARGET_KEYS, Learner
from slm_lab.agent.context import Context
from slm_lab.agent.net.heads import PolicyNet
from slm_lab.agent.training.pace import OfflineSettings
from slm_lab.compute.step import Batch


class CloningSettings(OfflineSettings):
    def idle_keys(self) -> Iterable[str]:
        return self.changed("gamma")


class BehaviorCloning(Learner):
    """Maximises the likelihood of the recorded actions."""

    Settings = CloningSettings
    defaults: ClassVar[dict[str, Any]] = {"memory": {"name": "Replay", "batch_size": 256}, "net": {}}
    unread_net_keys = (*TARGET_KEYS, "shared", "loss_spec", "critic_init_std")
    on_policy, offline = False, True

    def __init__(self, settings: CloningSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.actor = PolicyNet(self.make_net(), context.actions)
        self.make_optimizer(self.actor)
        self.noise_size = self.actor.outputs

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        return {"action": self.actor(batch).sample(noise)}

    def learn(self) -> None:
        self.optimize(self.sample())

    def update(self, batch: Batch) -> Batch:
        loss = -self.actor(batch).log_prob(batch["action"]).mean()
        return {"loss": loss} | self.minimize(loss)
