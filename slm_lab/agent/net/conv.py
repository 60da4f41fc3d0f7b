"""The convolutional net, which is also the encoder for Dict and Tuple observations that hold images."""

import math
from typing import Annotated, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from slm_lab.agent.net.base import LayerSettings, Net, Widths
from slm_lab.agent.net.layers import BatchRenorm, ChannelNorm, Convolution, dense_stack
from slm_lab.compute.memory import require_trainable
from slm_lab.compute.step import Batch
from slm_lab.space.observations import Part, StateCodec
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Whole, either

ConvLayer = Annotated[tuple[Count, Count, Count, Whole, Count], either("[channels, kernel, stride, padding, dilation]")]
ConvLayers = Annotated[list[ConvLayer], Field(max_length=100)]
NATURE_LAYERS = [(32, 8, 4, 0, 1), (64, 4, 2, 0, 1), (64, 3, 1, 0, 1)]


class ConvSettings(LayerSettings):
    conv_hid_layers: Annotated[ConvLayers, Field(min_length=1)] = NATURE_LAYERS
    """Each is `[channels, kernel, stride, padding, dilation]`."""
    fc_hid_layers: Widths = [512]
    """The width of each dense layer after them."""
    channel_norm: bool = False
    """Layer normalisation over each pixel's channels, before each convolution's activation."""

    def multiplications(self) -> int:
        return 10**7


def output_size(part: Part, layers: list[ConvLayer]) -> int:
    """How many pixels these layers leave of a part of the observation. It is 0 if that is no image, or too small."""
    shape = part.shape
    if len(shape) < 2:
        return 0
    sides = shape[-3:-1] if part.channels_last else shape[-2:]
    for _, kernel, stride, padding, dilation in layers:
        sides = tuple(
            side and max((side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1, 0) for side in sides
        )
    return math.prod(sides)


class ImageEncoder(nn.Module):
    """From frames [N, frames, frame_width] to features [N, width].

    Each image goes through convolutions of its own, with its frames as channels. All else passes unchanged.
    """

    def __init__(self, net: Net, layers: ConvLayers, states: StateCodec, frames: int) -> None:
        super().__init__()
        settings = cast(LayerSettings, net.settings)
        self.images = [part for part in states.parts if output_size(part, layers)]
        self.others = [part for part in states.parts if not output_size(part, layers)]
        if not self.images:
            raise SpecError(
                f"the observation has no image that these layers fit: it is {states.space}", "conv_hid_layers"
            )
        self.dtype = torch.bfloat16 if settings.precision == "bfloat16" else torch.float32
        self.towers = nn.ModuleList()
        self.width = frames * sum(part.stop - part.start for part in self.others)
        for part in self.images:
            channels = frames * (
                math.prod(part.shape[:-3]) * part.shape[-1] if part.channels_last else math.prod(part.shape[:-2])
            )
            tower, widths = nn.Sequential(), [channels, *(layer[0] for layer in layers)]
            require_trainable(
                sum(inputs * layer[0] * layer[1] ** 2 for inputs, layer in zip(widths, layers, strict=False))
            )
            for outputs, kernel, stride, padding, dilation in layers:
                convolution = Convolution(channels, outputs, kernel, stride, padding, dilation)
                tower.append(net.initialized(convolution))
                tower.extend([ChannelNorm(outputs)] if getattr(settings, "channel_norm", False) else [])
                tower.append(settings.activation())
                tower.extend([BatchRenorm(outputs)] if settings.batch_norm else [])
                channels = outputs
            self.towers.append(tower)
            self.width += channels * output_size(part, layers)

    def forward(self, frames: Tensor) -> Tensor:
        features = []
        for part, tower in zip(self.images, self.towers, strict=True):
            image = frames[:, :, part.start : part.stop].unflatten(2, part.shape)
            image = (image.movedim(-1, -3) if part.channels_last else image).flatten(1, -3)
            maps = tower(image.to(self.dtype, memory_format=torch.channels_last))
            features.append(maps.permute(0, 2, 3, 1).flatten(1))
        features += [frames[:, :, part.start : part.stop].flatten(1) for part in self.others]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class ConvNet(Net):
    Settings = ConvSettings

    def __init__(self, settings: ConvSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        self.encoder = ImageEncoder(self, settings.conv_hid_layers, states, states.frames)
        self.layers, self.width = dense_stack(self, self.encoder.width + states.appended, settings.fc_hid_layers)

    def forward(self, batch: Batch) -> Tensor:
        frames, appended = self.split(batch["state"])
        features = self.encoder(frames)
        return self.layers(features if appended is None else torch.cat([features, appended], 1)).float()


class DuelingConvNet(ConvNet):
    dueling = True
