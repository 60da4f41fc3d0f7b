"""An exploration bonus by random network distillation (Burda et al. 2019, arXiv:1810.12894)."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.agent.blocks import BonusSettings
from slm_lab.agent.training.steps import Steps
from slm_lab.compute.memory import require_trainable
from slm_lab.compute.optimizers import Adam, Optimizer
from slm_lab.compute.step import Batch
from slm_lab.space.rows import Columns

_CLIP = 5.0  # of standardised inputs
_MINIBATCH = 256  # of a rollout's states, on each of which the predictor takes a step


class RND(nn.Module):
    """A predictor learns the outputs of a fixed random net. Its error is large in states that it has seldom seen."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, settings: BonusSettings, width: int) -> None:
        """`width` is that of one frame. Where frames are stacked, the nets see only the newest."""
        super().__init__()
        self.settings, self._width = settings, width
        widths = [width, *settings.hid_layers, settings.features]
        require_trainable(sum(inputs * outputs for inputs, outputs in pairwise(widths)))
        self.random_net = _layers(widths).requires_grad_(False)
        self.predictor = _layers([*widths, settings.features])
        self.optimizer = Optimizer([self.predictor], Adam(name="Adam", lr=settings.lr), None)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("count", torch.zeros(()))

    def novelty(self, batch: Batch) -> Tensor:
        """The predictor's mean squared error [N] in each state."""
        inputs = ((batch["state"][:, -self._width :] - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-_CLIP, _CLIP)
        return (self.predictor(inputs) - self.random_net(inputs)).square().mean(1)

    def distill(self, batch: Batch) -> Batch:
        """Add the states to the statistics, and take one step. Returns each state's "novelty" before that step."""
        with torch.no_grad():
            frames, share = batch["state"][:, -self._width :], 1 / self.count.add_(1)
            mean = frames.mean(0)
            spread = (frames - mean).square().mean(0) + (1 - share) * (mean - self.mean).square()
            self.variance.lerp_(spread, share)
            self.mean.lerp_(mean, share)
        novelty = self.novelty(batch)
        self.optimizer.minimize(loss := novelty.mean())
        return {"novelty": novelty, "rnd_loss": loss}

    def score_and_learn(self, states: np.ndarray, steps: Steps, rng: np.random.Generator | None) -> Columns:
        """What `distill` returns, for a replay's batch. With `rng`, for a rollout, whose length may vary."""
        if rng is None:
            return steps.update(self.distill, {"state": states})
        novelty = steps.infer(self.novelty, {"state": states})
        order = np.resize(rng.permutation(len(states)), (-(-len(states) // _MINIBATCH), _MINIBATCH))
        for chosen in order:
            steps.update(self.distill, {"state": states[chosen]})
        return {"novelty": novelty, "rnd_loss": np.asarray(novelty.mean())}

    def bonus(self, novelty: np.ndarray, frame: int) -> np.ndarray:
        """Standardised over the batch. With a mean of 0, it gives no reason to prolong an episode, or to end one."""
        novelty = novelty.astype(np.float64)
        spread = novelty.std() + 1e-3 * novelty.mean()  # so that rounding among equal states is not blown up
        return self.settings.coef_spec.at(frame) * (novelty - novelty.mean()) / (spread or 1)


def _layers(widths: list[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers.extend([layer := nn.Linear(inputs, outputs), nn.ReLU()])
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers[:-1])
