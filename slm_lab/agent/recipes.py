"""The settings that each algorithm gets where its spec leaves them open. They follow the task, and never its name.

docs/defaults.md lists them, with what else was tried.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Task:
    """What an agent's settings may depend on."""

    transitions: int  # that one learner can expect in the whole run
    rows: int  # copies of bodies that it acts for at once
    continuous: int  # entries of an action
    sees_images: bool
    has_scaled_rewards: bool
    step_limit: int | None  # of an episode, where that is known
    width: int | None  # of the widest hidden layer, if the spec sets the layers
    sees_grid: bool = False  # a board with channels, too small to count as an image, and the spec leaves the net open
    relabels_goals: bool = False  # whether its memory does
    keeps_sequences: bool = False
    replays_with_bonus: bool = False  # whether it is off-policy, and has an exploration bonus


class Choice(NamedTuple):
    value: Any
    reason: str


Choices = dict[str, Choice]  # by `block.key`


class Recipe(NamedTuple):
    rows: int  # that it would like to act for
    choose: Callable[[Task], Choices]
    convolves_grids: bool = False  # whether it gives a grid `GRID_NET`, before all else is chosen


GRID_NET = {
    "net.type": Choice("ConvNet", "the observation is a grid"),
    "net.conv_hid_layers": Choice([[16, 3, 1, 0, 1]], "the grid is small"),
    "net.fc_hid_layers": Choice([128], "the grid is small"),
}
_SHORT_RUN = 100_000  # transitions
_ANNEALED = {"net.lr_scheduler_spec": Choice({"name": "LinearToZero"}, "the last weights settle as the rate falls")}
_LAYER_NORM = {"net.layer_norm": Choice(True, "it keeps values from running away")}
_SCALED_TARGETS = {"algorithm.normalize_v_targets": Choice(True, "the critic learns returns of any size")}


def _adam(task: Task, lr: float) -> Choices:
    """`lr` is the rate for layers of 64."""
    scaled = float(f"{lr * min(64 / (task.width or 64), 1) ** 0.5:.2g}")
    reason = "a small net takes large steps" if scaled == lr else "wider layers take smaller steps"
    return {"net.optim_spec": Choice({"name": "Adam", "lr": scaled}, reason)} | _ANNEALED


def _noise(color: float) -> Choices:
    return {"algorithm.noise_color": Choice(color, "noise that lasts for some steps explores further")}


def _has_many_entries(task: Task) -> bool:
    """With few, lasting noise finds what white noise never would. With many, it topples a body, and teaches little."""
    return task.continuous > 2


def _power_of_two(size: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(max(size, 1))), least), most)


def _steps_for(rollout: int, task: Task, least: int) -> Choice:
    steps = max(round(rollout / task.rows), least)
    return Choice(steps, f"a rollout of {steps * task.rows:,} transitions")


