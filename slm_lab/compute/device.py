"""Running a module's steps on a GPU.

The module stays on the CPU, where it is saved and loaded. Its steps compute with copies of its tensors, which live on
the device and are copied back only when they are asked for.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from slm_lab.compute import hardware
from slm_lab.compute.backends import Backend
from slm_lab.compute.functional import Batch
from slm_lab.compute.recording import UntraceableError
from slm_lab.compute.weights import state_tensors, substituted
from slm_lab.spec.errors import RunError

log = logging.getLogger(__name__)

_WARM_UPS = 3  # runs before a capture, in which CUDA's libraries set themselves up
REPLAY_SHARE = 0.5  # of a device's memory, at most, goes to a replay
# Freeing a graph can free a workspace that another replays on (pytorch issue 193402). So this list keeps every graph
# from the garbage collector, and they are all freed together.
_graphs: list[tuple["OnDevice", Any]] = []


def release_graphs() -> None:
    """Free this process's CUDA graphs. A step that is called again is captured again."""
    while _graphs:
        step, graph = _graphs.pop()
        step.graph = None
        with suppress(RuntimeError):  # the device may be what has failed
            graph.reset()


class DeviceColumn:
    """A column that is sent to the device once, and then cut into minibatches there as an array would be."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.nbytes = tensor, tensor.shape, tensor.nbytes

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, rows: Any) -> "DeviceColumn":
        return DeviceColumn(self.tensor[rows])

    def __setitem__(self, rows: Any, array: np.ndarray) -> None:
        self.tensor[rows] = torch.from_numpy(array).to(self.tensor.device)

    def reshape(self, shape: tuple[int, ...]) -> "DeviceColumn":
        return DeviceColumn(self.tensor.reshape(shape))

    def take(self, rows: np.ndarray, axis: Literal[0]) -> "DeviceColumn":
        return self[torch.from_numpy(rows).to(self.tensor.device)]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.tensor.cpu().numpy()


class DeviceRings:
    """The device's copy of arrays that are written row after row, round and round. Each row is sent once."""

    def __init__(self, rings: Mapping[str, np.ndarray], device: torch.device) -> None:
        self._rings, self._device, self._sent = rings, device, 0
        self.columns = {
            name: DeviceColumn(torch.empty_like(torch.from_numpy(ring), device=device)) for name, ring in rings.items()
        }

    @classmethod
    def where_they_fit(cls, rings: Mapping[str, np.ndarray], device: torch.device) -> "DeviceRings | None":
        if sum(ring.nbytes for ring in rings.values()) <= REPLAY_SHARE * hardware.gpu_memory(device)[0]:
            with suppress(torch.OutOfMemoryError):
                return cls(rings, device)
        return None

    def catch_up(self, written: int) -> None:
        """Send the new rows, now that this many have been written in all."""
        for name, ring in self._rings.items():
            first = max(self._sent, written - len(ring))
            while first < written:
                start = first % len(ring)
                count = min(written - first, len(ring) - start)
                self.columns[name].tensor[start : start + count].copy_(torch.from_numpy(ring[start : start + count]))
                first += count
        self._sent = written

    def take(self, names: list[str], rows: np.ndarray) -> dict[str, DeviceColumn]:
        """The same rows of several rings, for the price of sending one index."""
        index = torch.from_numpy(rows).to(self._device)
        return {name: self.columns[name][index] for name in names}


