"""Building and running small specs."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import slm_lab
from slm_lab.spec.settings import with_defaults

ROOT = Path(__file__).parents[1]

# Settings with which each algorithm learns a tiny task in a few thousand frames.
_REPLAY = {"training_start_step": 64, "training_frequency": 4, "training_iter": 1}
_OFF_POLICY = {"memory": {"batch_size": 32}, "net": {"hid_layers": [32], "optim_spec": {"lr": 0.01}}}
_SOFT = with_defaults(_OFF_POLICY, {"algorithm": _REPLAY | {"alpha_init": 0.01, "alpha_lr": 0}})
_Q = with_defaults(_OFF_POLICY, {"algorithm": _REPLAY, "net": {"update_frequency": 16}})
_ADAM = {"net": {"hid_layers": [32], "optim_spec": {"name": "Adam", "lr": 0.01}, "clip_grad_val": None}}
QUICK = {
    "PPO": _ADAM | {"algorithm": {"time_horizon": 16, "minibatch_size": 32, "training_epoch": 4}},
    "ActorCritic": _ADAM | {"algorithm": {"training_frequency": 2}},
    "ACKTR": {"algorithm": {"training_frequency": 4, "kl_clip": 0.01}, "net": {"hid_layers": [32]}},
    "Reinforce": _ADAM | {"algorithm": {"training_frequency": 16}},
    "SARSA": _ADAM | {"algorithm": {"training_frequency": 1}},
    "DQN": _Q,
    "DoubleDQN": _Q,
    "VanillaDQN": with_defaults(_OFF_POLICY, {"algorithm": _REPLAY}),
    "SoftActorCritic": with_defaults(_SOFT, {"net": {"polyak_coef": 0.05}}),
    "CrossQ": _SOFT,
    "TD3": with_defaults(_OFF_POLICY, {"algorithm": _REPLAY, "net": {"polyak_coef": 0.05}}),
    "Random": {},
}
EVOLVING = ["TPG", "NES"]
TESTED_IN_GAMES = ["QMIX", "Scripted", "VDN"]  # in tests/rivalry
OTHER_NAMES = ["A2C", "SAC"]
LEARNERS = [name for name in QUICK if name != "Random"]
# The first two need a dataset. The others are learners from above, on another net or with another critic.
OFFLINE = {"BehaviorCloning": _OFF_POLICY, "IQL": with_defaults(_OFF_POLICY, {"net": {"polyak_coef": 0.05}})}
QUICK |= OFFLINE | {"HydraDQN": _Q, "MultitaskDQN": _Q, "MAPPO": QUICK["PPO"]}
# These are tested in tests/agent/test_methods.py.
QUICK |= {"Rainbow": _Q, "PQN": _ADAM | {"algorithm": {"time_horizon": 8, "minibatch_size": 16}}}
QUICK |= {"TQC": QUICK["SoftActorCritic"], "SIL": QUICK["ActorCritic"], "PPOSIL": QUICK["PPO"]}


def blocks(algorithm="Random", env="Counter", frames=2000, *, agent=None, meta=None, body=None, **env_keys):
    """A spec as a dict. `env` is a class of tests.envs, or any name with a dash or a colon in it."""
    own = with_defaults(QUICK.get(algorithm, {}), with_defaults({"algorithm": {}}, agent or {}))
    own["algorithm"] = {"name": algorithm, **own["algorithm"]}
    if not own.get("net", {}).get("type", "MLPNet").endswith("MLPNet"):
        own["net"] = {key: value for key, value in own["net"].items() if key != "hid_layers"}
    # Trying an environment takes a third of a second. tests/env/test_as_written.py leaves it on.
    quick = {} if "-" in env or env_keys.get("kind", "pettingzoo") != "pettingzoo" else {"isolation": "none"}
    return {
        "agent": own,
        "env": {
            "name": env if "-" in env or ":" in env else f"tests.envs:{env}",
            "max_frame": frames,
            **quick,
            **env_keys,
        },
        "body": body or {},
        "meta": {
            "seed": 0,
            "eval_frequency": None,
            "log_frequency": frames,
            "compile": False,
            "trace": (frames or 0) >= 500,  # in fewer, making a trace takes longer than it saves
            "workers": 1,
            "defaults": "classic",
            **(meta or {}),
        },
    }


def game(algorithm, env, frames=2000, **keys):
    """The same for PettingZoo. `env` is a class of tests.games, or an id."""
    return blocks(algorithm, env if "-" in env else f"tests.games:{env}", frames, **{"kind": "pettingzoo", **keys})


def record(out, env, policy=None, episodes=10, **env_keys):
    """Extract a dataset from a class of tests.envs, or an id."""
    from slm_lab.experiment.runs.extraction import extract

    extract(slm_lab.Spec.parse(blocks(env=env, **env_keys)), policy, out, episodes, None, 0)
    return str(out)


def session_of(spec, out=None):
    return slm_lab.Session(slm_lab.Spec.parse(spec), out)


def play(spec, frames=None):
    """A session that has been ticked for its budget, without a run folder."""
    session = session_of(spec)
    session.begin()
    advance(session, frames or session.clocks[0].max_frame)
    return session


def advance(session, frame):
    while session.clocks[0].frame < frame:
        session.loop.tick()


def score(session, episodes=20):
    """The mean greedy return of the first group."""
    return session.evaluators[0].run(1, episodes)["total_reward"].mean()


def algorithm_of(session):
    return session.agents[0].algorithm


def value_at(algorithm, observation):
    """An algorithm's own estimate of a state's value, under action 0 where it needs one."""
    state = torch.tensor([[float(observation)]])
    with torch.no_grad():
        if hasattr(algorithm, "critics"):
            return (
                algorithm.critics(state, None if algorithm.context.actions.branches else torch.zeros(1, 1))
                .mean()
                .item()
            )
        return (algorithm.q if hasattr(algorithm, "q") else algorithm.critic)({"state": state}).mean().item()


def command(*arguments):
    return [sys.executable, str(ROOT / "run_lab.py"), *map(str, arguments)]


def run_cli(*arguments, cwd=ROOT, **options):
    return subprocess.run(
        command(*arguments), cwd=cwd, capture_output=True, text=True, timeout=300, check=False, **options
    )


def write_spec(folder, spec, name="mine"):
    path = Path(folder) / "spec file.json"
    path.write_text(json.dumps({name: spec}))
    return path