def _ppo(task: Task) -> Choices:
    if task.sees_images:
        usual = "usual for images"
        return {
            "algorithm.time_horizon": _steps_for(1024, task, least=16),
            "algorithm.minibatch_size": Choice(256, usual),
            "algorithm.training_epoch": Choice(4, usual),
            "algorithm.clip_eps_spec": Choice(0.1, usual),
            "algorithm.entropy_coef_spec": Choice(0.01, usual),
            "net.optim_spec": Choice({"name": "Adam", "lr": 4e-4}, usual),
        } | _ANNEALED
    rollout = _power_of_two(task.transitions / 100, 256, 2048)
    return {
        "algorithm.time_horizon": _steps_for(rollout, task, least=8),
        "algorithm.minibatch_size": Choice(max(min(256, rollout // 4), 2 * task.rows), "several to a rollout"),
        **({"algorithm.gamma": Choice(0.995, "episodes are long")} if (task.step_limit or 0) >= 1000 else {}),
        **_SCALED_TARGETS,
        **(_fine_control(task) if _has_many_entries(task) else _coarse_control(task)),
    }


def _mappo(task: Task) -> Choices:
    """Teammates add to the noise of every advantage, and a team that fits that noise never finds a joint reward."""
    if task.sees_images or task.continuous or task.transitions < _SHORT_RUN:
        return _ppo(task)
    rollout = _power_of_two(task.transitions / 100, 256, 4096)
    return {
        "algorithm.time_horizon": _steps_for(rollout, task, least=8),
        "algorithm.minibatch_size": Choice(max(rollout // 8, 2 * task.rows), "several to a rollout"),
        "algorithm.training_epoch": Choice(2, "more passes fit the noise that teammates add"),
        "algorithm.lam": Choice(0.8, "teammates make long returns noisy"),
        "algorithm.entropy_coef_spec": Choice({"start_val": 0.01, "end_val": 0.0}, "it keeps choices open at first"),
        "net.hid_layers_activation": Choice("relu", "it learns sooner where one thing is relative to another"),
        **_SCALED_TARGETS,
        **_adam(task, 2e-3),
    }


def _coarse_control(task: Task) -> Choices:
    if not task.continuous and task.transitions < _SHORT_RUN:  # too short for an entropy bonus to pay, or to wear off
        return _noise(1.0) | _adam(task, 1e-3)
    choices = _noise(0.75 if task.continuous else 1.0) | _adam(task, 2e-3)
    if task.continuous or not task.has_scaled_rewards:
        return choices
    return choices | {
        "algorithm.normalize_advantages": Choice(False, "until a reward is found, it would blow up the critic's noise"),
        "algorithm.center_advantages": Choice(True, "a critic that lags would make every action look good"),
        "algorithm.entropy_coef_spec": Choice(0.003, "it keeps choices open until a reward is found"),
    }


def _fine_control(task: Task) -> Choices:
    return {
        "algorithm.lam": Choice(0.9, "the noise of many entries makes advantages noisy"),
        "algorithm.noise_color": Choice(0.25, "an action has many entries, so their noise lasts only briefly"),
        "net.log_std_init": Choice(-0.5, "an action has many entries, and their noise adds up"),
        "net.hid_layers_activation": Choice("silu", "it fits fine control more closely than tanh"),
        **_adam(task, 1e-3),
    }


def _actor_critic(task: Task) -> Choices:
    if task.sees_images:
        return {"algorithm.entropy_coef_spec": Choice(0.01, "usual for images")}
    return {"algorithm.training_frequency": _steps_for(128, task, least=8), **_SCALED_TARGETS, **_adam(task, 2e-3)}


def _acktr(task: Task) -> Choices:
    return {
        "algorithm.training_frequency": _steps_for(256, task, least=8),
        "algorithm.normalize_advantages": Choice(True, "the trust region then has one size on every task"),
        **_SCALED_TARGETS,
        **_ANNEALED,
    }


def _reinforce(task: Task) -> Choices:
    return {
        "algorithm.training_frequency": Choice(2, "frequent updates"),
        "algorithm.entropy_coef_spec": Choice(0.01, "noisy returns would settle the policy too soon"),
        **_adam(task, 5e-3),
    }


def _epsilon(fraction: float, end: float) -> Choices:
    schedule = {"start_val": 1.0, "end_val": end, "end_fraction": fraction}
    return {"algorithm.explore_var_spec": Choice(schedule, f"it falls over {fraction:.0%} of the budget")}


def _sarsa(task: Task) -> Choices:
    if task.sees_images:
        return {}
    return {
        "algorithm.training_frequency": _steps_for(128, task, least=8),
        "algorithm.lam": Choice(0.8, "rewards reach back over several steps"),
        **_epsilon(0.3, 0.1),
        **_noise(1.0),
        **_LAYER_NORM,
        **_adam(task, 3e-3),
    }


def _pqn(task: Task) -> Choices:
    if task.sees_images or task.sees_grid:
        return {
            "algorithm.time_horizon": _steps_for(1024, task, least=16),
            "net.optim_spec": Choice({"name": "Adam", "lr": 1e-3 if task.sees_grid else 2.5e-4}, "usual for such nets"),
            **_epsilon(0.1, 0.01),
            **_ANNEALED,
        }
    rollout = _power_of_two(task.transitions / 400, 128, 1024)
    return {
        "algorithm.time_horizon": _steps_for(rollout, task, least=8),
        "algorithm.minibatch_size": Choice(max(rollout // 4, 2 * task.rows), "several to a rollout"),
        "algorithm.training_epoch": Choice(4, "a small net learns more from several passes"),
        "algorithm.lam": Choice(0.8, "rewards reach back over several steps"),
        **_epsilon(0.3, 0.02),
        **_noise(1.0),
        **_adam(task, 2e-3),
    }


def _replay(task: Task, steps: int, start: int) -> Choices:
    return {
        "algorithm.num_step_returns": Choice(steps, "rewards reach back over several steps"),
        "algorithm.training_start_step": Choice(min(task.transitions // 10, start), "a tenth of the budget at most"),
        "memory.batch_size": Choice(128, "it costs little more than a smaller one"),
    }


def _following_target(rate: float) -> Choices:
    return {
        "net.update_type": Choice("polyak", "the target net follows smoothly"),
        "net.polyak_coef": Choice(rate, f"it lags by some {1 / rate:,.0f} transitions"),
    }


def _dqn(task: Task) -> Choices:
    if task.sees_images:
        return {"algorithm.num_step_returns": Choice(3, "rewards reach back over several steps")}
    return {
        **_replay(task, steps=3, start=1000),
        **_following_target(0.004),
        **_epsilon(0.3, 0.01),
        **_noise(1.0),
        **_LAYER_NORM,
        **_adam(task, 2e-3),
    }


def _vdn(task: Task) -> Choices:
    if task.sees_images:
        return _dqn(task)
    pace = _power_of_two(task.transitions / 200_000, 4, 16)
    return _dqn(task) | {
        **_replay(task, steps=5, start=1000),
        "algorithm.training_frequency": Choice(pace, "each step of a team gives a transition for every seat"),
        "memory.max_size": Choice(200_000, "old steps are those of teammates who played otherwise"),
        **_following_target(0.008 / pace),
        "algorithm.explore_var_spec": Choice(
            {"start_val": 0.5, "end_val": 0.1}, "each further joint reward takes several seats' chance moves at once"
        ),
    }


def _qmix(task: Task) -> Choices:
    return _vdn(task) | {"algorithm.mixer_norm": Choice(True, "it keeps the team's value from running away")}


def _rainbow(task: Task) -> Choices:
    if not task.sees_grid:
        return _dqn(task)
    return {
        **_replay(task, steps=3, start=5000),
        "algorithm.training_frequency": Choice(32, "each transition is drawn four times"),
        "memory.max_size": Choice(200_000, "recent play matters most, and grids take room"),
        "net.optim_spec": Choice({"name": "Adam", "lr": 1e-3}, "a small net takes large steps"),
        **_following_target(0.0005),
        **_epsilon(0.05, 0.01),
        **_LAYER_NORM,
        **_ANNEALED,
    }


def _off_policy_actor(task: Task) -> Choices:
    if _has_many_entries(task):
        return {
            "net.hid_layers": Choice([128, 128], "many quick updates beat a few slow ones"),
            "algorithm.training_frequency": Choice(2, "wider nets learn more from each update"),
            **_replay(task, steps=2, start=5000),
            **_adam(task, 1.5e-3),
        }
    return {
        "net.hid_layers": Choice([64, 64], "many quick updates beat a few slow ones"),
        **_replay(task, steps=3, start=5000),
        **_noise(1.0),
        **_adam(task, 2e-3),
    }


def _crossq(task: Task) -> Choices:
    if task.sees_images:
        return {}
    return _off_policy_actor(task) | {"algorithm.alpha_init": Choice(0.1, "it suits scaled rewards")}


def _sac(task: Task) -> Choices:
    return {} if task.sees_images else _crossq(task) | _LAYER_NORM | _following_target(0.005)


def _tqc(task: Task) -> Choices:
    if task.sees_images or not _has_many_entries(task):
        return _sac(task)
    return _sac(task) | {"critic_net.hid_layers": Choice([256, 256], "a critic of many quantiles has more to learn")}


def _td3(task: Task) -> Choices:
    return {} if task.sees_images else _off_policy_actor(task) | _LAYER_NORM | _following_target(0.005)


def _offline(task: Task) -> Choices:
    return _ANNEALED


def for_memory(task: Task) -> Choices:
    """What a replay of goals, of sequences or with a bonus changes in any off-policy recipe."""
    if task.relabels_goals:
        reach = Choice(0.95, "a goal is seldom more than some tens of steps away")
        one_step = Choice(1, "the steps that followed were taken for another goal")
        choices = {"algorithm.gamma": reach, "algorithm.num_step_returns": one_step}
        return choices | ({} if task.sees_images else _for_goals(task))
    return (_for_sequences(task) if task.keeps_sequences else {}) | (
        _for_bonus(task) if task.replays_with_bonus else {}
    )


def _for_bonus(task: Task) -> Choices:
    choices = {"algorithm.num_step_returns": Choice(1, "a bonus must reach the very action that earned it")}
    if task.continuous:
        return choices
    return choices | {"algorithm.noise_color": Choice(0.0, "the bonus leads far, and noise need only try each action")}


def _for_sequences(task: Task) -> Choices:
    choices = {
        "net.seq_len": Choice(32, "a gradient reaches this far back"),
        "memory.batch_size": Choice(512, "it holds several sequences"),
        "algorithm.training_frequency": Choice(16 if task.continuous else 32, "a batch of sequences is large"),
    }
    if task.continuous:
        return choices
    return choices | {
        "algorithm.num_step_returns": Choice(5, "with few updates, rewards must reach back further in each"),
        "algorithm.gamma": Choice(0.995, "what is remembered may matter much later"),
    }


def _for_goals(task: Task) -> Choices:
    return {
        "net.hid_layers": Choice([128, 128], "a net learns the way to every goal"),
        "algorithm.training_start_step": Choice(min(task.transitions // 10, 1000), "every episode teaches something"),
        "algorithm.noise_color": Choice(0.0, "hindsight learns from short, varied moves"),
    }


RECIPES = {
    "PPO": Recipe(16, _ppo),
    "MAPPO": Recipe(64, _mappo),
    "ActorCritic": Recipe(8, _actor_critic),
    "ACKTR": Recipe(8, _acktr),
    "Reinforce": Recipe(1, _reinforce),
    "SARSA": Recipe(8, _sarsa),
    "PQN": Recipe(32, _pqn, convolves_grids=True),
    "DQN": Recipe(4, _dqn),
    "Rainbow": Recipe(16, _rainbow, convolves_grids=True),
    "SoftActorCritic": Recipe(4, _sac),
    "TQC": Recipe(4, _tqc),
    "CrossQ": Recipe(4, _crossq),
    "TD3": Recipe(4, _td3),
    "BehaviorCloning": Recipe(1, _offline),
    "IQL": Recipe(1, _offline),
    "VDN": Recipe(16, _vdn),
    "QMIX": Recipe(16, _qmix),
}
