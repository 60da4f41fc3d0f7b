"""Finding a GPU that computes what the CPU does."""

import logging
from functools import cache

import numpy as np
import torch
from torch import nn

from slm_lab.compute import hardware
from slm_lab.compute.device import DeviceCopy, OnDevice, release_graphs
from slm_lab.compute.functional import Batch
from slm_lab.compute.optimizers import SGD, Optimizer

log = logging.getLogger(__name__)

_TOLERANCE = 0.05  # of an update's size. TF32, which is torch's default for convolutions, keeps three digits.


def find_gpu() -> torch.device | None:
    """Torch's current CUDA device, if it has one and an update on it agrees with the CPU."""
    device = hardware.cuda_device()
    return device if device and _can_be_trusted(device) else None


@cache
def _can_be_trusted(device: torch.device) -> bool:
    try:
        expected, found = _Trial().change(torch.device("cpu")), _Trial().change(device)
        agrees = np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected)
        fault = "" if agrees else "gives other weights than the CPU"
    except (RuntimeError, AssertionError) as error:
        summary = str(error).strip().partition("\n")[0]
        fault = f"fails ({summary})"
    if fault:
        log.warning("The GPU is not used, because a trial update on it %s. Does this build of torch support it?", fault)
    return not fault


class _Trial(nn.Module):
    """A small net with each kind of layer that real ones have, and a batch for it."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.LayerNorm(288), nn.Linear(288, 8))
            self.batch = {"state": torch.randn(16, 4, 8, 8), "target": torch.randn(16, 8)}
        self.optimizer = Optimizer([self.net], SGD(name="SGD", lr=1.0), max_norm=1.0)

    def change(self, device: torch.device) -> np.ndarray:
        """What one update on this device adds to the weights. It runs as training's steps do."""
        before, device_copy = self.optimizer.weights.flat.detach().clone(), DeviceCopy(self, device)
        try:
            OnDevice("The trial update", device_copy, self._update, self.batch)({})
        finally:
            release_graphs()
        device_copy.fetch()
        return (self.optimizer.weights.flat.detach() - before).numpy()

    def _update(self, batch: Batch) -> Batch:
        with torch.enable_grad():
            loss = (self.net(batch["state"]) - batch["target"]).square().mean()
            return {"loss": loss, "grad_norm": self.optimizer.minimize(loss)}
