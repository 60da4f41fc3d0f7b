"""Actor-critic with a Kronecker-factored trust region (Wu et al. 2017, arXiv:1708.05144)."""

from functools import partial
from typing import cast

import numpy as np
from torch import Tensor

from slm_lab.agent.algorithm.actor_critic import ActorCritic, ActorCriticSettings
from slm_lab.agent.blocks import AgentBlocks
from slm_lab.agent.distributions import gaussian
from slm_lab.agent.net.heads import policy_and_value
from slm_lab.agent.rollouts import Rollout
from slm_lab.compute.kfac import KFAC, KFACHyper
from slm_lab.compute.optimizers import SGD
from slm_lab.compute.step import Batch
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Fraction, Positive, with_defaults


class ACKTRSettings(ActorCriticSettings):
    kl_clip: Positive = 0.001
    """The trust region: roughly the largest KL divergence of one step."""
    damping: Positive = 0.01
    """Added to the Fisher matrix's eigenvalues."""
    stat_decay: Fraction = 0.99
    """How much of the Fisher factors each update keeps."""
    eigen_frequency: Count = 10
    """Updates between eigendecompositions of the factors."""


class ACKTR(ActorCritic):
    """A2C's loss, descended along its natural gradient."""

    Settings = ACKTRSettings
    settings: ACKTRSettings
    runs_on_gpu = False  # K-FAC decomposes its factors on the CPU
    defaults = with_defaults(
        ActorCritic.defaults,
        {"net": {"clip_grad_val": None, "optim_spec": {"name": "SGD", "lr": 0.25, "momentum": 0.9}}},
    )

    @classmethod
    def check_settings(cls, agent: AgentBlocks) -> None:
        super().check_settings(agent)
        net, critic = agent.net_of(), agent.net_of(critic=True)
        if not isinstance(net.optim_spec, SGD) or critic.optim_spec != net.optim_spec:
            raise SpecError(
                "K-FAC steps both nets with one SGD, which takes lr, momentum and weight_decay", "net", "optim_spec"
            )
        for key in ("lr_scheduler_spec", "clip_grad_val"):
            if getattr(net, key) != getattr(critic, key):
                raise SpecError("K-FAC steps both nets together. Set this in net.", "critic_net", key)
        for key in ("batch_norm", "layer_norm"):
            if getattr(net, key, False) or getattr(critic, key, False):
                raise SpecError("K-FAC has no factors for normalisation layers. Use ActorCritic.", "net", key)

    def make_optimizers(self) -> None:
        self.make_optimizer(self.actor, self.critic, kind=partial(KFAC, hyper=cast(KFACHyper, self.hyper)))

    @property
    def kfac(self) -> KFAC:
        return cast(KFAC, self.optimizers[0])

    def learn(self) -> None:
        rollout = Rollout(self, self.sample())
        columns = self.with_advantages(rollout)
        piece = next(rollout.weighted_pieces(columns))
        noise = self.rng.random((len(piece["state"]), self.noise_size + 1), np.float32)
        self.optimize(piece | {"noise": noise}, self.measure, steps=0)
        if self.updates % self.settings.eigen_frequency == 0:
            self.kfac.decompose()
        rollout.optimize_on_all(columns)

    def measure(self, batch: Batch) -> Batch:
        """The Fisher matrix is that of fresh draws: actions from the policy, and values with unit Gaussian noise."""

        def log_likelihood() -> Tensor:
            policy, value = policy_and_value(self.actor, self.critic, batch)
            drawn_value = (value + gaussian(batch["noise"][:, -1])).detach()
            return policy.log_prob(policy.sample(batch["noise"][:, :-1]).detach()) - (drawn_value - value) ** 2 / 2

        self.kfac.measure(log_likelihood)
        return {}
