"""The sweep's training cases. Each builds a session and trains it, with logs, checkpoints and one evaluation."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sweep_bare import Bare
from sweep_meter import Case, Job

import slm_lab
from slm_lab.experiment.session.training import Training

Block = dict[str, Any]
HIDDEN, BATCH, COPIES = [192, 96], 96, 6
CONVOLUTIONS, CONVOLVED = [[16, 8, 4, 0, 1], [32, 4, 2, 0, 1]], 32 * 9 * 9
CAR, REAL_CAR = "MountainCar-v0", "MountainCarContinuous-v0"
# By environment: a net's inputs and outputs, the seats that act in a frame, and the most frames in an episode.
SHAPES = {
    CAR: (2, 3, 1, 200),
    REAL_CAR: (2, 1, 1, 200),
    "Blackjack-v1": (45, 2, 1, 2),
    "Taxi-v4": (500, 6, 1, 200),
    "Hopper-v5": (11, 3, 1, 200),
    "ALE/Seaquest-v5": (CONVOLVED, 18, 1, 200),
    "mpe/simple_tag-v4": (16, 5, 4, 25),
    "classic/connect_four-v3": (84, 7, 1, 42),
}
UNCOMPILED = {"compile": False, "trace": True}  # what `auto` gives a short run
_REPLAYED = {"training_start_step": BATCH}
_PPO = {"time_horizon": 48, "minibatch_size": BATCH, "training_epoch": 3}


class Recipe(NamedTuple):
    """An algorithm's keys, and the passes of a net over `rows` that an update cannot avoid."""

    keys: Block
    trained: float
    forward: float = 0
    rows: int = BATCH


# A pass that carries an actor's gradient through a critic, but trains no critic, counts as two forward ones.
RECIPES = {
    "Random": Recipe({}, 0),
    "Reinforce": Recipe({}, 1, rows=4 * 200),
    "SARSA": Recipe({}, 1, 1),
    "ActorCritic": Recipe({}, 2, 1),
    "ACKTR": Recipe({}, 4, 1),  # the Fisher factors need a second backward pass
    "PPO": Recipe(_PPO, 2, 2 / 3),
    "MAPPO": Recipe(_PPO, 2, 2 / 3),
    "VanillaDQN": Recipe(_REPLAYED, 1, 1),
    "DQN": Recipe(_REPLAYED, 1, 1),
    "HydraDQN": Recipe(_REPLAYED, 1, 1),
    "DoubleDQN": Recipe(_REPLAYED, 1, 2),
    "SoftActorCritic": Recipe(_REPLAYED, 3, 7),
    "TD3": Recipe(_REPLAYED, 2.5, 4),
    "CrossQ": Recipe(_REPLAYED, 4 + 1 / 3, 1 + 4 / 3),  # its critics take states and next states together
    "BehaviorCloning": Recipe({}, 1),
    "IQL": Recipe({}, 4, 3),
}
OFFLINE = ("BehaviorCloning", "IQL")


def spec_of(algorithm: str, env: str, frames: int, changes: Block | None = None) -> slm_lab.Spec:
    """`changes` are overrides, as `--set` takes them."""
    recipe = RECIPES.get(algorithm)
    agent: Block = {"algorithm": {"name": algorithm, **(recipe.keys if recipe else {})}}
    if recipe and recipe.trained:
        agent["net"] = {"hid_layers": HIDDEN}
        if env.startswith("ALE/"):
            agent["net"] = {"type": "ConvNet", "conv_hid_layers": CONVOLUTIONS, "fc_hid_layers": HIDDEN}
        if recipe.keys is _REPLAYED or algorithm in OFFLINE:
            agent["memory"] = {"batch_size": BATCH}
    block = {"name": env, "max_frame": frames} | ({"num_envs": COPIES} if recipe and algorithm not in OFFLINE else {})
    block |= {"kind": "pettingzoo"} if env.startswith(("mpe/", "classic/")) else {}
    block |= {"max_t": 200} if env == REAL_CAR else {}
    meta = {"seed": 0, "threads": 1, "workers": 1, "eval_frequency": None, "eval_episodes": 1} | UNCOMPILED
    blocks = {"agent": agent, "env": block, "meta": meta | {"eval_max_t": 200, "defaults": "classic"}}
    return slm_lab.make_spec(blocks, "sweep", overrides=list((changes or {}).items()))


def train(spec: slm_lab.Spec, folder: Path) -> Block:
    """The session's summary. Unlike `Session.run`, it measures no random play and writes no report."""
    folder.mkdir()
    with closing(slm_lab.Session(spec, folder)) as session:
        list(Training(session, folder).steps())
        return session.summarize()


