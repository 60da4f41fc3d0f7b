"""Giving the keys that a spec leaves open the values that suit its task, unless `meta.defaults` is `classic`.

Environments are tuned before they are built, and agents afterwards, when their spaces are known.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import pydash

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.net.base import NETS
from slm_lab.agent.net.conv import output_size
from slm_lab.agent.recipes import GRID_NET, RECIPES, Choice, Choices, Recipe, Task, for_memory
from slm_lab.agent.settings import AgentSettings
from slm_lab.env.base import ENV_KINDS, EnvSettings
from slm_lab.env.settings import SteppedSettings
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import Key
from slm_lab.spec.settings import with_defaults

_ENV_KEYS = ("num_envs", "normalize_obs", "normalize_reward")
_SHARED_IN_FORMAT_2 = {"MAPPO": "PPO", "VDN": "DQN", "QMIX": "DQN"}  # whose recipes these had
_FRAMES_FOR_A_COPY = 3000  # at least, so that each plays some whole episodes
_BYTES_FOR_COPIES = 2**30
_PACING_KEYS = ("time_horizon", "training_frequency", "training_iter")
# Each of these is a temperature, which means something else beside rewards of another size.
_IN_REWARD_UNITS = ("alpha_init", "log_alpha_max", "beta")
# Where a spec sets one of the first keys, it has settled the second too.
_SETTLED_BY = {
    "net.update_type": ("net.update_frequency",),
    "net.polyak_coef": ("net.update_frequency", "net.update_type"),
    "net.layer_norm": ("net.batch_norm",),
    "net.hid_layers": ("net.type",),
    "critic_net.hid_layers": ("net.type", "net.hid_layers", "critic_net.type"),
    "algorithm.training_frequency": ("algorithm.training_iter",),
    "algorithm.explore_var_spec": ("algorithm.action_policy",),
}


def tune_envs(spec: Spec, saved_agents: Mapping[int, dict[str, Any]]) -> Spec:
    """`saved_agents` are those that agents start from, by the index of the agent."""
    if spec.meta.defaults == "classic":
        return spec
    envs, made = [], dict[tuple[Key, ...], Choice]()
    for e, (env, seating) in enumerate(zip(spec.env, spec.seatings(), strict=True)):
        learners = {a: spec.agent[a] for a in seating.counts if spec.agent[a].learns}
        choices: Choices = {}
        if learners and all(map(_family, learners.values())):
            starts = [saved_agents[a] for a in learners if a in saved_agents]
            choices = _scaling(env, list(learners.values()), starts)
            if isinstance(env, SteppedSettings) and not any(agent.offline for agent in learners.values()):
                choices["num_envs"] = _copies(env, seating, learners, spec.meta.format)
        choices = {key: choice for key, choice in choices.items() if key not in env.model_fields_set}
        envs.append(env.replace(**{key: choice.value for key, choice in choices.items()}))
        made |= {("env", e, key): choice for key, choice in choices.items()}
    return spec.replace(env=envs).with_choices(made)


def tune_agent(spec: Spec, groups: Sequence[Group], rows: int) -> tuple[AgentSettings, Choices]:
    """The agent that has these groups, and whose learners each have this many rows."""
    agent = spec.agent[groups[0].a]
    family = _family(agent)
    if not (family and agent.learns):
        return agent, {}
    task, recipe = _task_of(spec, groups, rows), _recipe(family, spec.meta.format)
    net = GRID_NET if task.sees_grid and recipe.convolves_grids else {}
    agent = _with_values(agent, {path: choice.value for path, choice in net.items()})
    choices = recipe.choose(task) | for_memory(task)
    choices = {path: choice for path, choice in choices.items() if _is_open(agent, family, path)}
    return _with_values(agent, {path: choice.value for path, choice in choices.items()}), net | choices


def inherit_choices(spec: Spec, earlier: Spec) -> Spec:
    """A run that is resumed with another spec keeps what was chosen for it, though its budget may now be another."""
    if "defaults" not in spec.meta.model_fields_set:
        spec = spec.replace(meta=spec.meta.replace(defaults=earlier.meta.defaults))
    if spec.meta.defaults == "classic":
        return spec
    envs, agents = list(spec.env), list(spec.agent)
    for e, (env, before) in enumerate(zip(spec.env, earlier.env, strict=False)):
        envs[e] = env.replace(**{key: getattr(before, key) for key in _ENV_KEYS if key not in env.model_fields_set})
    for a, (agent, old) in enumerate(zip(spec.agent, earlier.agent, strict=False)):
        if (family := _family(agent)) and agent.algorithm.name == old.algorithm.name:
            recorded = old.to_plain()
            paths = [path for path in _tuned_paths(family) if _is_open(agent, family, path)]
            values = {path: pydash.get(recorded, path) for path in paths if pydash.has(recorded, path)}
            agents[a] = _with_values(agent, values)
    return spec.replace(env=envs, agent=agents)


def _family(agent: AgentSettings) -> str | None:
    """The nearest of its algorithm's ancestors that has a recipe."""
    ancestors = ALGORITHMS.find(agent.algorithm.name).__mro__
    built_in = (kind.__name__ for kind in ancestors if kind.__module__.startswith("slm_lab."))
    return next((name for name in built_in if name in RECIPES), None)


