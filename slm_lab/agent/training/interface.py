"""What a trainer needs of the algorithm that it runs."""

from typing import Protocol

import numpy as np
from torch import Tensor

from slm_lab.agent.blocks import LearnerSettings
from slm_lab.agent.context import Context
from slm_lab.agent.memory.base import Memory
from slm_lab.agent.net.base import Net
from slm_lab.agent.schedules import Hyper
from slm_lab.compute.step import Batch


class Trainable(Protocol):
    settings: LearnerSettings
    context: Context
    hyper: Hyper
    memory: Memory
    rng: np.random.Generator
    on_policy: bool | None
    offline: bool
    random_start: bool
    noise_size: int
    carriers: list[Net]
    acting_carriers: list[Net]

    def act(self, batch: Batch, noise: Tensor | None) -> Batch: ...
    def ready(self) -> bool: ...
    def learn(self) -> None: ...