def least_training(bare: Bare, spec: slm_lab.Spec, summary: Block, env: str | None = None) -> float:
    """The environment's steps, and the products of acting and updating. `env` stands for a dataset's."""
    agent, settings = spec.agent[0], spec.env[0]
    name, recipe = env or settings.name, RECIPES.get(agent.algorithm.name)
    inputs, outputs, seats, length = SHAPES[name]
    bodies = len(summary["bodies"]) if settings.kind == "gymnasium" and len(spec.env) == 1 else 1
    frames = 0 if agent.offline else summary["frames"]
    evaluated = 0 if env else bodies * length
    seconds = (frames + evaluated) * bare.frame({"name": name, "kind": settings.kind})
    if not (recipe and recipe.trained):
        return seconds
    nets = 1 if agent.share_weights else bodies
    inputs *= settings.frame_op_len or 1 if inputs != CONVOLVED else 1
    widths, steps = [inputs, *HIDDEN, outputs], 1
    if agent.net.type == "RecurrentNet":  # a cell's two matrices have as many entries as these layers
        gates = 3 + (agent.net.cell_type == "LSTM")
        widths = [inputs, HIDDEN[0], gates * HIDDEN[1], HIDDEN[1], outputs]
        steps = agent.net.seq_len if recipe.keys is _REPLAYED else 1

    def passing(rows: int, trained: bool = False) -> float:
        convolving = bare.convolutions(CONVOLUTIONS, rows, trained) if inputs == CONVOLVED else 0
        return convolving + bare.products(widths, rows * steps, trained, nets)

    copies = settings.num_envs * bodies
    acting = frames / copies * passing(copies * seats // nets) + evaluated / bodies * passing(bodies // nets)
    update = recipe.trained * passing(recipe.rows, trained=True) + recipe.forward * passing(recipe.rows)
    shared = 2 if agent.net.shared or (inputs == CONVOLVED and recipe.keys is _PPO) else 1
    return seconds + acting + summary["updates"] / nets * update / shared


class TrainingCases:
    """`dataset(env)` is the folder of some recorded episodes."""

    def __init__(self, bare: Bare, compiled: bool, dataset: Callable[[str], Path]) -> None:
        self._bare, self._compiled, self._dataset = bare, compiled, dataset

    def algorithms(self) -> Iterator[Case]:
        for name, frames in {"Random": 6000, "Reinforce": 4000, "SARSA": 3000, "ActorCritic": 3000}.items():
            yield self._by_frames(name, name, CAR, frames)
        for name, frames in {"ACKTR": 2000, "PPO": 2000, "VanillaDQN": 900, "DQN": 900, "DoubleDQN": 900}.items():
            yield self._by_frames(name, name, CAR, frames)
        for name in ("SoftActorCritic", "TD3", "CrossQ"):
            yield self._by_frames(name, name, REAL_CAR, 60, {"agent.algorithm.training_start_step": 6})
        yield self._by_frames("MAPPO", "MAPPO", "mpe/simple_tag-v4", 300)
        yield Case("BehaviorCloning", 150, "updates", "products", partial(self._offline, "BehaviorCloning", CAR, True))
        yield Case("IQL", 50, "updates", "products", partial(self._offline, "IQL", REAL_CAR, True))
        for name in ("TPG", "NES"):
            yield self._by_frames(name, name, CAR, 12_000, {"agent.algorithm.population": 30})

    def parts(self) -> Iterator[Case]:
        recurrent = {"type": "RecurrentNet", "fc_hid_layers": HIDDEN[:1], "rnn_hidden_size": HIDDEN[1], "seq_len": 6}
        yield self._by_frames("DuelingMLPNet", "DQN", CAR, 900, {"agent.net.type": "DuelingMLPNet"})
        yield self._by_frames("HydraMLPNet", "HydraDQN", CAR, 900)
        yield self._by_frames("RecurrentNet, GRU, PPO", "PPO", CAR, 600, {"agent.net": recurrent})
        lstm = {"agent.net": recurrent | {"cell_type": "LSTM"}}
        yield self._by_frames("RecurrentNet, LSTM, DQN", "DQN", CAR, 240, lstm)
        yield self._by_frames("ConvNet, Atari, PPO", "PPO", "ALE/Seaquest-v5", 300)
        rarely = {"agent.net.type": "DuelingConvNet", "agent.algorithm.training_frequency": 48}
        yield self._by_frames("DuelingConvNet, Atari", "DQN", "ALE/Seaquest-v5", 240, rarely)
        episodic = {"agent.memory.name": "OnPolicyReplay", "agent.algorithm.time_horizon": COPIES}
        yield self._by_frames("OnPolicyReplay", "PPO", CAR, 2400, episodic)
        yield self._by_frames("PrioritizedReplay", "DQN", CAR, 900, {"agent.memory.name": "PrioritizedReplay"})
        stacked = {"agent.algorithm.num_step_returns": 5, "env.frame_op_len": 3, "env.normalize_obs": True}
        yield self._by_frames("Replay, n-step, stacked, normalised", "DQN", CAR, 900, stacked)

    def environments(self) -> Iterator[Case]:
        yield self._by_frames("Gymnasium, MuJoCo", "PPO", "Hopper-v5", 900)
        yield self._by_frames("Gymnasium, masks", "PPO", "Taxi-v4", 1200)
        yield self._by_frames("Gymnasium, tuples", "PPO", "Blackjack-v1", 1200)
        yield self._by_frames("Atari", "Random", "ALE/Seaquest-v5", 600)
        yield self._by_frames("PettingZoo, parallel", "Random", "mpe/simple_tag-v4", 400)
        yield self._by_frames("PettingZoo, in turn", "Random", "classic/connect_four-v3", 2000)
        yield Case("Unity stand-in", 200, "frames", "Unity's client", self._unity)
        yield Case("Ecology", 12, "creatures", "products", self._ecology)
        yield Case("Dataset", 150, "updates", "products", partial(self._offline, "BehaviorCloning", CAR, False))

    def growth(self) -> Iterator[Case]:
        rarely = {"agent.algorithm.training_frequency": 4000, "agent.memory.max_size": 20_000, "env.num_envs": 40}
        yield self._by_frames("Frames, with a full replay", "DQN", CAR, 40_000, rarely)
        yield self._by_frames("Episodes, of a step or two", "Random", "Blackjack-v1", 12_000, {"env.num_envs": 40})
        for name, shared in (("Bodies that share weights", True), ("Bodies with their own weights", False)):
            yield Case(name, 30, "bodies", "env + products", partial(self._bodies, shared))
        for name, size in (("TPG", 40), ("NES", 40)):
            yield Case(f"Population of {name}", size, "individuals", "env", partial(self._population, name))

    def _by_frames(self, title: str, algorithm: str, env: str, frames: int, changes: Block | None = None) -> Case:
        def prepare(size: int, folder: Path) -> Job:
            return self._job(spec_of(algorithm, env, size, changes), folder)

        learns = algorithm in RECIPES and RECIPES[algorithm].trained
        return Case(title, frames, "frames", "env + products" if learns else "env", prepare)

    def _job(self, spec: slm_lab.Spec, folder: Path, env: str | None = None) -> Job:
        spec = spec.replace(meta=spec.meta.replace(compile=self._compiled))
        return Job(partial(train, spec, folder), partial(least_training, self._bare, spec, env=env))

    def _offline(self, algorithm: str, env: str, live: bool, updates: int, folder: Path) -> Job:
        data = str(self._dataset(env))
        if live:
            return self._job(spec_of(algorithm, env, updates, {"agent.memory.dataset": data}), folder)
        return self._job(spec_of(algorithm, data, updates, {"env.kind": "dataset"}), folder, env)

    def _bodies(self, shared: bool, bodies: int, folder: Path) -> Job:
        changes = {"agent.share_weights": shared, "body.num": bodies, "env.num_envs": 1}
        changes |= {"agent.algorithm.time_horizon": BATCH, "agent.algorithm.training_epoch": 1}
        return self._job(spec_of("PPO", CAR, 2 * BATCH * bodies, changes), folder)

    def _population(self, algorithm: str, size: int, folder: Path) -> Job:
        changes = {"agent.algorithm.population": size, "env.max_frame": None, "env.max_generation": 3}
        return self._job(spec_of(algorithm, CAR, 1, changes), folder)

    def _ecology(self, creatures: int, folder: Path) -> Job:
        frames, widths, bare = 2 * BATCH, [2 * 3 * 3, *HIDDEN, 20], self._bare
        changes = {"env.num_agents": creatures, "env.width": creatures, "env.sight_len": 1, "env.max_frame": frames}
        changes |= {"agent.net.hid_layers": HIDDEN, "meta.seed": 0, "meta.threads": 1}
        changes |= {"meta.compile": self._compiled, "meta.trace": True}
        changes |= {"agent.algorithm.time_horizon": BATCH, "agent.algorithm.minibatch_size": BATCH}

        def least(summary: Block) -> float:
            update = 2 * bare.products(widths, BATCH, trained=True)
            return frames * bare.products(widths, 1, nets=creatures) + summary["updates"] * update

        return Job(partial(train, slm_lab.load_spec("ecology.json", "ecology_bandits", changes), folder), least)

    def _unity(self, frames: int, folder: Path) -> Job:
        from tests.unity.standin import build

        player = build(folder.parent)
        spec = spec_of("Random", str(player), frames, {"env.kind": "unity", "env.num_envs": 1})
        return Job(partial(train, spec, folder), lambda _: self._bare.unity(player, frames))
