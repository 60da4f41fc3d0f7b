"""What hindsight, RND, Rainbow, PQN, TQC and recurrent DQN score with three keys, and how fast they are.

python benchmarks/methods.py scores [CASE ...] [--seeds 3] [--first-seed 0]
python benchmarks/methods.py race [SAC TQC XQC]
python benchmarks/methods.py speed [CASE ...]

`scores` reuses the finished runs in --out. It needs minigrid, minatar and gymnasium-robotics, and the last of those
needs mujoco 3. `race` times SAC, TQC and a small XQC to a return on HalfCheetah. `speed` sets the lab beside its peers
on equal work. Times are the CPU time of one thread, without compiling.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from lab import ROOT, peers_python, print_table, timed, train_once

import slm_lab
from slm_lab.analysis.metrics import interquartile_mean
from slm_lab.spec.settings import with_defaults

HERE = Path(__file__).resolve().parent
HINDSIGHT, SEQUENCES = {"memory": {"name": "HindsightReplay"}}, {"memory": {"name": "SequenceReplay"}}
DOOR_KEY = {"name": "minigrid:MiniGrid-DoorKey-8x8-v0", "wrappers": ["minigrid.wrappers.ImgObsWrapper"]}
BREAKOUT, INVADERS = ({"name": "tasks:minatar", "game": game} for game in ("breakout", "space_invaders"))


class Case(NamedTuple):
    algorithm: str
    agent: dict[str, Any]
    env: str | dict[str, Any]
    frames: int
    goal: float | None = None
    column: str = "total_reward"

    def blocks(self) -> dict[str, Any]:
        env = {"name": self.env} if isinstance(self.env, str) else self.env
        agent = with_defaults({"algorithm": {}}, self.agent)
        agent["algorithm"] = agent["algorithm"] | {"name": self.algorithm}
        return {"agent": agent, "env": env | {"max_frame": self.frames}}


SCORED = {
    "bits": Case("DQN", HINDSIGHT, "tasks:BitFlipping", 20_000, 0.95, "is_success"),
    "reach": Case("SAC", HINDSIGHT, "gymnasium_robotics:FetchReach-v4", 20_000, 0.95, "is_success"),
    "push": Case("TQC", HINDSIGHT, "gymnasium_robotics:FetchPush-v4", 1_000_000, 0.9, "is_success"),
    "cue": Case("DQN", SEQUENCES, "tasks:Cue", 30_000, 0.95),
    "pole": Case("DQN", SEQUENCES, "tasks:cartpole_without_velocities", 100_000, 400),
    "door_rnd": Case("PPO", {"bonus": "RND"}, DOOR_KEY, 1_000_000, 0.9),
    "door_plain": Case("PPO", {}, DOOR_KEY, 1_000_000),
    "pqn_breakout": Case("PQN", {}, BREAKOUT, 2_000_000, 20),
    "pqn_invaders": Case("PQN", {}, INVADERS, 2_000_000, 90),
    "rainbow_breakout": Case("Rainbow", {}, BREAKOUT, 2_000_000, 20),
    "rainbow_invaders": Case("Rainbow", {}, INVADERS, 2_000_000, 90),
    "tqc_cheetah": Case("TQC", {}, "HalfCheetah-v5", 300_000, 9000),
    "tqc_walker": Case("TQC", {}, "Walker2d-v5", 300_000, 4000),
    **{
        f"{name.lower()}_cartpole": Case(name, {}, "CartPole-v1", 100_000)
        for name in ("PQN", "Rainbow", "SIL", "PPOSIL")
    },
}

RACE_RETURN = 3000  # the mean of the latest training episode of each copy
_SMALL_XQC = {
    "algorithm": {"policy_delay": 3, "alpha_init": 0.01, "target_entropy": -3, "num_step_returns": 1},
    "net": {"type": "xqc:Blocks", "hid_layers": [128, 128], "init_fn": "orthogonal_", "polyak_coef": 0.0025},
}
_HALF_CHEETAH = {"name": "HalfCheetah-v5", "normalize_reward": True}
RACED = {
    "SAC": Case("SAC", {}, _HALF_CHEETAH, 300_000),
    "TQC": Case("TQC", {}, _HALF_CHEETAH, 300_000),
    "XQC": Case("xqc:XQC", _SMALL_XQC, _HALF_CHEETAH, 300_000),
}

# methods_peer.py has the same settings. Rainbow without three of its parts is QR-DQN.
_SMALL = {"algorithm": {"training_start_step": 500}, "memory": {"batch_size": 64}, "net": {"hid_layers": [64, 64]}}
_QR_DQN = {
    "algorithm": {"noisy": False, "double": False, "dueling": False, "num_step_returns": 1},
    "memory": {"name": "Replay"},
}
TIMED = {
    "hindsight": (Case("DQN", with_defaults(_SMALL, HINDSIGHT), "tasks:BitFlipping", 5000), ["sb3"]),
    "quantiles": (Case("Rainbow", with_defaults(_SMALL, _QR_DQN), "CartPole-v1", 8000), ["sb3"]),
    "tqc": (Case("TQC", _SMALL, "Pendulum-v1", 1600), ["sb3", "sbx"]),
}
WARM_UP = 1000  # frames


def scores(arguments: argparse.Namespace) -> None:
    compiles = "auto" if arguments.compile is None else arguments.compile

    def train(name: str, seed: int) -> float:
        folder = arguments.out.resolve() / name / str(seed)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "spec.json").write_text(json.dumps({name: SCORED[name].blocks()}))
        settings = {"meta.seed": seed, "meta.eval_frequency": None, "meta.compile": compiles, "meta.trace": True}
        train_once(str(folder / "spec.json"), name, settings, folder / "run", cwd=HERE)
        return float(pd.read_csv(folder / "run/t0/s0/eval.csv")[SCORED[name].column].iloc[-1])

    rows = []
    for name in arguments.names or SCORED:
        case, each = SCORED[name], [train(name, arguments.first_seed + seed) for seed in range(arguments.seeds)]
        score = interquartile_mean(each)
        verdict = " (a miss)" if case.goal and score < case.goal else ""
        cells = (
            name,
            f"{case.frames:,}",
            f"**{score:.4g}**{verdict}",
            str(case.goal or ""),
            "; ".join(f"{s:.4g}" for s in each),
        )
        rows.append(dict(zip(("Case", "Frames", "Score", "Goal", "Each seed"), cells, strict=True)))
    print_table(rows)


def started(case: Case, warm_up: int, **meta: Any) -> slm_lab.Session:
    """A session on one thread that has compiled its steps."""
    meta |= {"threads": 1, "workers": 1, "compile": True, "eval_frequency": None}
    session = slm_lab.Session(slm_lab.Spec.parse(case.blocks() | {"meta": meta}), None)
    session.begin()
    while session.frame < warm_up:
        session.loop.tick()
    return session


def race(arguments: argparse.Namespace) -> None:
    rows = []
    for name in arguments.names or RACED:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            session, latest = started(RACED[name], 5100, seed=seed), 0.0
            since = time.process_time()
            while latest < RACE_RETURN and time.process_time() - since < arguments.seconds:
                session.loop.tick()
                if episodes := session.aeb_space.groups[0].assembler.take_episodes():
                    latest = episodes["total_reward"].mean()
            cells = name, str(seed), f"{latest:,.0f}", f"{session.frame:,}", f"{time.process_time() - since:.0f} s"
            rows.append(dict(zip(("Algorithm", "Seed", "Return", "Frames", "Time"), cells, strict=True)))
            session.close()
    print_table(rows)


def speed(arguments: argparse.Namespace) -> None:
    rows = []
    for name in arguments.names or TIMED:
        case, libraries = TIMED[name]
        session = started(case, WARM_UP, seed=0, defaults="classic")
        since = time.process_time()
        while session.frame < case.frames:
            session.loop.tick()
        fps = (case.frames - WARM_UP) / (time.process_time() - since)
        session.close()
        for library in libraries:
            command = [peers_python(), str(HERE / "methods_peer.py"), library, name, str(WARM_UP), str(case.frames)]
            peer = timed(command)[0]["fps"]
            cells = name, f"{fps:,.0f}", f"{peer:,.0f} ({library})", f"{fps / peer:.1f}×"
            rows.append(dict(zip(("Case", "Lab", "Peer", "Ratio"), cells, strict=True)))
    print_table(rows)


def main() -> None:
    parts = {"scores": scores, "race": race, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="by default as meta.compile decides")
    parser.add_argument("--seconds", type=float, default=300, help="after which a racer gives up")
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "methods")
    arguments = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