def _recipe(family: str, run_format: int) -> Recipe:
    return RECIPES[_SHARED_IN_FORMAT_2.get(family, family) if run_format <= 2 else family]


def _scaling(env: EnvSettings, learners: list[AgentSettings], starts: list[dict[str, Any]]) -> Choices:
    choices = {"normalize_obs": Choice("vectors", "nets see the same in any units")}
    needs_raw_rewards = any(
        agent.algorithm.model_fields_set & {*_IN_REWARD_UNITS}
        or getattr(agent.algorithm, "action_policy", "") == "boltzmann"
        for agent in learners
    )
    if not (env.reward_scale or needs_raw_rewards or any(agent.offline for agent in learners)):
        choices["normalize_reward"] = Choice(True, "learning is the same in any units")
        if any(map(_has_keys_of_its_own, learners)):
            choices["normalize_reward"] = Choice(False, "your algorithm's own keys may be in the units of rewards")
    if any(agent.memory and MEMORIES.find(agent.memory.name).relabels_goals for agent in learners):
        choices["normalize_reward"] = Choice(False, "the rewards that were paid say little of those in hindsight")
    for saved in (start["groups"][0] for start in starts):
        choices["normalize_obs"] = Choice(saved["normalize_obs"], "as in the run that it starts from")
        choices["normalize_reward"] = Choice(saved.get("normalize_reward", False), "as in the run that it starts from")
    return choices


def _has_keys_of_its_own(agent: AgentSettings) -> bool:
    models = type(agent.algorithm).__mro__
    built_in = next(model for model in models if model.__module__.startswith("slm_lab."))
    return bool(type(agent.algorithm).model_fields.keys() - getattr(built_in, "model_fields", {}).keys())


