"""BenchMARL's MAPPO on simple_spread, for spread_speed.py. Its copies step in one process, as they do by default."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from mpe2 import simple_spread_v4
from torchrl.envs import PettingZooWrapper

ROLLOUTS = 9


class Spread(PettingZooClass):
    """BenchMARL's own task names a module that PettingZoo has since moved to mpe2."""

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int, device: str) -> Any:
        return lambda: PettingZooWrapper(simple_spread_v4.parallel_env(), return_state=True, seed=seed)


class Timing(Callback):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self.clock, self.marks = clock, []

    def on_train_end(self, training_td: Any, group: str) -> None:
        self.marks.append((self.experiment.total_frames, self.clock()))


def train(
    copies: int, rollout: int, minibatch: int, epochs: int, layers: list[int], clock: Callable[[], float]
) -> list[tuple[int, float]]:
    """The frame and the time after each training. `rollout` and `minibatch` are in frames."""
    config, model = ExperimentConfig.get_from_yaml(), MlpConfig(layers, torch.nn.Linear, torch.nn.SiLU)
    config.on_policy_n_envs_per_worker, config.on_policy_collected_frames_per_batch = copies, rollout
    config.on_policy_minibatch_size, config.on_policy_n_minibatch_iters = minibatch, epochs
    config.max_n_frames, config.prefer_continuous_actions = ROLLOUTS * rollout, False
    config.evaluation, config.render, config.create_json, config.loggers = False, False, False, []
    task, timing = Spread("SIMPLE_SPREAD", {"max_cycles": 25}), Timing(clock)
    with tempfile.TemporaryDirectory() as config.save_folder:
        Experiment(task, MappoConfig.get_from_yaml(), model, 0, config, model, [timing]).run()
    return timing.marks
