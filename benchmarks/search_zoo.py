"""Run the search of spec/search.json with RL Zoo, and print how it ended. Runs in the peers' venv.

Each core gets a process with one thread, and they share one study: the Zoo's `--n-jobs` would only make threads.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import optuna
from peer import ppo_arguments
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.train import train
from torch import nn


def search(task: dict[str, Any], folder: Path, seed: int) -> None:
    spec, space = task["spec"], task["search"]
    net, env, meta, algorithm = spec["agent"]["net"], spec["env"], spec["meta"], space["agent.algorithm"]
    layers = {
        "net_arch": net["hid_layers"],
        "activation_fn": {"tanh": nn.Tanh, "relu": nn.ReLU}[net["hid_layers_activation"]],
    }

    def sample(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
        return ppo_arguments(spec["agent"]) | {
            "policy_kwargs": layers,
            "learning_rate": trial.suggest_float("lr", *space["agent.net.optim_spec.lr__loguniform"], log=True),
            "gamma": trial.suggest_float("gamma", *algorithm["gamma__uniform"]),
            "gae_lambda": trial.suggest_float("lam", *algorithm["lam__uniform"]),
            "n_epochs": trial.suggest_categorical("training_epoch", algorithm["training_epoch__choice"]),
        }

    HYPERPARAMS_SAMPLER["ppo"] = sample
    options = {
        "algo": "ppo",
        "env": env["name"],
        "conf-file": folder / "ppo.yml",
        "log-folder": folder / f"logs{seed}",
        "storage": folder / "study.log",
        "study-name": "search",
        "max-total-trials": meta["max_trial"],
        "sampler": "tpe",
        "n-startup-trials": 10,
        "pruner": "none",
        "n-evaluations": env["max_frame"] // meta["eval_frequency"],
        "eval-episodes": meta["eval_episodes"],
        "n-eval-envs": meta["eval_episodes"],  # side by side, which is the fastest
        "num-threads": 1,
        "device": "cpu",
        "seed": seed,
        "verbose": 0,
    }
    sys.argv[1:] = [
        "--optimize-hyperparameters",
        "--no-optim-plots",
        *(f"--{key}={own}" for key, own in options.items()),
    ]
    with contextlib.redirect_stdout(sys.stderr):
        train()


def main() -> None:
    task = json.load(sys.stdin)
    env = task["spec"]["env"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"policy": "MlpPolicy", "n_envs": env["num_envs"], "n_timesteps": env["max_frame"]}
        (folder / "ppo.yml").write_text(json.dumps({env["name"]: settings}))
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / "study.log")))
        study = optuna.create_study(storage=storage, study_name="search", direction="maximize")
        forking = multiprocessing.get_context("fork")  # so the imports are paid for once
        processes = [forking.Process(target=search, args=(task, folder, seed)) for seed in range(task["processes"])]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit("a process of the search failed")
        complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
        print(json.dumps({"trials": len(complete), "best": study.best_value}))


if __name__ == "__main__":
    main()
