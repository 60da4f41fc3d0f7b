"""A multilayer perceptron with layers of its own for each task, around a trunk that all tasks share."""

from itertools import pairwise
from typing import Annotated, Any, Self

from torch import Tensor, nn

from slm_lab.agent.net.base import LayerSettings, Net, Widths
from slm_lab.agent.net.layers import dense_stack
from slm_lab.compute.step import Batch
from slm_lab.space.observations import StateCodec
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import either

Layers = Annotated[tuple[list[Widths], Widths, list[Widths]], either("[heads, trunk, tails], as in [[[32]], [64], []]")]


class HydraSettings(LayerSettings):
    hid_layers: Layers = ([[64]], [64], [])
    """`[heads, trunk, tails]`. Heads and tails have a list of widths for each task, or one list for all. All heads
    end in one width. A plain list of widths is a head of the first, and a trunk of the rest."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        widths = block.get("hid_layers")
        if isinstance(widths, list) and widths and not any(isinstance(width, list) for width in widths):
            block["hid_layers"] = [[widths[:1]], widths[1:] or widths, []]
        return super().rewrite(block)

    def for_task(self, index: int, count: int) -> Self:
        heads, trunk, tails = self.hid_layers
        if not heads or not all(heads) or len({head[-1] for head in heads}) > 1:
            raise SpecError("each head needs a layer, and all must end in the same width", "hid_layers")
        for part, given in (("heads", heads), ("tails", tails)):
            if len(given) > 1 and len(given) != count:
                raise SpecError(f"has {len(given)} {part}, but the agent has {count or 1} task(s)", "hid_layers")
        return self.replace(hid_layers=([heads[index % len(heads)]], trunk, tails and [tails[index % len(tails)]]))

    def multiplications(self) -> int:
        widths = [*self.hid_layers[0][0], *self.hid_layers[1]] if self.hid_layers[0] else []
        return sum(inputs * outputs for inputs, outputs in pairwise(widths))


class HydraMLPNet(Net):
    """One task's way through the layers. Each environment is a task, even where their spaces are equal."""

    Settings = HydraSettings
    has_heads = True

    def __init__(self, settings: HydraSettings, states: StateCodec) -> None:
        super().__init__(settings, states)
        heads, trunk, tails = settings.hid_layers
        self.first, width = dense_stack(self, states.width, heads[0])
        self.trunk, width = dense_stack(self, width, trunk, normalize_input=False)
        self.last, self.width = dense_stack(self, width, tails[0] if tails else [], normalize_input=False)

    def forward(self, batch: Batch) -> Tensor:
        return self.last(self.trunk(self.first(batch["state"])))

    def shareable(self) -> nn.Module:
        return self.trunk
