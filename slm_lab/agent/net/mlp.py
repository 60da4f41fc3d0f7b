"""The multilayer perceptron."""

from torch import Tensor

from slm_lab.agent.net.base import LayerSettings, Net, Widths
from slm_lab.agent.net.layers import dense_stack
from slm_lab.compute.step import Batch
from slm_lab.space.observations import StateCodec


class MLPSettings(LayerSettings):
    hid_layers: Widths = [64, 64]
    """The width of each hidden layer."""

    def multiplications(self) -> int:
        return sum(inputs * outputs for inputs, outputs in zip(self.hid_layers, self.hid_layers[1:], strict=False))


class MLPNet(Net):
    Settings = MLPSettings

    def __init__(self, settings: MLPSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        self.layers, self.width = dense_stack(self, states.width, settings.hid_layers)

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch["state"])


class DuelingMLPNet(MLPNet):
    dueling = True
