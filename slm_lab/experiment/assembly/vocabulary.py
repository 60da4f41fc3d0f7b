"""SLM Lab 4 and 5 specs, put into the lab's own keys.

Each of their keys that the lab's models lack is translated, refused by name, or dropped and listed as having no effect.
"""

from typing import Any

from slm_lab.agent.algorithm.base import ALGORITHMS, Algorithm
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.net.base import NETS
from slm_lab.agent.net.recurrent import SEQ_LEN
from slm_lab.space.layout import BodySettings
from slm_lab.spec.errors import Key, SpecError, show, under

_META_PLUMBING = (
    *("distributed", "rigorous_eval", "train_mode", "num_cpus", "num_gpus"),
    *("search", "search_resources", "resources"),
)
_LACKING = {
    "OnPolicyCrossEntropy": "(the cross-entropy method). Use OnPolicyReplay",
}
# The critics of SoftActorCritic are built from the actor's kind of net.
_PLAIN_NETS = {"QMLPNet": "MLPNet", "QConvNet": "ConvNet"}
# The lab picks the distribution that fits the action space, which is what each of these asks for.
_FITTING_PDTYPES = (
    *("default", "Categorical", "Argmax", "GumbelSoftmax", "MultiCategorical", "Bernoulli"),
    *("Normal", "MultivariateNormal"),
)
_NULL_FOR_DEFAULT = ("loss_spec", "optim_spec", "polyak_coef", "update_type", "update_frequency")
# SLM Lab reads only the keys that a component has, so its specs carry those of other components too.
_ALGORITHM_KEYS = (
    *("lam", "clip_eps_spec", "entropy_coef_spec", "val_loss_coef", "policy_loss_coef", "center_return"),
    *("time_horizon", "minibatch_size", "training_epoch", "training_iter", "training_batch_iter"),
    *("training_start_step", "num_step_returns"),
)
_NET_KEYS = (
    *("hid_layers", "fc_hid_layers", "conv_hid_layers", "rnn_hidden_size", "rnn_num_layers", "seq_len", "cell_type"),
    *("bidirectional", "batch_norm", "out_layer_activation", "cuda_id"),
)
_MEMORY_KEYS = ("alpha", "epsilon", "sil_replay_name", "batch_size", "max_size", "use_cer")
_SELF_IMITATION_KEYS = ("sil_policy_loss_coef", "sil_val_loss_coef")


def _is_hollow(block: Any) -> bool:
    """Whether it holds nothing but empty blocks."""
    parts = block.values() if isinstance(block, dict) else block
    return block is None or (isinstance(block, dict | list) and all(map(_is_hollow, parts)))


