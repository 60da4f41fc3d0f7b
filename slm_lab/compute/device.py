"""Running a module's steps on a GPU.

The module stays on the CPU, where it is saved and loaded. Its steps compute with twins of its tensors, which live on
the device and are copied back only when they are asked for.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.compute.functional import Batch
from slm_lab.compute.weights import state_tensors, substituted

log = logging.getLogger(__name__)

_WARM_UPS = 3  # runs before a capture, in which CUDA's libraries set themselves up


def find_gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


class DeviceColumn:
    """A column that is sent to the device once, and then cut into minibatches there as an array would be."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.nbytes = tensor, tensor.shape, tensor.nbytes

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, rows: int | slice) -> "DeviceColumn":
        return DeviceColumn(self.tensor[rows])

    def take(self, rows: np.ndarray, axis: int) -> "DeviceColumn":
        return DeviceColumn(self.tensor.index_select(axis, torch.from_numpy(rows).to(self.tensor.device)))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.tensor.cpu().numpy()


class Twins:
    """The device's copy of a module's state.

    It is the newer of the two, but for the buffers that a part names in `from_spec` or `from_python`. Those are set
    on the CPU, and sent whenever they have changed.
    """

    def __init__(self, owner: nn.Module, device: torch.device) -> None:
        self._owner, self.device = owner, device
        self._host = {name: tensor.detach() for name, tensor in state_tensors(owner).items()}
        self.state = {name: tensor.to(device, copy=True) for name, tensor in self._host.items()}
        self._twins = {id(tensor): self.state[name] for name, tensor in state_tensors(owner).items()}
        given = {
            f"{prefix}.{name}"
            for prefix, part in owner.named_modules()
            for name in (*getattr(part, "from_spec", ()), *getattr(part, "from_python", ()))
        }
        self._sent = {name: b"" for name in self._host if name in given}  # what each held when it was last sent

    def of(self, tensor: Tensor) -> Tensor:
        return self._twins[id(tensor)]

    def fetch(self) -> None:
        """Bring the module up to date."""
        for name in self._host.keys() - self._sent.keys():
            self._host[name].copy_(self.state[name])

    def send(self) -> None:
        """Take all that the module holds, after it has been loaded."""
        for name, tensor in self._host.items():
            self.state[name].copy_(tensor)
        self._sent = dict.fromkeys(self._sent, b"")

    def refresh(self) -> None:
        for name, sent in self._sent.items():
            if (now := self._host[name].numpy().tobytes()) != sent:
                self.state[name].copy_(self._host[name])
                self._sent[name] = now

    def evaluate(self, function: Callable[[Batch], Any], batch: Batch) -> Any:
        """Run a function of the module on the device. Convolutions keep to algorithms that repeat exactly."""
        with (
            substituted(self._owner, self.state),
            self.device,
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
        ):
            return function({name: tensor.to(self.device) for name, tensor in batch.items()})


class DeviceStep:
    """A step on the twins. On CUDA it is captured whole as a graph, which each call replays.

    `batch` has its inputs on the CPU.
    """

    def __init__(self, name: str, twins: Twins, function: Callable[[Batch], Batch], batch: Batch) -> None:
        self._twins, self._function, self._host = twins, function, batch
        self._batch = {key: tensor.to(twins.device, copy=True) for key, tensor in batch.items()}
        self.graph: Any = None
        if twins.device.type == "cuda":
            before = {key: tensor.clone() for key, tensor in twins.state.items()}
            try:
                self._capture()
            except RuntimeError as error:
                log.warning("%s runs eagerly, because capturing it failed (%s).", name, str(error).partition("\n")[0])
            for key, tensor in before.items():  # the warm-up has trained
                twins.state[key].copy_(tensor)

    def __call__(self, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
        for key, host in self._host.items():
            column = columns.get(key)
            if isinstance(column, DeviceColumn):
                self._batch[key].copy_(column.tensor)
                continue
            if column is not None:
                host.numpy()[...] = column
            self._batch[key].copy_(host)
        self._twins.refresh()
        if self.graph:
            self.graph.replay()
        else:
            self._run()
        return {key: tensor.cpu().numpy() for key, tensor in self._results.items()}

    def _run(self) -> None:
        results = self._twins.evaluate(self._function, self._batch)
        self._results = {key: tensor.detach() for key, tensor in results.items()}

    def _capture(self) -> None:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                self._run()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            self._run()
        self.graph = graph
