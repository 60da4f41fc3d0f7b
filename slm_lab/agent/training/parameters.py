"""Making sure that the parameters of a user's algorithm are trained as its code suggests."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from slm_lab.compute.optimizers import Optimizer
from slm_lab.compute.torch_internals import MODULE_ATTRIBUTES
from slm_lab.compute.weights import FlatWeights, leaves_behind, state_tensors
from slm_lab.spec.errors import RunError
from slm_lab.spec.registry import is_users
from slm_lab.storage.attributes.members import members_of

_MOST_DEPTH = 3  # of lists, dicts and helper objects, in which modules are looked for


class ParameterWatch:
    """Refuses a loss that depends on a parameter which nothing trains."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = owner
        self._flats = [module for module in owner.modules() if isinstance(module, FlatWeights)]
        held = {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, module in owner.named_modules()
            if is_users(type(module))
            for name, value in vars(module).items()
            if not isinstance(value, Tensor) and name not in MODULE_ATTRIBUTES
        }
        found = [pair for name, value in held.items() for pair in _trainable_in(name, value, _MOST_DEPTH)]
        registered = {id(parameter) for parameter in owner.parameters()}
        # While a step is recorded, the owner's tensors are stand-ins. So each is looked up when it is needed.
        self._others: dict[str, Callable[[], Tensor]] = {
            name: partial(_look_up, owner, name)
            for name, tensor in state_tensors(owner).items()
            if tensor.requires_grad
        } | {name: partial(_itself, tensor) for name, tensor in found if id(tensor) not in registered}
        self._names = {id(find()): name for name, find in self._others.items()}
        self._in_torch_optimizers: set[str | None] = set()
        self._reached: set[str] = set()
        for tool in held.values():
            if isinstance(tool, torch.optim.Optimizer):
                self._in_torch_optimizers |= {self._names.get(id(parameter)) for parameter in _parameters_of(tool)}
                tool.register_step_pre_hook(self._check_torch_step)
        for module in owner.modules():
            if isinstance(module, Optimizer):
                module.loss_checks.append(partial(self._check_loss, module))

    def reattach(self) -> None:
        for weights in self._flats:
            weights.reattach()

    def _check_loss(self, optimizer: Optimizer, loss: Tensor) -> None:
        optimizer.weights.reattach()
        if not all(parameter.requires_grad for parameter in optimizer.weights.current()):
            raise RunError(
                f"{type(self._owner).__name__} has frozen a parameter that has an optimiser. Freeze it before "
                "make_optimizer is called, as a net's constructor can, or detach what it computes."
            )
        leaves = leaves_behind(loss) if self._others else ()
        self._reached |= {name for name, find in self._others.items() if id(find()) in leaves}
        if untrained := [name for name in self._others if name in self._reached - self._in_torch_optimizers]:
            raise RunError(
                f"the loss depends on {', '.join(untrained)}, which no optimiser trains. Keep layers in attributes or "
                "an nn.ModuleList, and pass a new module to self.make_optimizer. Or if they are to stay as they are, "
                "call requires_grad_(False) on them."
            )

    def _check_torch_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in _parameters_of(optimizer):
            name = self._names.get(id(parameter))
            if name in self._reached and parameter.grad is None and not optimizer.state.get(parameter):
                raise RunError(
                    f"{name} is in the loss, but minimize gives no gradient to an optimiser of torch.optim. Pass its "
                    "module to self.make_optimizer instead, or call backward on a loss of your own."
                )


def _trainable_in(name: str, value: object, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, nn.Module):
        yield from ((key, parameter) for key, parameter in value.named_parameters(name) if parameter.requires_grad)
    elif isinstance(value, Tensor):
        yield from [(name, value)] if value.requires_grad and value.is_leaf else []
    elif depth and (isinstance(value, list | tuple | dict) or is_users(type(value))):
        for key, member in (members_of(value) or {}).items():
            yield from _trainable_in(f"{name}.{key}", member, depth - 1)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _look_up(owner: nn.Module, name: str) -> Tensor:
    path, _, last = name.rpartition(".")
    return getattr(owner.get_submodule(path), last)


def _itself(tensor: Tensor) -> Tensor:
    return tensor
