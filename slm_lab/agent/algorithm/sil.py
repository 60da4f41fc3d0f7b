"""Self-imitation learning (Oh et al. 2018, arXiv:1806.05635): repeat past actions that did better than expected."""

import numpy as np
import torch

from slm_lab.agent.algorithm.actor_critic import ActorCritic, ActorCriticSettings
from slm_lab.agent.algorithm.advantage import AdvantageSettings, ValueScale
from slm_lab.agent.algorithm.learner import Learner
from slm_lab.agent.algorithm.ppo import PPO, PPOSettings
from slm_lab.agent.context import Context
from slm_lab.agent.memory.returns import ReturnReplay
from slm_lab.agent.net.heads import PolicyNet, ValueNet, policy_and_value
from slm_lab.agent.returns import next_columns
from slm_lab.compute.step import Batch
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.spec.settings import Count, NonNegative


class ImitationSettings(AdvantageSettings):
    _fixed_keys = (*AdvantageSettings._fixed_keys, "sil_max_size", "gamma")

    sil_policy_loss_coef: NonNegative = 1.0
    """The weight of the self-imitation policy loss."""
    sil_val_loss_coef: NonNegative = 0.01
    """The weight of the self-imitation value loss."""
    training_iter: Count = 4
    """Batches of past transitions after each rollout."""
    training_batch_iter: Count = 1
    """Updates on each of those batches."""
    sil_batch_size: Count = 128
    """Transitions in such a batch."""
    sil_max_size: Count = 10_000
    """Past transitions kept. The oldest go first."""


class SelfImitation(Learner):
    """Goes before an actor-critic among a class's bases, and adds updates on past episodes after each rollout."""

    settings: ImitationSettings
    actor: PolicyNet
    critic: ValueNet
    value_scale: ValueScale
    saved = ("past",)

    def __init__(self, settings: ImitationSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.past = ReturnReplay(settings.sil_max_size, settings.gamma, context)

    def sample(self) -> Columns:
        """Each rollout is remembered too, with rewards in units that do not drift as `normalize_reward`'s do."""
        rollout = super().sample()
        reward, truncated = rollout["reward"].astype(np.float64), rollout["truncated"] & ~rollout["terminated"]
        if truncated.any():
            after = {name: column[truncated] for name, column in next_columns(rollout).items()}
            reward[truncated] += self.settings.gamma * self.value_scale.to_returns(self.infer(self.critic, after))
        self.past.add(rollout | {"reward": reward * self.trainer.rewards.divisor[rollout["row"]]})
        return rollout

    def learn(self) -> None:
        super().learn()
        settings, scale = self.settings, self.value_scale
        for batch in self.past.batches(settings.training_iter, settings.sil_batch_size, self.rng):
            returns = batch.pop("return") / self.trainer.rewards.divisor[batch.pop("row")]
            batch |= {"value_target": (returns - scale.mean) / scale.std, "unit": np.full(len(returns), scale.std)}
            for _ in range(settings.training_batch_iter):
                self.optimize(batch, self.imitate)

    def imitate(self, batch: Batch) -> Batch:
        """One step on −(R − V)₊ log π + ½ (R − V)₊². A critic's output of 1 stands for a return of "unit"."""
        policy, value = policy_and_value(self.actor, self.critic, batch)
        gain = torch.relu(batch["value_target"] - value)
        policy_loss = -(gain.detach() * batch["unit"] * policy.log_prob(batch["action"])).mean()
        policy_coef, value_coef = map(self.hyper.get_buffer, ("sil_policy_loss_coef", "sil_val_loss_coef"))
        loss = policy_coef * policy_loss + value_coef * 0.5 * gain.square().mean()
        for optimizer in self.optimizers:
            optimizer.minimize(loss, retain_graph=True)
        return {"sil_loss": loss, "sil_fraction": (gain > 0).float().mean()}

    def abandon(self, group: Group) -> None:
        super().abandon(group)
        self.past.abandon(self.trainer.first_row(group) + np.arange(self.context.rows_in(group)))


class SILSettings(ImitationSettings, ActorCriticSettings):
    pass


class SIL(SelfImitation, ActorCritic):
    Settings = SILSettings
    settings: SILSettings


class PPOSILSettings(ImitationSettings, PPOSettings):
    pass


class PPOSIL(SelfImitation, PPO):
    Settings = PPOSILSettings
    settings: PPOSILSettings