def _copied(value: Any) -> Any:
    """Unlike a deep copy, this separates a block that stands in two places."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def _drop_nulls(block: dict[str, Any], *keys: str) -> None:
    """For these keys, null or an empty object means the default."""
    for key in keys:
        if key in block and block[key] in (None, {}):
            del block[key]


class Translation:
    """`blocks` is the spec in the lab's keys, and `idle` the paths of the keys that were dropped."""

    def __init__(self, blocks: dict[str, Any]) -> None:
        self.blocks = _copied(blocks)
        self.idle: list[tuple[Key, ...]] = []
        self._drop(self.blocks, (), "spec_params")
        self._left_over: list[tuple[Key, ...]] = []  # dropped too, but no sign that the spec is SLM Lab's
        if _is_hollow(self.blocks.get("search")) and "__" not in str(self.blocks.get("search")):
            self.blocks.pop("search", None)
        if isinstance(meta := self.blocks.get("meta"), dict):
            if meta.get("distributed"):
                fix = "Use --set meta.distributed=false, and env.num_envs for more copies."
                raise SpecError(f"the lab has no asynchronous training. {fix}", "meta", "distributed")
            self._drop(meta, ("meta",), *_META_PLUMBING)
            _drop_nulls(meta, "max_trial", "search_scheduler")
            if isinstance(meta.get("search_scheduler"), dict):  # it is always ASHA
                self._drop(
                    meta["search_scheduler"],
                    ("meta", "search_scheduler"),
                    "type",
                    "time_attr",
                    "metric",
                    "mode",
                    "max_t",
                )
                meta.setdefault("pruner", {"name": "asha", **meta.pop("search_scheduler")})
        for _, env in self.entries("env"):
            _drop_nulls(env, "num_envs", "normalize_obs", "normalize_reward")
            if "normalize_state" in env:
                env.setdefault("normalize_obs", env.pop("normalize_state"))
        homes = self._homes()
        self._recurrent: list[tuple[dict[str, Any], type[Algorithm], list[dict[str, Any]]]] = []
        for a, agent in self.entries("agent"):
            self._envs = homes.get(a, [])
            with under("agent", a):
                self._agent(agent, ("agent", a))
        if self._is_from_slm_lab and isinstance(self.blocks.setdefault("meta", {}), dict):
            self.blocks["meta"].setdefault("defaults", "classic")
        for recurrent in self._recurrent:
            self._give_history(*recurrent)
        self.idle += self._left_over

    @property
    def _is_from_slm_lab(self) -> bool:
        """Every spec of SLM Lab's has some key that is dropped, if only `action_pdtype` or `distributed`."""
        return any(path != ("spec_params",) for path in self.idle)

    def entries(self, key: str) -> list[tuple[int, dict[str, Any]]]:
        given = self.blocks.get(key)
        listed = given if isinstance(given, list) else [given]
        return [(index, entry) for index, entry in enumerate(listed) if isinstance(entry, dict)]

    def _homes(self) -> dict[int, list[dict[str, Any]]]:
        """The environments in which each agent has bodies. A faulty layout has none, and is reported later."""
        envs = dict(self.entries("env"))
        try:
            bodies = BodySettings.parse(self.blocks.get("body", {})).counts(len(self.entries("agent")), len(envs))
        except SpecError:
            return {}
        homes: dict[int, list[dict[str, Any]]] = {}
        for a, e in bodies:
            homes.setdefault(a, []).extend([envs[e]] if e in envs else [])
        return homes

    def _drop(self, block: dict[str, Any], path: tuple[Key, ...], *keys: str) -> None:
        for key in keys:
            if key in block:
                del block[key]
                self.idle.append((*path, key))

    def _agent(self, agent: dict[str, Any], path: tuple[Key, ...]) -> None:
        parts = {key: part for key, part in agent.items() if isinstance(part, dict)}
        for key, part in parts.items():
            label = "type" if key.endswith("net") else "name"
            if lacking := _LACKING.get(str(part.get(label))):
                raise SpecError(f"the lab has no {part[label]} {lacking}.", key, label)
            if str(part.get(label)) in _PLAIN_NETS:
                part[label] = _PLAIN_NETS[part[label]]
        algorithm = parts.get("algorithm", {})
        if str(algorithm.get("name")) not in ALGORITHMS.built_in:
            return
        kind = ALGORITHMS.find(algorithm["name"])
        if "net" not in kind.defaults:
            self._drop(agent, path, *(key for key in ("memory", "net") if agent.get(key) is not None))
            self._drop(algorithm, (*path, "algorithm"), "training_frequency", "gamma", "action_policy")
        memory = parts.get("memory", {})
        if "sil_max_size" in kind.Settings.model_fields:  # SLM Lab describes the replay of past episodes in `memory`
            for key in memory.keys() & {"batch_size", "max_size"}:
                algorithm.setdefault(f"sil_{key}", memory.pop(key))
            self._drop(memory, (*path, "memory"), "sil_replay_name")
        if str(memory.get("name")).startswith("OnPolicy"):
            self._drop(memory, (*path, "memory"), "batch_size", "max_size", "use_cer")  # left over from a Replay block
        with under("algorithm"):
            self._algorithm(algorithm, kind.Settings.model_fields, (*path, "algorithm"))
        for key in ("net", "critic_net"):
            if isinstance(agent.get(key), dict):
                self._drop(agent[key], (*path, key), "normalize")  # images are always scaled
        if isinstance(agent.get("net"), dict):
            _drop_nulls(agent["net"], *_NULL_FOR_DEFAULT)
            if agent["net"].get("lr_scheduler_spec") == {}:
                agent["net"]["lr_scheduler_spec"] = None
            self._split_roles(agent, kind.has_critic, (*path, "net"))
            if agent["net"].get("type") == "RecurrentNet":
                self._recurrent.append((agent, kind, self._envs))
        self._drop_left_overs(agent, path)

    def _drop_left_overs(self, agent: dict[str, Any], path: tuple[Key, ...]) -> None:
        """Keys that belong to another component. Outside SLM Lab's specs, most of them stay mistakes."""
        is_theirs = self._is_from_slm_lab
        for role in ("algorithm", "memory", "net", "critic_net"):
            block = agent.get(role)
            registry: Any = {"algorithm": ALGORITHMS, "memory": MEMORIES}.get(role, NETS)
            if not isinstance(block, dict) or str(block.get(registry.key)) not in registry.built_in:
                continue
            keys = [*{"algorithm": _ALGORITHM_KEYS, "memory": _MEMORY_KEYS}.get(role, _NET_KEYS)] * is_theirs
            keys += [*_SELF_IMITATION_KEYS, *["hid_layers"] * (block[registry.key] == "RecurrentNet")]
            fields = registry.find(block[registry.key]).Settings.model_fields
            for key in (key for key in keys if key in block and key not in fields):
                if key in ("bidirectional", "out_layer_activation") and block[key]:
                    raise SpecError("the lab does not have this. Remove it.", role, key)
                del block[key]
                self._left_over.append((*path, role, key))

    def _algorithm(self, block: dict[str, Any], fields: Any, path: tuple[Key, ...]) -> None:
        if (pdtype := block.get("action_pdtype", "default")) not in _FITTING_PDTYPES:
            raise SpecError(f'the lab has no {show(pdtype)} distribution. Use "default".', "action_pdtype")
        if isinstance(block.get("action_policy"), str):  # each body explores by itself in any case
            block["action_policy"] = block["action_policy"].removeprefix("multi_")
        if "action_policy" not in fields and (policy := block.get("action_policy", "default")) != "default":
            raise SpecError(
                f'{block["name"]} draws from its own policy, not by {show(policy)}. Use "default".', "action_policy"
            )
        for key in ("spectral_norm", "symlog"):
            if block.get(key):
                raise SpecError("the lab does not have this. Set it to false.", key)
        if block.pop("normalize_state", False):
            for env in self._envs:
                env.setdefault("normalize_obs", True)
        _drop_nulls(block, "training_frequency")
        if "time_horizon" in fields and "time_horizon" not in block and "training_frequency" in block:
            block["time_horizon"] = block.pop("training_frequency")
        _drop_nulls(block, *(key for key in fields if key.endswith("_spec")))
        plumbing = ["action_pdtype", "action_policy", "clip_val_loss", "spectral_norm", "symlog", "explore_var_spec"]
        if "time_horizon" in fields:
            plumbing += ["training_frequency", "num_step_returns"]
        self._drop(block, path, *(key for key in plumbing if key not in fields))

    def _split_roles(self, agent: dict[str, Any], has_critic: bool, path: tuple[Key, ...]) -> None:
        """`actor_x` is the net's own `x`, and `critic_x` that of `critic_net`."""
        net = agent["net"]
        roles = [key for key in net if key.startswith(("actor_", "critic_")) and not key.endswith("_init_std")]
        if net.get("use_same_optim"):
            self._drop(net, path, "critic_optim_spec")
        if net.get("shared") or not has_critic:
            self._drop(net, path, *(key for key in roles if key.startswith("critic_")))
        same_optim = net.pop("use_same_optim", False)
        critic = {
            key.removeprefix("critic_"): net.pop(key) for key in roles if key.startswith("critic_") and key in net
        }
        for key in (key.removeprefix("actor_") for key in roles if key.startswith("actor_")):
            apart = has_critic and not net.get("shared") and not (same_optim and key == "optim_spec")
            if key in net and apart and key not in critic:
                critic[key] = net[key]
            else:
                self._drop(net, path, key)
            net[key] = net.pop(f"actor_{key}")
        if critic and isinstance(critic_block := agent.get("critic_net") or {}, dict):
            agent["critic_net"] = critic | critic_block

    def _give_history(self, agent: dict[str, Any], kind: type[Algorithm], envs: list[dict[str, Any]]) -> None:
        """Off-policy, a recurrent net gets a replay of sequences, unless the defaults are classic or one is named.

        From any other replay it reads the last `seq_len` states, which the environments then stack.
        """
        memory, meta = agent.get("memory") or {}, self.blocks.get("meta", {})
        if not (isinstance(memory, dict) and isinstance(meta, dict)):
            return
        is_classic = meta.get("defaults") == "classic" or meta.get("format") == 1
        if kind.takes_sequences and not (is_classic or memory.keys() - {"batch_size", "max_size", "burn_in"}):
            agent["memory"] = memory = {"name": "SequenceReplay"} | memory
        name = str(memory.get("name", kind.defaults["memory"]["name"]))
        if name in MEMORIES.built_in and not (MEMORIES.find(name).on_policy or MEMORIES.find(name).keeps_sequences):
            for env in envs:
                if env.get("frame_op_len") is None:
                    env["frame_op_len"] = agent["net"].get("seq_len", SEQ_LEN)
