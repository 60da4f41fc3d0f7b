"""What every net has in common."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator
from torch import Tensor, nn

from slm_lab.agent.learning_rates import LRSchedulerSpec
from slm_lab.agent.losses import LossSettings
from slm_lab.agent.schedules import ScheduledSettings
from slm_lab.compute.optimizers import OptimSpec
from slm_lab.compute.step import Batch
from slm_lab.compute.threads import torch_settings
from slm_lab.space.observations import StateCodec
from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.spec.registry import Registry
from slm_lab.spec.settings import Count, Fraction, Positive, Real, either

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    kind.__name__.lower(): kind
    for kind in (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.Softplus)
}
Widths = Annotated[list[Annotated[Count, Field(le=32_768)]], Field(max_length=100)]
Init = Literal["orthogonal_", "xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"]

# The keys that say how a net is started and trained, and not what it computes.
TRAINING_KEYS = (
    *("init_fn", "actor_init_std", "critic_init_std", "log_std_init", "optim_spec", "lr_scheduler_spec", "loss_spec"),
    *("clip_grad_val", "update_type", "update_frequency", "polyak_coef", "gpu", "precision"),
)


class NetSettings(ScheduledSettings):
    type: str
    """A built-in net, or `package.module:Class`."""
    hid_layers_activation: str = "relu"
    """relu, tanh, sigmoid, elu, selu, gelu, silu, mish, leakyrelu or softplus."""
    init_fn: Init | None = None
    """How weights start, with biases at 0. null keeps torch's own way."""
    actor_init_std: Positive = 0.01
    """With `init_fn`, the gain of a policy's last layer."""
    critic_init_std: Positive = 1.0
    """With `init_fn`, the gain of a value's last layer."""
    shared: bool = False
    """Whether actor and critic share their hidden layers."""
    log_std_init: Real = 0.0
    """The starting log deviation of a Gaussian policy. Bounded actions run from -1 to 1."""
    optim_spec: OptimSpec = {"name": "Adam"}  # type: ignore[assignment]
    """An optimiser of `torch.optim`: its `name`, `lr` and other arguments."""
    lr_scheduler_spec: LRSchedulerSpec = None
    """`LinearToZero` (at `frame`, by default `max_frame`), `LinearToMin` (the same, to `min_factor` of the rate),
    `LinearByAge` (at `age`, but no lower than `min_lr`), or one of `torch.optim.lr_scheduler`. Steps count frames."""
    loss_spec: LossSettings = {"name": "MSELoss"}  # type: ignore[assignment]
    """The loss between a value and its target: its `name` in `torch.nn`, and its arguments."""
    clip_grad_val: Positive | None = None
    """The largest norm of the gradient."""
    update_type: Literal["replace", "polyak"] = "replace"
    """How a target net follows the online net."""
    update_frequency: Count = 500
    """Transitions between updates of a target net. With `polyak`, 1 by default."""
    polyak_coef: Fraction = 0.005
    """The online net's weight in a polyak update."""
    gpu: Annotated[bool | Literal["auto"], either('true, false or "auto"')] = "auto"
    """Whether to train on a CUDA GPU, if there is one. `auto` does with convolutional and wide nets."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """That of convolutions and large hidden layers. Weights, heads and losses are always float32."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        return {"update_frequency": 1, **block} if block.get("update_type") == "polyak" else block

    @field_validator("hid_layers_activation")
    @classmethod
    def _known_activation(cls, name: str) -> str:
        plain = name.lower().replace("_", "")
        if plain not in ACTIVATIONS:
            raise SpecError(f"unknown activation {show(name)}. {suggest(name, ACTIVATIONS)}")
        return plain

    def activation(self) -> nn.Module:
        return ACTIVATIONS[self.hid_layers_activation]()

    def for_task(self, index: int, count: int) -> Self:
        """The settings for one of an agent's tasks."""
        return self

    def multiplications(self) -> int:
        """Roughly how many one row takes, leaving out the first and last layers."""
        return 0


class LayerSettings(NetSettings):
    batch_norm: bool = False
    """Batch renormalisation of the input, and after each activation."""
    layer_norm: bool = False
    """Layer normalisation before each dense layer's activation."""


class Net(nn.Module):
    """Turns `batch["state"]`, float32 of shape [N, states.width], into features of shape [N, self.width]."""

    Settings: ClassVar[type[NetSettings]] = NetSettings
    dueling: ClassVar[bool] = False  # whether a Q head on it is a dueling one
    has_heads: ClassVar[bool] = False  # whether each of an agent's environments gets layers of its own
    transient: ClassVar[tuple[str, ...]] = ()  # attributes that are not to be saved
    settings: NetSettings
    width: int
    carry_size = 0  # of the state that it keeps from step to step, under `carry_key`
    carry_key = ""

    def __init__(self, settings: NetSettings, states: StateCodec) -> None:
        super().__init__()
        self.settings = settings
        self._states = states

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def parts(self, state: Tensor) -> dict[str, Tensor]:
        """The parts of a Dict or Tuple observation by name, and for a critic of continuous actions "action"."""
        return self._states.feature_parts(state)

    def split(self, state: Tensor) -> tuple[Tensor, Tensor | None]:
        """A state's frames, with shape [N, frames, frame_width], and the features appended to them, if any."""
        frames, width, appended = self._states.frames, self._states.frame_width, self._states.appended
        if not appended:
            return state.view(-1, frames, width), None
        return state[:, :-appended].unflatten(1, (frames, width)), state[:, -appended:]

    def shareable(self) -> nn.Module:
        """The layers that an agent's tasks share, where their shapes agree."""
        return self

    def head(self, outputs: int, gain: float = 1.0) -> nn.Module:
        """A last layer for these features."""
        return self.initialized(nn.Linear(self.width, outputs), gain)

    def initialized(self, layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> nn.Module:
        """The layer, with its weights drawn as `init_fn` says."""
        name = self.settings.init_fn
        if name:
            with torch_settings(threads=1):  # on shared cores, a second thread makes a small QR far slower
                getattr(nn.init, name)(layer.weight)
            layer.weight.data *= gain / 2**0.5 if name.startswith("kaiming") else gain  # kaiming has √2 built in
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        return layer


NETS = Registry(
    "net",
    Net,
    {
        "BoardNet": "slm_lab.agent.net.conv:BoardNet",
        "ConvNet": "slm_lab.agent.net.conv:ConvNet",
        "DuelingConvNet": "slm_lab.agent.net.conv:DuelingConvNet",
        "DuelingMLPNet": "slm_lab.agent.net.mlp:DuelingMLPNet",
        "HydraMLPNet": "slm_lab.agent.net.hydra:HydraMLPNet",
        "MLPNet": "slm_lab.agent.net.mlp:MLPNet",
        "RecurrentNet": "slm_lab.agent.net.recurrent:RecurrentNet",
        "TorchArcNet": "slm_lab.agent.net.torcharc:TorchArcNet",
    },
    key="type",
)
