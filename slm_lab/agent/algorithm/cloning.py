"""Behaviour cloning (Pomerleau 1991, doi:10.1162/neco.1991.3.1.88)."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor

from slm_lab.agent.algorithm.offline import Offline, OfflineSettings
from slm_lab.agent.context import Context
from slm_lab.agent.net.heads import PolicyNet
from slm_lab.compute.step import Batch


class CloningSettings(OfflineSettings):
    def idle_keys(self) -> Iterable[str]:
        return self.changed("gamma")


class BehaviorCloning(Offline):
    """Maximises the likelihood of the recorded actions."""

    Settings = CloningSettings
    defaults: ClassVar[dict[str, Any]] = {"memory": {"name": "Replay", "batch_size": 256}, "net": {}}

    def __init__(self, settings: CloningSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.actor = PolicyNet(self.make_net(), context.actions)
        self.make_optimizer(self.actor)
        self.noise_size = self.actor.outputs

    @classmethod
    def idle_net_keys(cls, net: Any) -> Iterable[str]:
        return "shared", "loss_spec", "critic_init_std", "update_type", "update_frequency", "polyak_coef"

    def act(self, batch: Batch, noise: Tensor | None) -> Batch:
        return {"action": self.actor(batch).sample(noise)}

    def update(self, batch: Batch) -> Batch:
        loss = -self.actor(batch).log_prob(batch["action"]).mean()
        return {"loss": loss, "grad_norm": self.optimizers[0].minimize(loss)}
