"""What a resumed run may change, and what it inherits."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pydash

from slm_lab.agent.net.base import TRAINING_KEYS
from slm_lab.env.probe import as_team
from slm_lab.env.settings import ReadingSettings
from slm_lab.experiment.assembly.defaults import inherit_choices
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.spec.credentials import find_credentials, masked
from slm_lab.spec.errors import Key, SpecError, show
from slm_lab.spec.values import encode

log = logging.getLogger(__name__)

_FREE_ENV_KEYS = ("max_frame", "max_generation", "timeout", "clock_speed", "isolation")
_FREE_MEMORY_KEYS = ("batch_size", "use_cer", "beta_spec", "epsilon", "relabel_fraction", "burn_in")
# They act only when a net is made.
_STARTING_KEYS = ("init_fn", "actor_init_std", "critic_init_std", "log_std_init")
_FREE_SEARCH_KEYS = (
    *("max_trial", "leaders", "leader_sessions", "pruner"),
    *("workers", "executor", "ray_address", "checkpoint_frequency", "tensorboard"),
)
_INHERITED = (
    "seed",
    "threads",
    "log_frequency",
    "eval_frequency",
    "compile",
    "compile_from",
    "trace",
    "overlap",
    "format",
    "eval_policy",
    "eval_against",
)
_INHERITED_ENV_KEYS = ("mask_sources", "scale_bytes")


def inherit(spec: Spec, earlier: Spec) -> Spec:
    """Where a spec leaves a choice open that shapes the results, it takes the one that the run made."""
    unset = [
        key for key in _INHERITED if key not in spec.meta.model_fields_set or (key, spec.meta.seed) == ("seed", None)
    ]
    if "eval_generations" in spec.meta.model_fields_set:
        unset = [key for key in unset if key != "eval_frequency"]
    elif "eval_frequency" in unset:
        unset.append("eval_generations")
    if not spec.meta.model_fields_set & {"eval_budget", "eval_episodes"}:
        unset.append("eval_budget")
    spec = inherit_choices(inherit_env_keys(spec, earlier), earlier)
    told = [
        agent.replace(seat_ids=before.seat_ids) if agent.seat_ids == "auto" else agent
        for agent, before in zip(spec.agent, earlier.agent, strict=False)
    ]
    spec = spec.replace(agent=[*told, *spec.agent[len(told) :]])
    meta = spec.meta.replace(**{key: getattr(earlier.meta, key) for key in unset})
    return spec.replace(meta=meta.replace(eval_episodes=meta.eval_episodes) if "eval_frequency" in unset else meta)


def inherit_env_keys(spec: Spec, earlier: Spec) -> Spec:
    """An environment that the run had is read as the run read it, unless the spec says otherwise."""
    envs = list(spec.env)
    for e, (env, before) in enumerate(zip(spec.env, earlier.env, strict=False)):
        if (before.kind, before.name) == ("pettingzoo", env.name):  # it may have been found to hold a team
            envs[e] = env = as_team(env) or env
        if (env.kind, env.name) == (before.kind, before.name) and isinstance(env, ReadingSettings):
            unset = [key for key in _INHERITED_ENV_KEYS if key not in env.model_fields_set]
            envs[e] = env.replace(**{key: getattr(before, key) for key in unset})
    return spec.replace(env=envs)


def with_critics(overrides: Mapping[str, Any], earlier: Spec) -> dict[str, Any]:
    """A recorded `critic_net` has every key. Where one is the same as in `net`, it goes on following that."""
    agents, followed = earlier.to_json(listed=True)["agent"], {}
    for path, value in overrides.items():
        if found := re.fullmatch(r"agent\.(?:(\d+)\.)?net\.(.+)", path):
            agent = agents[min(int(found[1] or 0), len(agents) - 1)]
            actors, critics = (pydash.get(agent[role], found[2]) for role in ("net", "critic_net"))
            if agent["critic_net"] and actors == critics:
                followed[path.replace(".net.", ".critic_net.", 1)] = value
    return followed | dict(overrides)


def check_changes(earlier: Spec, spec: Spec, resolved: bool) -> bool:
    """Refuse by name what cannot change, and say whether anything did. Until it is `resolved`, nets are left alone."""
    blocks = earlier.to_json(listed=True), spec.to_json(listed=True)
    hidden = find_credentials(blocks)
    changes = [
        (path, masked(before, hidden), masked(after, hidden))
        for path, before, after in _differences(*blocks, ())
        if (path[-1], before, after) != ("gpu", "auto", False)  # format 1 left it open
    ]
    fixed = [
        change
        for change in changes
        if not _is_free(*change, earlier) and (resolved or change[0][2:3] not in (("net",), ("critic_net",)))
    ]
    _refuse(spec, fixed, "Start a new run for that. It can take this one's weights, with agent.init_from.")
    for path, before, after in changes if resolved else ():
        log.info("%s changes from %s to %s.", spec.spell(path), show(before), show(after))
    budgets, period = (
        [max(env.max_frame or 0 for env in version.env) for version in (earlier, spec)],
        earlier.meta.eval_frequency,
    )
    if resolved and isinstance(period, int) and period == spec.meta.eval_frequency and budgets[1] > 10 * budgets[0]:
        advice = "For fewer, set meta.eval_frequency and meta.log_frequency too"
        log.warning("The run keeps its frequencies, so it now has %d evaluations. %s.", budgets[1] // period, advice)
    return bool(changes)


def check_search_changes(earlier: Spec, spec: Spec) -> None:
    """Trials must stay comparable, so only how many there are and where they run may change."""
    before, after = (
        version.to_json(listed=True) | {"spec_params": encode(version.written.get("spec_params"))}
        for version in (earlier, spec)
    )
    fixed = [
        change
        for change in _differences(before, after, ())
        if change[0][:2] not in [("meta", key) for key in _FREE_SEARCH_KEYS]
    ]
    _refuse(spec, fixed, "Start a new search for that.")


def _refuse(spec: Spec, changes: list[tuple[tuple[Key, ...], Any, Any]], advice: str) -> None:
    if changes:
        error = SpecError(advice)
        error.source = spec.source
        error.problems[:0] = [
            ((spec.spell(path),), f"cannot change from {show(before)} to {show(after)} in a run that has begun.")
            for path, before, after in changes
        ]
        raise error


def _differences(before: Any, after: Any, path: tuple[Key, ...]) -> Iterator[tuple[tuple[Key, ...], Any, Any]]:
    if isinstance(before, dict) and isinstance(after, dict):
        renamed = [key for key in ("name", "type") if before.get(key) != after.get(key) and len(path) == 3]
        for key in renamed or before | after:
            yield from _differences(before.get(key), after.get(key), (*path, key))
    elif len(path) == 1 and isinstance(before, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _differences(*pair, (*path, index))
    elif before != after:
        yield path, before, after


def _is_free(path: tuple[Key, ...], before: Any, after: Any, earlier: Spec) -> bool:
    match path:
        case ("meta", "max_session"):
            return bool(after > before)
        case ("meta", key, *_):
            return key != "seed"
        case ("search" | "extract", *_) | ("agent", _, "name"):
            return True
        case ("env", _, key, *_):
            return key in _FREE_ENV_KEYS
        case ("agent", int(a), "algorithm", key, *_):
            return earlier.agent[a].algorithm.may_change(str(key))
        case ("agent", _, "league", key):
            return key in ("interval", "self_play", "focus")
        case ("agent", _, "bonus", key, *_):
            return key in ("coef_spec", "lr")
        case ("agent", _, "memory", key, *_):
            return key in _FREE_MEMORY_KEYS
        case ("agent", _, "net" | "critic_net", "optim_spec", key):
            return key in ("lr", "eps", "weight_decay")
        case ("agent", _, "net" | "critic_net", key, *_):
            return key in TRAINING_KEYS and key not in _STARTING_KEYS
    return False
