"""The multilayer perceptron."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from slm_lab.agent.net.base import Net, NetSettings
from slm_lab.compute.step import Batch
from slm_lab.space.observations import StateCodec
from slm_lab.spec.settings import Count

Widths = Annotated[list[Annotated[Count, Field(le=32_768)]], Field(max_length=100)]


class MLPSettings(NetSettings):
    hid_layers: Widths = [64, 64]
    """The width of each hidden layer."""


class MLPNet(Net):
    Settings = MLPSettings

    def __init__(self, settings: MLPSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        widths = [states.width, *settings.hid_layers]
        self.width = widths[-1]
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.layers.extend([self.initialized(nn.Linear(inputs, outputs)), settings.activation()])

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch["state"])