class DeviceCopy:
    """The device's copy of a module's state.

    It is the newer of the two, but for the buffers that a part names in `from_spec` or `from_python`. Those are set
    on the CPU, and sent whenever they have changed.
    """

    def __init__(self, owner: nn.Module, device: torch.device) -> None:
        self._owner, self.device = owner, device
        self._host = {name: tensor.detach() for name, tensor in state_tensors(owner).items()}
        self.state = {name: tensor.to(device, copy=True) for name, tensor in self._host.items()}
        self._copies = {id(tensor): self.state[name] for name, tensor in state_tensors(owner).items()}
        given = {
            f"{prefix}.{name}"
            for prefix, part in owner.named_modules()
            for name in (*getattr(part, "from_spec", ()), *getattr(part, "from_python", ()))
        }
        self._sent = {name: b"" for name in self._host if name in given}  # what each held when it was last sent

    def of(self, tensor: Tensor) -> Tensor:
        return self._copies[id(tensor)]

    def fetch(self) -> None:
        """Bring the module up to date."""
        for name in self._host.keys() - self._sent.keys():
            self._host[name].copy_(self.state[name])

    def send(self) -> None:
        """Take all that the module holds, after it has been loaded."""
        tensors = state_tensors(self._owner)  # a user's code may have assigned new ones
        self._host = {name: tensors[name].detach() for name in self._host}
        for name, tensor in self._host.items():
            self.state[name].copy_(tensor)
        self._sent = dict.fromkeys(self._sent, b"")

    def refresh(self) -> None:
        for name, sent in self._sent.items():
            if (now := self._host[name].numpy().tobytes()) != sent:
                self.state[name].copy_(self._host[name])
                self._sent[name] = now

    def evaluate(self, function: Callable[[Batch], Any], batch: Batch) -> Any:
        """Run a function of the module on the device."""
        try:
            with substituted(self._owner, self.state), self.device, _repeatable_convolutions():
                return function({name: tensor.to(self.device) for name, tensor in batch.items()})
        except UntraceableError as reason:
            raise RunError(f"a step cannot run on the GPU, because {reason}. Or set net.gpu to false.") from None


class OnDevice(Backend):
    """A step on a module's device copy. On CUDA it is captured whole as a graph, which each call replays.

    `batch` has its inputs on the CPU.
    """

    def __init__(
        self,
        name: str,
        device_copy: DeviceCopy,
        function: Callable[[Batch], Batch],
        batch: Batch,
        captures: bool = True,
    ) -> None:
        super().__init__(batch)
        self._name, self._device_copy, self._function = name, device_copy, function
        self._batch = {key: tensor.to(device_copy.device, copy=True) for key, tensor in batch.items()}
        self.graph: Any = None
        self.can_be_captured = captures and device_copy.device.type == "cuda"

    def __call__(self, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
        for key, host in self.batch.items():
            column = columns.get(key)
            if isinstance(column, DeviceColumn):
                self._batch[key].copy_(column.tensor)
                continue
            if column is not None:
                host.numpy()[...] = column
            self._batch[key].copy_(host)
        return self.run()

    def run(self) -> dict[str, np.ndarray]:
        self._device_copy.refresh()
        if self.can_be_captured and not self.graph:
            self._capture()
        if self.graph:
            self.graph.replay()
        else:
            self._run()
        return {key: tensor.cpu().numpy() for key, tensor in self._results.items()}

    def _run(self) -> None:
        results = self._device_copy.evaluate(self._function, self._batch)
        self._results = {key: tensor.detach() for key, tensor in results.items()}

    def _capture(self) -> None:
        """`torch.cuda.graph` would use one stream for every graph, and stay on it after a failure."""
        before = {key: tensor.clone() for key, tensor in self._device_copy.state.items()}
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        _graphs.append((self, graph))
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream), _no_garbage_collection():
                for _ in range(_WARM_UPS):
                    self._run()
                stream.synchronize()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._run()
                finally:
                    graph.capture_end()
            self.graph = graph
        except RuntimeError as error:
            self.can_be_captured = False
            log.warning("%s runs eagerly, because capturing it failed (%s).", self._name, str(error).partition("\n")[0])
        torch.cuda.current_stream().wait_stream(stream)
        for key, tensor in before.items():  # the warm-up has trained
            self._device_copy.state[key].copy_(tensor)


@contextmanager
def _repeatable_convolutions() -> Iterator[None]:
    """`cudnn.flags` would set the precision too, which is the user's to choose."""
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic, cudnn.benchmark = (cudnn.deterministic, cudnn.benchmark), True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an object of CUDA's in the middle of a capture breaks it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
