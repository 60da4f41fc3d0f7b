"""The sweep's baselines: the seconds that parts of a job take with none of the lab's code."""

import io
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import imageio.v2 as imageio
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sweep_meter import Clock

_SECONDS = 0.15  # for which a quick call is repeated


class Bare:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._known: dict[str, float] = {}

    def once(self, call: Callable[[], Any]) -> float:
        started = self._clock()
        call()
        return self._clock() - started

    def each(self, call: Callable[[], Any]) -> float:
        """The mean of many calls, after a first."""
        call()
        calls, batch, spent = 0, 1, 0.0
        while spent < _SECONDS:
            started = self._clock()
            for _ in range(batch):
                call()
            calls, batch, spent = calls + batch, calls + batch, spent + self._clock() - started
        return spent / calls

    def frame(self, env: dict[str, Any]) -> float:
        """A step of one copy of the environment of a spec's block, with random actions."""
        name = env["name"]
        play = _game if env.get("kind") == "pettingzoo" else _atari if name.startswith("ALE/") else _gymnasium
        return self._remembered(name, lambda: self.each(play(name)))

    def products(self, widths: Sequence[int], rows: int, trained: bool = False, nets: int = 1) -> float:
        """Those of dense layers. Training needs two more a layer, but no gradient of the first one's input."""

        def seconds() -> float:
            pairs = []
            for index, (inputs, outputs) in enumerate(pairwise(widths)):
                shapes = (rows, inputs), (inputs, outputs), (rows, outputs)
                given, weight, slope = (torch.rand(nets, *shape).squeeze(0) for shape in shapes)
                pairs += [(given, weight), (given.mT, slope), (slope, weight.mT)][: 2 + bool(index) if trained else 1]
            return self.each(lambda: [left @ right for left, right in pairs])

        return self._remembered(repr((widths, rows, trained, nets)), seconds)

    def convolutions(self, layers: Sequence[Sequence[int]], rows: int, trained: bool = False) -> float:
        """On stacks of four Atari screens, in float32."""
        channels = [4, *(layer[0] for layer in layers)]
        net = torch.nn.Sequential(*(torch.nn.Conv2d(own, *layer) for own, layer in zip(channels, layers, strict=False)))
        screens = torch.rand(rows, 4, 84, 84).contiguous(memory_format=torch.channels_last)
        net = net.requires_grad_(trained).to(memory_format=torch.channels_last)
        call = (lambda: net(screens).sum().backward()) if trained else (lambda: net(screens))
        return self._remembered(repr((layers, rows, trained)), lambda: self.each(call))

    def start(self, modules: str) -> float:
        """A new interpreter that imports these, and exits."""
        return self._remembered(modules, lambda: self._script(f"import {modules}"))

    def export(self, widths: Sequence[int]) -> float:
        """A new interpreter that exports dense layers with torch's own exporter."""
        layers = ", ".join(f"nn.Linear{pair}, nn.Tanh()" for pair in pairwise(widths))
        arguments = f"nn.Sequential({layers}).eval(), (torch.zeros(2, {widths[0]}),), dynamic_shapes=({{0: 'batch'}},)"
        return self._script(f"import torch; from torch import nn; torch.onnx.export({arguments}).model_proto")

    def reading(self, files: Iterable[Path]) -> float:
        """Tables are parsed by pandas, and other files only read."""
        files = [path for path in files if path.is_file()]
        return self.once(lambda: [len(pd.read_csv(own) if own.suffix == ".csv" else own.read_bytes()) for own in files])

    def plots(self, run: Path) -> float:
        """A one-line plot as PNG and PDF, for each plot of a run's report."""

        def plot() -> None:
            figure = Figure(figsize=(10.5, 3.7))
            figure.add_subplot().plot(np.arange(100))
            for kind in ("png", "pdf"):
                figure.savefig(io.BytesIO(), format=kind, dpi=140)

        return len(list(run.glob("graph/*.png"))) * self._remembered("plot", lambda: self.each(plot))

    def hdf5(self, dataset: Path, write: bool = False) -> float:
        """Reading every array of a Minari dataset through h5py, or writing them all to a new file."""
        arrays: dict[str, np.ndarray] = {}

        def keep(name: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset):
                arrays[name] = node[()]

        with h5py.File(next(dataset.rglob("*.hdf5"))) as file:
            reading = self.once(lambda: file.visititems(keep))
        with h5py.File(io.BytesIO(), "w") as file:
            return self.once(lambda: file.update(arrays)) if write else reading

    def video(self, name: str, frames: int, path: Path) -> float:
        def record() -> None:
            with gymnasium.make(name, render_mode="rgb_array") as env, imageio.get_writer(path) as writer:
                env.reset(seed=0)
                for _ in range(frames):
                    env.step(0)
                    writer.append_data(env.render()[:400, :592])  # whole blocks, so that nothing is resized

        return self.once(record)

    def unity(self, player: Path, frames: int) -> float:
        """Starting the stand-in player, and stepping it through Unity's own client."""
        from tests.unity.stock import StockEnvironment

        def play() -> None:
            with closing(StockEnvironment(str(player))) as env:
                env.reset()
                ((name, spec),) = env.behavior_specs.items()
                for _ in range(frames):
                    env.set_actions(name, spec.action_spec.random_action(len(env.get_steps(name)[0])))
                    env.step()

        return self.once(play)

    def _script(self, code: str) -> float:
        return self.once(lambda: subprocess.run([sys.executable, "-c", code], check=True, capture_output=True))

    def _remembered(self, key: str, seconds: Callable[[], float]) -> float:
        if key not in self._known:
            self._known[key] = seconds()
        return self._known[key]


def _gymnasium(name: str) -> Callable[[], None]:
    env = gymnasium.make(name)
    env.reset(seed=0)
    actions = cycle([env.action_space.sample() for _ in range(1000)])

    def step() -> None:
        if any(env.step(next(actions))[2:4]):
            env.reset()

    return step


def _atari(name: str) -> Callable[[], Any]:
    import ale_py  # noqa: F401  (registers the games)

    env = gymnasium.make_vec(name, 1, num_threads=1)
    env.reset(seed=0)
    return lambda: env.step(env.action_space.sample())


def _game(name: str) -> Callable[[], None]:
    import mpe2  # noqa: F401  (registers its ids)
    import pettingzoo

    parallel = name in pettingzoo.parallel_registry
    env, rng = pettingzoo.make("parallel" if parallel else "aec", name), np.random.default_rng(0)
    env.reset(seed=0)

    def step_all() -> None:
        env.step({seat: env.action_space(seat).sample() for seat in env.agents})
        if not env.agents:
            env.reset()

    def move() -> None:
        observation, _, *ended, _ = env.last()
        if any(ended):
            env.reset()
            observation = env.last()[0]
        legal = observation["action_mask"].nonzero()[0]
        env.step(legal[int(rng.random() * len(legal))])

    return step_all if parallel else move
