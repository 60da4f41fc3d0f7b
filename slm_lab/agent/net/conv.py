"""The convolutional nets, and the encoder for Dict and Tuple observations that hold images."""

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


def _sides(part: Part) -> tuple[int, ...]:
    return part.shape[-3:-1] if part.channels_last else part.shape[-2:]


def _image(frames: Tensor, part: Part) -> Tensor:
    """From frames [N, frames, frame_width] to [N, channels, rows, columns]. Frames are further channels."""
    image = frames[:, :, part.start : part.stop].unflatten(2, part.shape)
    return (image.movedim(-1, -3) if part.channels_last else image).flatten(1, -3)


def _channels(part: Part, frames: int) -> int:
    return frames * math.prod(part.shape) // math.prod(_sides(part))


def _tower(net: Net, channels: int, layers: list[ConvLayer]) -> nn.Sequential:
    settings = cast(LayerSettings, net.settings)
    tower, widths = nn.Sequential(), [channels, *(layer[0] for layer in layers)]
    require_trainable(sum(inputs * layer[0] * layer[1] ** 2 for inputs, layer in zip(widths, layers, strict=False)))
    for inputs, (outputs, kernel, stride, padding, dilation) in zip(widths, layers, strict=False):
        tower.append(net.initialized(Convolution(inputs, outputs, kernel, stride, padding, dilation)))
        tower.extend([ChannelNorm(outputs)] if getattr(settings, "channel_norm", False) else [])
        tower.append(settings.activation())
        tower.extend([BatchRenorm(outputs)] if settings.batch_norm else [])
    return tower


def output_size(part: Part, layers: list[ConvLayer]) -> int:
    """How many pixels these layers leave of a part of the observation. It is 0 if that is no image, or too small."""
    if len(part.shape) < 2:
        return 0
    sides = _sides(part)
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
            self.towers.append(_tower(net, _channels(part, frames), layers))
            self.width += layers[-1][0] * output_size(part, layers)

    def forward(self, frames: Tensor) -> Tensor:
        features = []
        for part, tower in zip(self.images, self.towers, strict=True):
            maps = tower(_image(frames, part).to(self.dtype, memory_format=torch.channels_last))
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


class BoardSettings(LayerSettings):
    conv_hid_layers: Annotated[ConvLayers, Field(min_length=1)] = [(32, 5, 1, 2, 1), (32, 3, 1, 1, 1)]
    """Each is `[channels, kernel, stride, padding, dilation]`, and must keep the size of the board."""

    def multiplications(self) -> int:
        return 10**7


class BoardNet(Net):
    """Convolutions alone, so that what it learns in one place on a board holds in every other.

    Its features are those of each cell. The rest of the observation is shown to every cell.
    """

    Settings = BoardSettings

    def __init__(self, settings: BoardSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        layers, boards = settings.conv_hid_layers, [part for part in states.parts if len(part.shape) > 1]
        if len(boards) != 1:
            raise SpecError(f"BoardNet needs an observation with one board, and this one is {states.space}", "type")
        if settings.layer_norm:
            raise SpecError("BoardNet has no dense layers to normalise", "layer_norm")
        for index, (_, kernel, stride, padding, dilation) in enumerate(layers):
            if stride != 1 or 2 * padding != dilation * (kernel - 1):
                problem = "should keep the size of the board, as [32, 3, 1, 1, 1] and [32, 5, 1, 2, 1] do"
                raise SpecError(problem, "conv_hid_layers", index)
        self.board, self.others = boards[0], [part for part in states.parts if part is not boards[0]]
        self.dtype = torch.bfloat16 if settings.precision == "bfloat16" else torch.float32
        shown_to_all = states.frames * sum(part.stop - part.start for part in self.others) + states.appended + 1
        self.tower = _tower(self, _channels(self.board, states.frames) + shown_to_all, layers)
        self.width = layers[-1][0] * math.prod(_sides(self.board))

    def forward(self, batch: Batch) -> Tensor:
        frames, appended = self.split(batch["state"])
        rest = [frames[:, :, part.start : part.stop].flatten(1) for part in self.others]
        rest += [] if appended is None else [appended]
        rest.append(torch.ones_like(frames[:, 0, :1]))  # it tells an empty cell from the padding beyond the edge
        planes = torch.cat(rest, 1)[:, :, None, None].expand(-1, -1, *_sides(self.board))
        image = torch.cat([_image(frames, self.board), planes], 1)
        return (
            self.tower(image.to(self.dtype, memory_format=torch.channels_last)).permute(0, 2, 3, 1).flatten(1).float()
        )

    def head(self, outputs: int, gain: float = 1.0) -> nn.Module:
        """It reads places, if there is an output for each cell or for each column, or one for the whole board."""
        rows, columns = _sides(self.board)
        if outputs not in (rows * columns, columns, 1):
            return super().head(outputs, gain)
        channels = self.width // (rows * columns)
        return _PlaceHead(self.initialized(nn.Linear(channels, 1), gain), outputs, channels)


class _PlaceHead(nn.Module):
    """Scores every place with the same weights. A place of several cells has the highest of each of their features."""

    def __init__(self, score: nn.Module, places: int, channels: int) -> None:
        super().__init__()
        self.score, self._shape = score, (-1, places, channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.score(features.unflatten(1, self._shape).amax(1)).squeeze(2)