def _copies(env: SteppedSettings, seating: Seating, learners: dict[int, AgentSettings], run_format: int) -> Choice:
    for agent, key in product(learners.values(), _PACING_KEYS):
        if agent.given(f"algorithm.{key}"):
            return Choice(1, f"the spec sets {key}")
    if env.is_isolated:
        return Choice(1, "its copies are not independent")
    if env.sets_own_copies:
        return Choice(1, "the environment decides how many copies it has")
    bodies = {a: 1 if ENV_KINDS.find(env.kind).has_seats else count or 1 for a, count in seating.counts.items()}
    wanted = min(_recipe(_family(agent) or "", run_format).rows // bodies[a] for a, agent in learners.items())
    limits = {
        "acting for several at once costs little more than for one": wanted,
        "the budget is small": env.frame_budget // (_FRAMES_FOR_A_COPY * sum(bodies.values())),
        "each takes much memory": _BYTES_FOR_COPIES // max(env.findings.copy_bytes, 1),
    }
    reason = min(limits, key=limits.__getitem__)
    return Choice(2 ** (max(limits[reason], 1).bit_length() - 1), reason)


def _task_of(spec: Spec, groups: Sequence[Group], rows: int) -> Task:
    agent = spec.agent[groups[0].a]
    ticks = max(group.clock.max_frame / group.clock.copies for group in groups)
    chosen_net = agent.given("net.type") or agent.given("net.hid_layers")
    has_convolutions = bool(getattr(agent.net, "conv_hid_layers", None))
    widths = getattr(agent.net, "hid_layers", None) if agent.given("net.hid_layers") else None
    memory = MEMORIES.find(agent.memory_settings.name)
    is_net_open = not (chosen_net or has_convolutions) and agent.net_of().type == "MLPNet" and not agent.init_from
    sees_images = has_convolutions or (not chosen_net and agent.suits_convolutions([group.states for group in groups]))
    return Task(
        transitions=int(ticks * rows),
        rows=rows,
        continuous=max(group.actions.continuous for group in groups),
        sees_images=sees_images,
        has_scaled_rewards=all(spec.env[group.e].normalize_reward for group in groups),
        step_limit=max(spec.env[e].step_limit() or 0 for e in {group.e for group in groups}) or None,
        width=max(_numbers(widths), default=None),
        sees_grid=is_net_open and not sees_images and all(_is_grid(group.states) for group in groups),
        relabels_goals=memory.relabels_goals,
        keeps_sequences=memory.keeps_sequences,
        replays_with_bonus=bool(agent.bonus) and not memory.on_policy,
    )


def _is_grid(states: StateCodec) -> bool:
    """Whether some part has channels, and at least 5×5 cells."""
    return any(len(part.shape) == 3 and output_size(part, [(1, 5, 1, 0, 1)]) for part in states.parts)


def _numbers(nested: Any) -> Iterator[int]:
    for item in nested or ():
        yield from _numbers(item) if isinstance(item, list | tuple) else [item]


def _is_open(agent: AgentSettings, family: str, path: str) -> bool:
    """Whether the key exists, and neither the spec nor a user's subclass has settled it."""
    block, key = path.split(".")
    settings = getattr(agent, block) or agent.net_of()  # a critic with no block of its own is as `net` says
    if key not in type(settings).model_fields or any(map(agent.given, _SETTLED_BY.get(path, ()))):
        return False
    if key in _PACING_KEYS and agent.given("memory.name") and MEMORIES.find(agent.memory_settings.name).on_policy:
        return False  # the memory decides whether it counts steps or episodes
    if agent.given(f"{path}.lr" if key == "optim_spec" else path):
        return False
    kind, base = ALGORITHMS.find(agent.algorithm.name), ALGORITHMS.find(family)
    if key == "num_step_returns":  # other people's code may not read the `discount` that comes with them
        return agent.algorithm.name in ALGORITHMS.built_in and getattr(agent.memory, "name", "") in MEMORIES.built_in
    if block == "net" and key in kind.unread_net_keys:
        return False
    if block == "algorithm":
        return kind.Settings.model_fields[key].default == base.Settings.model_fields[key].default
    if block == "net" and settings.type not in NETS.built_in and key not in ("optim_spec", "lr_scheduler_spec"):
        return False
    blocks = ("net", "critic_net") if block == "critic_net" else (block,)
    return all(kind.defaults.get(name, {}).get(key) == base.defaults.get(name, {}).get(key) for name in blocks)


def _with_values(agent: AgentSettings, values: dict[str, Any]) -> AgentSettings:
    if not values:
        return agent
    nested: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        pydash.set_(nested, path, value)
    blocks = {block: with_defaults(keys, agent.as_written.get(block) or {}) for block, keys in nested.items()}
    return AgentSettings.parse(agent.as_written | blocks).replace(seat_ids=agent.seat_ids)


def _tuned_paths(family: str) -> set[str]:
    """All that its recipe may choose, for one task or another."""
    tasks = (
        Task(10**6, 1, entries, images, True, 1000, None, grid, memory == "goals", memory == "sequences")
        for entries, images, grid, memory in product(
            (0, 1, 10), (False, True), (False, True), ("", "goals", "sequences")
        )
    )
    return {path for task in tasks for path in RECIPES[family].choose(task) | for_memory(task)}
